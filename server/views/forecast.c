#include "server/views/forecast.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/policy/exchange.h"
#include "server/policy/rules/rules.h"
#include "server/request/agent_spec.h"
#include "storage/tables/journal.h"
#include "storage/tables/ledger.h"

#include <string.h>

struct forecast {
    struct db *db;
    const struct catalog *catalog;
    const struct record *retry;
    struct map seen; /* Effect ids of done writes, and digests of the others. */
    struct buf held; /* The former, as the items of an array. */
    struct map *amounts;
    fate_visitor *visit;
    void *arg;
    struct error *err;
};

/* Returns whether the retry did not hold that record yet. */
static bool hold(struct forecast *forecast, const char *effect_id)
{
    if (map_count_up(&forecast->seen, effect_id) > 1)
        return false;
    json_put_str(&forecast->held, NULL, effect_id);
    return true;
}

static struct json pinned_tool(const struct record *record, struct json target)
{
    json_each (tool, record->tools)
        if (json_same(json_get(tool, "name"), target))
            return tool;
    return (struct json){0};
}

static void put_checks(struct buf *out, const struct forecast *forecast, const struct record *maker,
                       const struct call *call)
{
    const struct catalog *catalog = forecast->catalog;
    const struct rule_lists lists = {catalog->rules, catalog->project_rules,
                                     json_get(maker->agent, "rules")};

    rules_select(out, &lists, catalog_toolset(catalog),
                 &(struct ruled_call){call->target, call->arguments,
                                      pinned_tool(maker, call->target), forecast->retry->subject,
                                      forecast->retry->events[0].at});
}

/* What the writes forecast so far add to the check's total; NULL if it has none. */
static double *amount_so_far(const struct forecast *forecast, struct json check)
{
    struct json per = json_get(json_get(json_get(check, "rule"), "total"), "per");
    scoped_free char *counter = json_strdup(json_get(check, "counter"));
    scoped_free char *subject = json_strdup(json_get(check, "subject"));
    const char *whose = json_is(per, "run")       ? forecast->retry->id
                        : json_is(per, "family")  ? forecast->retry->family
                        : json_is(per, "subject") ? subject
                                                  : NULL;

    if (!counter)
        return NULL;
    scoped_free char *name = xprintf("%s %s", counter, whose ?: "");
    double *amount = map_get(forecast->amounts, name);
    if (!amount)
        map_put(forecast->amounts, name, amount = xalloc(sizeof(*amount)));
    return amount;
}

static void judge_by_rules(const struct forecast *forecast, struct json checks,
                           struct verdict *verdict)
{
    scoped_buf struct buf raised = {0};

    json_open(&raised, NULL, '[');
    json_each (check, checks) {
        const double *amount = amount_so_far(forecast, check);
        json_open(&raised, NULL, '{');
        json_put_members(&raised, check, FIELDS("sum"));
        if (amount)
            json_put_double(&raised, "sum", json_double(json_get(check, "sum"), 0) + *amount);
        json_close(&raised, '}');
    }
    json_close(&raised, ']');
    rules_judge(json_of(&raised), verdict);
}

static void add_amounts(const struct forecast *forecast, struct json checks, struct json amounts)
{
    json_each (check, checks) {
        scoped_free char *counter = json_strdup(json_get(check, "counter"));
        if (counter)
            *amount_so_far(forecast, check) += json_double(json_get(amounts, counter), 0);
    }
}

/* Of a write that no record answers. `maker` has the grants that it would be made under. */
static enum write_fate fate_of(const struct forecast *forecast, const struct record *maker,
                               const struct call *call, const struct ledger_answer *answer)
{
    const struct catalog *catalog = forecast->catalog;
    const struct recorded_write *doubt = &answer->writes[WRITE_SAME_UNKNOWN];
    scoped_free char *name = json_strdup(call->target);
    struct json pinned = pinned_tool(maker, call->target);
    struct json today = json_get(catalog_toolset(catalog)->tools, name);
    struct policy policy;

    policy_load(json_get(maker->agent, "policy"), &catalog->ceiling, &policy);
    if (*doubt->id) {
        const struct write_settings settings =
            exchange_is_target(call->target)
                ? write_settings_of_host(call->target, call->arguments, policy.allow_hosts,
                                         catalog->ceiling.allow_hosts)
                : write_settings_of_tool(pinned, today.text ? today : pinned);
        return settings.idempotent && !answer->restored && !*answer->writes[WRITE_SUPERSEDING].id &&
                       forecast->retry->events[0].at - doubt->first_sent_at < settings.window_ms
                   ? FATE_SENT
                   : FATE_ASKED;
    }
    if (*answer->writes[WRITE_IN_FLIGHT].id || *answer->writes[WRITE_OTHER_UNKNOWN].id)
        return FATE_ASKED;
    scoped_verdict struct verdict verdict = {0};
    judge_by_rules(forecast, json_of(&answer->checks), &verdict);
    if (verdict.action == RULE_DENY)
        return FATE_DENIED;
    bool needs_approval =
        verdict.action == RULE_ASK || json_is(json_get(forecast->retry->guard, "writes"), "ask") ||
        policy.approval >= APPROVAL_WRITES || json_true(json_get(pinned, "approval")) ||
        json_true(json_get(today, "approval"));
    if (needs_approval || answer->restored || answer->incomplete ||
        ledger_retry_objection(answer) != OBJECTION_NONE)
        return FATE_ASKED;
    add_amounts(forecast, json_of(&answer->checks), json_of(&verdict.amounts));
    return FATE_SENT;
}

/* Asks the ledger what the guard would. */
static int foresee_undone(struct forecast *forecast, const struct record *maker,
                          const struct call *call)
{
    struct json stored = json_get(call->outcome, "identity"), none = {0};
    struct ledger_question question = {
        .in_fork = true,
        .in_retry = true,
        .target = call->target,
        .identity = stored.text ? identity_read(stored)
                                : identity_of(call->target, call->arguments, none, none),
    };
    struct ledger_answer answer = {0};
    scoped_buf struct buf checks = {0};

    /* Code that is refused often tries again. */
    if (json_is(json_get(json_get(call->outcome, "error"), "code"), "invalid_arguments") ||
        map_count_up(&forecast->seen, question.identity.exact) > 1)
        return 0;
    scoped_free char *held = xprintf("[%s]", buf_str(&forecast->held));
    question.also_held = (struct json){held, strlen(held)};
    put_checks(&checks, forecast, maker, call);
    question.checks = json_of(&checks);
    memcpy(question.run, forecast->retry->id, ID_SIZE);
    memcpy(question.line, forecast->retry->id, ID_SIZE);
    memcpy(question.family, forecast->retry->family, ID_SIZE);
    int status =
        ledger_ask(forecast->db, forecast->catalog->project, &question, 0, &answer, forecast->err);
    const char *done = answer.writes[WRITE_SAME_FREE].id;
    if (status == 0) {
        bool reused = (*done && hold(forecast, done)) || *answer.writes[WRITE_SAME_DECLARED].id;
        forecast->visit(forecast->arg, call->target,
                        reused ? FATE_REUSED : fate_of(forecast, maker, call, &answer));
    }
    ledger_answer_free(&answer);
    return status;
}

static bool is_undone(const struct call *call)
{
    return call->write && call->write_outcome != WRITE_DONE;
}

/* Steps `first` to `last` of a run are expected to make their calls again. */
static int foresee_calls(struct forecast *forecast, const struct record *record, int first,
                         int last);

/* A sub-agent starts anew. Its model is taken to do as before, up to the first write that failed.
 */
static int foresee_sub_agent(struct forecast *forecast, const struct call *call, bool runs_again)
{
    scoped_record struct record *child =
        journal_load_lean(forecast->db, call->sub_agent, forecast->err);
    int last = 0;

    if (!child)
        return forecast->err->kind == ERR_NOT_FOUND ? 0 : -1;
    /* An imported journal may name any run. */
    if (strcmp(child->family, forecast->retry->family) != 0 ||
        json_count(child->ancestors) > MAX_AGENT_DEPTH ||
        map_count_up(&forecast->seen, child->id) > 1)
        return 0;
    for (int i = 0; i < child->call_count && runs_again; i++) {
        last = child->calls[i]->step->number;
        runs_again = !is_undone(child->calls[i]);
    }
    return foresee_calls(forecast, child, 1, last);
}

static int foresee_calls(struct forecast *forecast, const struct record *record, int first,
                         int last)
{
    const struct record *maker = json_present(record->parent) ? record : forecast->retry;
    int status = 0;

    for (int i = 0; i < record->call_count && status == 0; i++) {
        const struct call *call = record->calls[i];
        int step = call->step->number;
        bool again = step >= first && step <= last;
        if (*call->sub_agent && step <= record->earlier_steps) {
            json_each (effect, json_get(call->outcome, "effects"))
                json_put_str(&forecast->held, NULL, json_copy(effect, (char[ID_SIZE]){0}, ID_SIZE));
        } else if (*call->sub_agent) {
            status = foresee_sub_agent(forecast, call, again);
        } else if (is_undone(call)) {
            status = again ? foresee_undone(forecast, maker, call) : 0;
        } else if (call->write && hold(forecast, call->effect_id) && step > record->earlier_steps) {
            forecast->visit(forecast->arg, call->target, FATE_REUSED);
        }
    }
    return status;
}

int forecast_retry(struct db *db, const struct catalog *catalog, const struct record *source,
                   const struct record *retry, struct map *amounts, fate_visitor *visit, void *arg,
                   struct error *err)
{
    struct forecast forecast = {db,         catalog,   retry, .amounts = amounts, .visit = visit,
                                .arg = arg, .err = err};
    int first = (int)json_int(json_get(retry->fork, "from_step"), 1);
    /* What a model writes after the retried step is not known. */
    int status =
        foresee_calls(&forecast, source, first, json_present(source->script) ? MAX_STEPS : first);

    map_free(&forecast.seen);
    buf_free(&forecast.held);
    return status;
}
