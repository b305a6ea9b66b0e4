/* What a set of rules would have done to past calls. Totals start at nothing, and are in memory. */
#include "server/views/view.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/policy/rules/rules.h"
#include "storage/rules/past_calls.h"
#include "storage/rules/sources.h"

#include <string.h>

#define DEFAULT_RUNS 1000
#define MAX_RUNS 10000
#define MAX_CALLS 20000
#define MAX_LISTED 1000

/* Oldest first. Those before `first` have left the window, and `sum`. */
struct total {
    struct entry {
        int64_t at;
        double amount;
    } * entries;
    size_t first, count;
    long double sum;
};

struct forecast {
    struct db *db;
    struct rule_lists lists;
    const struct toolset *offered;
    struct map totals, runs, stopped_runs;
    int64_t run_count, stopped_run_count, calls;
    int64_t by_action[RULE_DENY + 1];
    struct buf *out;
};

static struct total *total_of(struct forecast *forecast, const struct past_call *call,
                              struct json check)
{
    struct json per = json_get(json_get(json_get(check, "rule"), "total"), "per");
    struct json top = json_at(json_get(json_get(call->created, "parent"), "ancestors"), 0);
    scoped_free char *counter = json_strdup(json_get(check, "counter"));
    scoped_free char *named = json_strdup(json_is(per, "run") ? top : json_get(check, "subject"));
    const char *scope = json_is(per, "project")  ? ""
                        : json_is(per, "family") ? call->family
                        : named                  ? named
                                                 : call->run;
    scoped_free char *key = xprintf("%s %s", scope, counter);
    struct total *total = map_get(&forecast->totals, key);
    int64_t since = json_int(json_get(check, "since"), 0);

    if (!total)
        map_put(&forecast->totals, key, total = xalloc(sizeof(*total)));
    while (total->first < total->count && total->entries[total->first].at <= since)
        total->sum -= total->entries[total->first++].amount;
    return total;
}

static int complete(struct forecast *forecast, const struct past_call *call, struct json checks,
                    struct buf *out, struct error *err)
{
    json_open(out, NULL, '[');
    json_each (check, checks) {
        json_open(out, NULL, '{');
        json_splice(out, check);
        if (sources_put_unseen(forecast->db, call->family, call->rowid, check, out, err) < 0)
            return -1;
        if (json_get(check, "counter").text)
            json_put_double(out, "sum", (double)total_of(forecast, call, check)->sum);
        json_close(out, '}');
    }
    json_close(out, ']');
    return 0;
}

static void count(struct forecast *forecast, const struct past_call *call, struct json checks,
                  struct json amounts)
{
    json_each (check, checks) {
        scoped_free char *counter = json_strdup(json_get(check, "counter"));
        double amount = counter ? json_double(json_get(amounts, counter), 0) : 0;
        if (amount <= 0)
            continue;
        struct total *total = total_of(forecast, call, check);
        *array_push(total->entries, total->count) = (struct entry){call->at, amount};
        total->sum += amount;
    }
}

static void list(struct buf *out, const struct past_call *call, const struct verdict *verdict)
{
    json_open(out, NULL, '{');
    json_put_str(out, "run", call->run);
    for (const char *const *key = FIELDS("step", "call", "target"); *key; key++)
        json_put(out, *key, json_get(call->request, *key));
    json_put_str(out, "status", call_status_names[call->status]);
    json_put_str(out, "action", verdict->action == RULE_ASK ? "ask" : "deny");
    json_put(out, "rules", json_of(&verdict->rules));
    json_put_buf(out, "message", &verdict->message);
    json_close(out, '}');
}

static struct json pinned_tool(const struct past_call *call)
{
    scoped_free char *name = json_strdup(json_get(call->request, "target"));
    struct json tools = json_get(call->created, "tools");

    json_each (tool, tools)
        if (name && json_is(json_get(tool, "name"), name))
            return tool;
    return (struct json){0};
}

static int try_call(void *arg, const struct past_call *call, struct error *err)
{
    struct forecast *forecast = arg;
    bool by_rule = json_is(json_get(json_get(call->outcome, "error"), "code"), RULE_DENIED);
    scoped_buf struct buf checks = {0}, completed = {0};
    scoped_verdict struct verdict verdict = {0};

    /* It was stopped before any rule would have been asked. */
    if (call->status == CALL_DENIED && !by_rule)
        return 0;
    forecast->calls++;
    forecast->run_count += map_count_up(&forecast->runs, call->run) == 1;
    rules_select(&checks, &forecast->lists, forecast->offered,
                 &(struct ruled_call){json_get(call->request, "target"),
                                      json_get(call->request, "arguments"), pinned_tool(call),
                                      json_get(call->created, "subject"), call->at});
    if (complete(forecast, call, json_of(&checks), &completed, err) < 0)
        return -1;
    rules_judge(json_of(&completed), &verdict);
    if (verdict.action != RULE_DENY && (by_rule || !call->refused))
        count(forecast, call, json_of(&checks), json_of(&verdict.amounts));
    if (verdict.action == RULE_ALLOW)
        return 0;
    forecast->stopped_run_count += map_count_up(&forecast->stopped_runs, call->run) == 1;
    forecast->by_action[verdict.action]++;
    if (forecast->by_action[RULE_ASK] + forecast->by_action[RULE_DENY] <= MAX_LISTED)
        list(forecast->out, call, &verdict);
    return 0;
}

static void free_entries(void *arg, const char *name, void *total)
{
    free(((struct total *)total)->entries);
}

int view_rules_test(struct db *db, const struct view_query *query, struct buf *out,
                    struct error *err)
{
    const struct catalog *catalog = query->catalog;
    struct forecast forecast = {
        db, {catalog->rules, catalog->project_rules}, catalog_toolset(catalog), .out = out};
    struct json rules = json_get(query->body, "rules");
    int64_t runs = DEFAULT_RUNS;

    if (fields_check(query->body, "", FIELDS("rules", "runs"), err) < 0 ||
        field_int(query->body, "", "runs", 1, MAX_RUNS, &runs, err) < 0 ||
        rules_check(query->body, "", err) < 0 ||
        rules_check_names(rules, "", forecast.offered, (struct json){0}, err) < 0)
        return -1;
    if (json_present(rules))
        forecast.lists = (struct rule_lists){rules};
    json_open(out, NULL, '{');
    json_open(out, "data", '[');
    int status = past_calls_visit(db, query->project, runs, MAX_CALLS, try_call, &forecast, err);
    json_close(out, ']');
    json_put_int(out, "runs", forecast.run_count);
    json_put_int(out, "calls", forecast.calls);
    json_put_int(out, "stopped_runs", forecast.stopped_run_count);
    json_put_int(out, "asked", forecast.by_action[RULE_ASK]);
    json_put_int(out, "denied", forecast.by_action[RULE_DENY]);
    json_close(out, '}');
    map_each(&forecast.totals, free_entries, NULL);
    map_free_with_values(&forecast.totals);
    map_free(&forecast.runs);
    map_free(&forecast.stopped_runs);
    return status;
}
