/* Many decisions in one request. Each is an ordinary one, so none depends on another. */
#include "server/runner/internal.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "storage/tables/runs.h"

#include <stdio.h>
#include <string.h>

#define MAX_DECISIONS 1000
/* Each brings a run into memory. */
#define AT_ONCE 16

struct bulk_item {
    struct bulk *bulk;
    struct json body;
    char run[ID_SIZE];
    struct error refusal; /* Its `code` is NULL if there is none. */
};

struct bulk {
    struct runner *runner;
    char *project, *author;
    struct buf body;
    struct bulk_item *items;
    int count, begun, under_way;
    bool advancing;
    runner_bulk_done *done;
    void *arg;
};

/* A wait's id is "wait", its run's digits and the number of its event. */
static bool run_of_wait(const char *wait, char run[ID_SIZE])
{
    const char *digits = strchr(wait, '_'), *number = strrchr(wait, '_');

    if (strncmp(wait, "wait_", strlen("wait_")) != 0 || number == digits)
        return false;
    snprintf(run, ID_SIZE, "run%.*s", (int)(number - digits), digits);
    return id_valid("run", run);
}

static int read_item(struct bulk *bulk, struct json body, struct map *named, struct error *err)
{
    scoped_free char *path = xprintf("decisions[%d]", bulk->count), *id = NULL;
    struct bulk_item *item = array_push(bulk->items, bulk->count);
    int choice = 0;

    *item = (struct bulk_item){bulk, body};
    if (fields_check(body, path, FIELDS("id", "decision", "comment", "result"), err) < 0 ||
        field_require(body, path, "id", err) < 0 || field_str(body, path, "id", &id, err) < 0 ||
        field_require(body, path, "decision", err) < 0 ||
        field_choice(
            body, path, "decision",
            FIELDS("approve", "reject", "same", "happened", "did_not_happen", "retry", "fail"),
            &choice, err) < 0)
        return -1;
    if (!run_of_wait(id, item->run))
        return error_field(err, "invalid_field", path, "id", "expected a run's waiting.id");
    if (map_count_up(named, id) > 1)
        return error_field(err, "invalid_field", path, "id", "names a wait for the second time");
    return 0;
}

/* A request with a fault in its form decides nothing. */
static int read_request(struct db *db, void *arg, struct error *err)
{
    struct bulk *bulk = arg;
    struct json body = json_of(&bulk->body), list = {0};
    scoped_map struct map named = {0};

    if (fields_check(body, "", FIELDS("decisions"), err) < 0 ||
        field_require(body, "", "decisions", err) < 0 ||
        field_get(body, "", "decisions", JSON_ARRAY, &list, err) < 0)
        return -1;
    if (json_count(list) > MAX_DECISIONS)
        return error_field(err, "invalid_field", "", "decisions", "has more than %d items",
                           MAX_DECISIONS);
    json_each (item, list)
        if (read_item(bulk, item, &named, err) < 0)
            return -1;
    for (struct bulk_item *item = bulk->items; item < bulk->items + bulk->count; item++) {
        if (runs_check_project(db, bulk->project, item->run, err) == 0)
            continue;
        if (err->kind != ERR_NOT_FOUND)
            return -1;
        item->refusal = *err;
    }
    return 0;
}

static const char *status_of(const struct bulk_item *item)
{
    return !item->refusal.code                                 ? "decided"
           : strcmp(item->refusal.code, "stale_decision") == 0 ? "stale"
                                                               : "error";
}

static void put_report(struct buf *out, const struct bulk *bulk)
{
    json_open(out, NULL, '{');
    json_open(out, "data", '[');
    for (int i = 0; i < bulk->count; i++) {
        const struct bulk_item *item = &bulk->items[i];
        json_open(out, NULL, '{');
        json_put(out, "id", json_get(item->body, "id"));
        json_put_str(out, "run", item->run);
        json_put_str(out, "status", status_of(item));
        json_put_str(out, "code", item->refusal.code);
        json_put_str(out, "message", item->refusal.code ? item->refusal.message : NULL);
        json_close(out, '}');
    }
    json_close(out, ']');
    json_close(out, '}');
}

static void finish(struct bulk *bulk, const struct error *err)
{
    scoped_buf struct buf report = {0};

    if (!err)
        put_report(&report, bulk);
    bulk->done(bulk->arg, &report, err);
    buf_free(&bulk->body);
    free(bulk->items);
    free(bulk->project);
    free(bulk->author);
    free(bulk);
}

static runner_done on_decided;

/* A server that is stopping answers before runner_decide() returns, and so enters this again. */
static void advance(struct bulk *bulk)
{
    if (bulk->advancing)
        return;
    bulk->advancing = true;
    while (bulk->begun < bulk->count && bulk->under_way < AT_ONCE) {
        struct bulk_item *item = &bulk->items[bulk->begun++];
        if (item->refusal.code)
            continue;
        bulk->under_way++;
        runner_decide(bulk->runner,
                      &(struct run_request){item->run, item->body, bulk->author,
                                            .project = bulk->project, .may_review = true},
                      on_decided, item);
    }
    bulk->advancing = false;
    if (!bulk->under_way)
        finish(bulk, NULL);
}

static void on_decided(void *arg, const char *run, const struct error *err)
{
    struct bulk_item *item = arg;

    if (err)
        item->refusal = *err;
    item->bulk->under_way--;
    advance(item->bulk);
}

static void on_read(void *arg, const struct error *err)
{
    struct bulk *bulk = arg;

    bulk->runner->jobs--;
    if (err)
        finish(bulk, err);
    else
        advance(bulk);
}

void runner_decide_many(struct runner *runner, const struct run_request *request,
                        runner_bulk_done *done, void *arg)
{
    struct bulk *bulk = xnew(struct bulk, runner, xstrdup(request->project),
                             xstrdup(request->author), .done = done, .arg = arg);

    json_put_optional(&bulk->body, NULL, request->body);
    runner->jobs++;
    runner->env.store->read(runner->env.arg, bulk->project, read_request, on_read, bulk);
}
