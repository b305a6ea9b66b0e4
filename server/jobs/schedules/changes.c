#include "server/jobs/schedules/internal.h"

#include "base/mem.h"
#include "server/runner/timers/alarms.h"
#include "storage/credentials/key.h"
#include "storage/credentials/rows.h"
#include "storage/store.h"

#include <sys/param.h>

struct change {
    struct schedules *schedules;
    enum schedule_change kind;
    char *name, *author;
    struct view_query query;
    struct buf body, definition, schedule;
    struct credentials *credentials;
    int64_t handled_at;
    schedules_done *done;
    void *arg;
};

static int check(struct db *db, void *arg, struct error *err)
{
    struct change *change = arg;

    return definition_read(db, &change->query, &change->definition, &change->credentials, err);
}

/* With the same times as before, one that is due is not lost. */
static int follow_earlier(void *arg, const struct schedule_row *row, struct error *err)
{
    struct change *change = arg;
    struct json was = row->definition, is = json_of(&change->definition);
    bool has_same_times = json_same(json_get(was, "cron"), json_get(is, "cron")) &&
                          json_same(json_get(was, "time_zone"), json_get(is, "time_zone"));

    if (change->kind == SCHEDULE_ADD)
        return error_set(err, ERR_CONFLICT, "schedule_exists",
                         "there is a schedule called %s already", row->name);
    change->handled_at = MAX(row->handled_at, has_same_times ? 0 : change->handled_at);
    return 0;
}

static int store_credentials(struct db *db, const struct change *change, struct error *err)
{
    struct credential_key *key = change->schedules->parts.credential_key;
    scoped_free char *row = schedule_credentials_row(change->query.project, change->name);
    scoped_buf struct buf text = {0};

    if (!change->credentials)
        return credentials_remove(db, row, err);
    credentials_encrypt(change->credentials, credential_key_text(key), row, &text);
    return credential_key_save(key, err) < 0 ? -1
                                             : credentials_set_aside(db, row, text.data, 0, err);
}

static int refuse_if_revoked(void *arg, const struct schedule_row *row, struct error *err)
{
    return schedule_check_key(row, err);
}

static int put(struct db *db, struct change *change, int64_t now, struct error *err)
{
    const char *project = change->query.project;
    struct json paused = json_get(change->query.body, "paused");

    change->handled_at = now;
    if (schedules_get(db, project, change->name, follow_earlier, change, err) < 0 &&
        err->kind != ERR_NOT_FOUND)
        return -1;
    const struct schedule_row row = {project, change->name, change->author,
                                     json_of(&change->definition), change->handled_at};
    /* The key may have been revoked while the request was checked. */
    if (schedules_put(db, &row, now, err) < 0 ||
        schedules_get(db, project, change->name, refuse_if_revoked, NULL, err) < 0 ||
        store_credentials(db, change, err) < 0)
        return -1;
    return json_present(paused)
               ? schedules_set_paused(db, project, change->name,
                                      json_true(paused) ? change->author : NULL, now, err)
               : 0;
}

static int store(struct db *db, void *arg, struct error *err)
{
    struct change *change = arg;
    const char *project = change->query.project;
    const char *pauser = change->kind == SCHEDULE_PAUSE ? change->author : NULL;
    int64_t now = clock_unix_ms();

    if (change->definition.len && put(db, change, now, err) < 0)
        return -1;
    if ((pauser || change->kind == SCHEDULE_RESUME) &&
        schedules_set_paused(db, project, change->name, pauser, now, err) < 0)
        return -1;
    if (view_schedule(db, &change->query, &change->schedule, err) < 0)
        return -1;
    return change->kind == SCHEDULE_DELETE ? schedules_delete(db, project, change->name, err) : 0;
}

static void answer(void *arg, const struct error *err)
{
    struct change *change = arg;

    if (!err && change->schedules->alarm)
        alarm_set(change->schedules->alarm, 0);
    change->done(change->arg, &change->schedule, err);
    schedules_release(change->schedules);
    credentials_free(change->credentials);
    buf_free(&change->body);
    buf_free(&change->definition);
    buf_free(&change->schedule);
    free(change->name);
    free(change->author);
    free(change);
}

static void on_checked(void *arg, const struct error *err)
{
    struct change *change = arg;

    if (err)
        answer(change, err);
    else
        store_write(change->schedules->parts.store, store, answer, change);
}

void schedules_change(struct schedules *schedules, enum schedule_change kind, const char *name,
                      const struct run_request *request, schedules_done *done, void *arg)
{
    const struct catalog *catalog = runner_catalog(schedules->parts.runner, request->project);
    struct change *change = xnew(struct change, schedules, kind, xstrdup(name),
                                 xstrdup(request->author), .done = done, .arg = arg);

    if (request->body.text)
        buf_add(&change->body, request->body.text, request->body.len);
    change->query = (struct view_query){change->name, catalog->project, change->author,
                                        .catalog = catalog, .body = json_of(&change->body)};
    schedules->holders++;
    if (kind == SCHEDULE_PUT || kind == SCHEDULE_ADD)
        store_read(schedules->parts.store, catalog->project, check, on_checked, change);
    else if (kind == SCHEDULE_RESUME)
        store_write(schedules->parts.store, store, answer, change);
    else
        store_write_urgent(schedules->parts.store, store, answer, change);
}
