#include "server/machine/internal.h"

#include "base/mem.h"
#include "server/agent/briefing.h"
#include "server/agent/reply.h"
#include "server/machine/proposal.h"
#include "server/schema/schema.h"

#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

/* The rest of the context is left for the reply. */
#define FULL_PERCENT 85
/* A run's tries in an outage are this far apart at least, which doubles so many times. */
#define OUTAGE_PAUSE_MS 500
#define OUTAGE_DOUBLINGS 6

static struct json model_of(const struct machine *machine)
{
    scoped_free char *name = json_strdup(json_get(machine->record->agent, "model"));

    return json_get(machine->parts.catalog->models, name ? name : "");
}

/* Fails the run if it has nothing left to spend. */
static bool within_budget(struct machine *machine)
{
    const struct record *record = machine->record;
    const struct policy *policy = &machine->policy;
    int step = machine_current_step(machine);

    if ((double)record->usage.charged_tokens >= policy->max_tokens)
        machine_fail(machine, step, "token_budget",
                     "The run has used %" PRId64 " tokens of its budget of %.0f",
                     record->usage.charged_tokens, policy->max_tokens);
    else if (record->usage.cost_usd >= policy->max_cost_usd)
        machine_fail(machine, step, "cost_budget", "The run has spent $%.6g of its budget of $%.6g",
                     record->usage.cost_usd, policy->max_cost_usd);
    else if (policy_limits_cost(policy) && !json_true(json_get(model_of(machine), "priced")))
        machine_fail(machine, step, "cost_budget",
                     "The run's budget cannot be kept, because its model has no price");
    return !record->stopping.text;
}

void model_requests_send(struct machine *machine, enum purpose purpose, struct buf *request,
                         int64_t tokens)
{
    if (!within_budget(machine)) {
        buf_free(request);
        return;
    }
    machine->model_purpose = purpose;
    machine->requested_at = machine_now(machine);
    machine->request_tokens = tokens;
    machine_queue_command(machine, COMMAND_MODEL_START, request);
}

static bool compact(struct machine *machine, const char *reason)
{
    int shortened, dropped;

    if (!context_shrink(machine->record, &shortened, &dropped))
        return false;
    EMIT(machine, EVENT_RUN_COMPACTED, .reason.str = reason, .shortened = shortened,
         .dropped = dropped);
    return true;
}

void model_requests_begin(struct machine *machine, enum purpose purpose)
{
    int64_t room = json_int(json_get(model_of(machine), "context_tokens"), 0) * FULL_PERCENT / 100;
    scoped_buf struct buf words = {0};
    scoped_buf struct buf request = {0};

    if (machine->model_purpose || !mail_tell_model(machine))
        return;
    if (purpose == PURPOSE_PLAN)
        briefing_ask_plan(&words, machine->record->agent);
    else if (purpose == PURPOSE_BEST_EFFORT)
        briefing_ask_best_effort(&words, machine->record->agent);
    int64_t tokens = context_write(&machine->context, &request, machine->record, words.data);
    if (!room || tokens <= room || !compact(machine, "near_limit"))
        model_requests_send(machine, purpose, &request, tokens);
}

static void put_tokens(struct buf *out, const char *key, int64_t tokens)
{
    if (tokens < 0)
        json_put_null(out, key);
    else
        json_put_int(out, key, tokens);
}

bool reply_was_cut_short(const struct model_reply *reply)
{
    return strcmp(reply->finish_reason, "length") == 0;
}

static void put_usage(const struct machine *machine, struct buf *data, const char *key,
                      const struct model_reply *reply)
{
    json_open(data, key, '{');
    put_tokens(data, "input_tokens", reply->input_tokens);
    put_tokens(data, "output_tokens", reply->output_tokens);
    if (reply->cached_tokens > 0)
        json_put_int(data, "cached_tokens", reply->cached_tokens);
    /* A budget must bind even where a provider keeps no count, or gives it as 0. */
    if (reply->input_tokens <= 0 || reply->output_tokens < 0)
        json_put_int(data, "estimated_tokens",
                     machine->request_tokens +
                         (int64_t)(reply->text.len + reply->reasoning.len + reply->tool_calls.len) /
                             3);
    if (json_true(json_get(model_of(machine), "priced")))
        json_put_double(data, "cost_usd", reply->cost_usd);
    json_close(data, '}');
}

static void record_discarded(struct machine *machine, struct model_spending spent)
{
    scoped_buf struct buf usage = {0};

    if (!spent.charged_tokens)
        return;
    usage_write(&usage, NULL,
                &(struct usage){spent.input_tokens, spent.output_tokens, spent.charged_tokens,
                                spent.cost_usd, json_true(json_get(model_of(machine), "priced"))});
    EMIT(machine, EVENT_MODEL_DISCARDED, .usage = json_of(&usage));
}

void machine_on_spending(struct machine *machine, struct model_spending spent)
{
    if (machine->model_purpose)
        machine->spent = spent;
}

void model_requests_abandon(struct machine *machine)
{
    struct model_spending spent = machine->spent;

    machine->model_purpose = PURPOSE_NONE;
    machine->spent = (struct model_spending){0};
    record_discarded(machine, spent);
}

void model_requests_put_reply(const struct machine *machine, struct buf *data,
                              const struct model_reply *reply)
{
    json_put_str(data, "model", reply->model);
    json_put_str(data, "finish_reason", reply->finish_reason);
    put_usage(machine, data, "usage", reply);
    json_put_int(data, "ms", machine_now(machine) - machine->requested_at);
    json_put_int(data, "attempts", reply->attempts);
    json_put_buf(data, "text", &reply->text);
    if (reply->reasoning.len)
        json_put_buf(data, "reasoning", &reply->reasoning);
    json_put_optional(data, "tool_calls", json_of(&reply->tool_calls));
    json_put_optional(data, "echo", json_of(&reply->echo));
}

static void record_plan(struct machine *machine, const struct model_reply *reply)
{
    scoped_reply struct reply parsed = {0};
    scoped_buf struct buf told = {0};
    struct buf data = EVENT_OPEN(EVENT_RUN_PLANNED, .step = machine->record->step_count + 1);

    model_requests_put_reply(machine, &data, reply);
    reply_parse(buf_str(&reply->text), reply->text.len, false, &parsed);
    if (reply->text.len)
        briefing_plan(&told, buf_str(&parsed.said));
    json_put_buf(&data, "told", &told);
    machine_emit(machine, EVENT_RUN_PLANNED, &data);
}

/* The run still fails: the answer has had no check but its schema. `reply` may be NULL. */
static void finish_with_best_effort(struct machine *machine, const struct model_reply *reply)
{
    struct json schema = json_get(machine->record->agent, "answer_schema");
    scoped_buf struct buf answer = {0};
    scoped_buf struct buf usage = {0};
    struct error err;

    if (reply) {
        put_usage(machine, &usage, NULL, reply);
        proposal_put_best_effort(&answer, machine->record, reply, reply_was_cut_short(reply));
    }
    if (answer.len && json_present(schema) && schema_validate(schema, json_of(&answer), &err) < 0)
        buf_free(&answer);
    steps_exhaust(machine, json_of(&usage), json_of(&answer));
}

static void take_reply(struct machine *machine, enum purpose purpose,
                       const struct model_reply *reply, const struct error *err)
{
    int number = machine->record->step_count + 1;

    if (purpose == PURPOSE_REPAIR) {
        review_on_reply(machine, reply, err);
    } else if (err && strcmp(err->code, "context_overflow") == 0 && compact(machine, "overflow")) {
        return;
    } else if (purpose == PURPOSE_BEST_EFFORT) {
        finish_with_best_effort(machine, reply);
    } else if (err) {
        machine_fail(machine, number, err->code, "%s", err->message);
    } else if (purpose == PURPOSE_PLAN) {
        record_plan(machine, reply);
    } else {
        struct buf data = EVENT_OPEN(EVENT_MODEL_REPLIED, .step = number);
        model_requests_put_reply(machine, &data, reply);
        machine_emit(machine, EVENT_MODEL_REPLIED, &data);
    }
}

void machine_on_reply(struct machine *machine, const struct model_reply *reply,
                      const struct error *err)
{
    enum purpose purpose = machine->model_purpose;

    if (!purpose)
        return;
    if (reply)
        machine->spent = reply->discarded;
    model_requests_abandon(machine);
    take_reply(machine, purpose, reply, err);
    machine_advance(machine);
}

void machine_on_outage(struct machine *machine, const struct error *err, bool has_answered)
{
    const struct record *record = machine->record;
    double seconds = json_double(json_get(model_of(machine), "outage_wait_seconds"), 0);
    int64_t now = machine_calendar(machine);
    int64_t expiry = record->outage_waits ? record->outage_expiry : now + (int64_t)(seconds * 1000);
    struct error why = *err;

    if (seconds <= 0 ||
        (machine->model_purpose != PURPOSE_STEP && machine->model_purpose != PURPOSE_PLAN)) {
        machine_on_reply(machine, NULL, err);
    } else if (!has_answered && !record->has_reply && !record->outage_waits) {
        error_set(&why, err->kind, err->code,
                  "%s. It has not answered since the server started or a reload changed it, so "
                  "check its settings",
                  err->message);
        machine_on_reply(machine, NULL, &why);
    } else if (now >= expiry) {
        error_set(&why, err->kind, err->code, "%s. The run waited %g seconds for it to come back",
                  err->message, seconds);
        machine_on_reply(machine, NULL, &why);
    } else {
        scoped_free char *message =
            xprintf("The run goes on by itself when its model is back: %s", err->message);
        model_requests_abandon(machine);
        decisions_wait_with(
            machine, NULL,
            (struct EVENT_RUN_WAITING_fields){
                .step = record->step_count + 1,
                .reason.str = "outage",
                .message.str = message,
                .expires_at = expiry,
                .retry_at = now + (OUTAGE_PAUSE_MS << MIN(record->outage_waits, OUTAGE_DOUBLINGS)),
                .ms = MIN(machine_now(machine) - machine->requested_at, INT32_MAX)});
        machine_advance(machine);
    }
}

void machine_retry_model(struct machine *machine)
{
    if (record_in_outage(machine->record))
        decisions_resolve(machine);
    machine_advance(machine);
}
