#include "api/mcp/results.h"

#include "api/mcp/attachments.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/text.h"
#include "server/agent/prompt.h"
#include "server/views/view.h"
#include "storage/index/outlines.h"
#include "storage/index/steps.h"

#include <string.h>

#define ANSWER_BYTES (64 * KIB)
#define REASON_BYTES (4 * KIB)

struct result {
    const struct mcp_result_query *query;
    struct json run;
    char *url;
    bool is_session;
    int step;
    struct buf text;
    struct mcp_attachments attachments;
    const char *status;
    struct json answer, error_code;
};

static void result_free(struct result *result)
{
    free(result->url);
    buf_free(&result->text);
    mcp_attachments_free(&result->attachments);
}

static void add_line(struct buf *text, struct json value, size_t limit)
{
    scoped_buf struct buf whole = {0};

    if (json_type(value) == JSON_STRING)
        json_decode(value, &whole);
    else
        json_minify(&whole, value);
    text_shorten(text, buf_str(&whole), whole.len, limit);
    buf_putc(text, '\n');
}

static void put_text(struct buf *out, const struct buf *text)
{
    json_open(out, NULL, '{');
    json_put_str(out, "type", "text");
    json_put_buf(out, "text", text);
    json_close(out, '}');
}

void mcp_put_refusal(struct buf *out, const struct error *why)
{
    scoped_buf struct buf text = {0};

    buf_printf(&text, "%s (%s)", why->message, why->code);
    json_open(out, "content", '[');
    put_text(out, &text);
    json_close(out, ']');
    json_put_bool(out, "isError", true);
}

/* Some clients show a model only "content", and others only "structuredContent". */
static void put_result(struct buf *out, struct result *result)
{
    struct mcp_attachments *attached = &result->attachments;
    struct buf *text = &result->text;
    const char *run = result->query->run;

    mcp_attachments_end(attached);
    buf_add(text, buf_str(&attached->notes), attached->notes.len);
    if (result->query->is_repeat)
        buf_puts(text, "This call repeats an earlier one, so nothing was started again.\n");
    buf_printf(text, "\n%s: %s\nPage: %s", result->is_session ? "session" : "run", run,
               result->url);
    json_open(out, "content", '[');
    put_text(out, text);
    json_each (block, json_of(&attached->content))
        json_put(out, NULL, block);
    json_close(out, ']');
    json_open(out, "structuredContent", '{');
    json_put_str(out, "status", result->status);
    json_put_str(out, "run", run);
    if (result->is_session) {
        json_put_str(out, "session", run);
        json_put_int(out, "step", result->step);
    }
    json_put_str(out, "url", result->url);
    json_put_bool(out, "repeated", result->query->is_repeat);
    json_put_optional(out, "error", result->error_code);
    if (result->answer.len <= ANSWER_BYTES)
        json_put_optional(out, "answer", result->answer);
    json_put_buf(out, "text", text);
    json_close(out, '}');
    json_put_bool(out, "isError",
                  strcmp(result->status, "failed") == 0 ||
                      (strcmp(result->status, "cancelled") == 0 && !result->query->wants_end));
}

static void put_write(struct buf *list, const struct call *call)
{
    struct large_value large;

    json_open(list, NULL, '{');
    json_put(list, "target", call->target);
    if (outline_find(call->arguments, &large))
        json_put_str(list, "arguments", "...");
    else
        json_put(list, "arguments", call->arguments);
    json_close(list, '}');
}

/* With the words that a run's own model reads, so that it too knows which writes not to repeat. */
static int describe_outcome(struct db *db, struct result *result, const struct step *step,
                            struct json outcome, struct error *err)
{
    scoped_buf struct buf done = {0}, reused = {0}, in_doubt = {0};
    struct buf *lists[] = {&done, &reused, &in_doubt};

    for (size_t i = 0; i < countof(lists); i++)
        json_open(lists[i], NULL, '[');
    for (int i = 1; i <= step->call_count; i++) {
        scoped_part struct run_part part = {0};
        const struct call *call = &part.call;
        if (steps_read_call(db, result->query->run, step->first_call + i, &part, err) < 0)
            return -1;
        if (call->write && call->write_outcome != WRITE_REFUSED)
            put_write(call->write_outcome == WRITE_DONE ? &done : &in_doubt, call);
        if (call->write && json_present(json_get(call->outcome, "earlier")))
            put_write(&reused, call);
    }
    for (size_t i = 0; i < countof(lists); i++)
        json_close(lists[i], ']');
    prompt_outcome(&result->text, &(struct observation){.outcome = outcome,
                                                        .writes = json_of(&done),
                                                        .reused = json_of(&reused),
                                                        .in_doubt = json_of(&in_doubt),
                                                        .has_vision = true});
    return 0;
}

/* Returns whether the step has an outcome; or -1. `outcome` takes it, whole. */
static int describe_step(struct db *db, struct result *result, struct buf *outcome,
                         struct error *err)
{
    const char *run = result->query->run;
    scoped_part struct run_part part = {0};

    if (steps_read(db, run, result->step, &part, err) < 0)
        return -1;
    if (!part.step.outcome.text)
        return 0;
    json_put(outcome, NULL, part.step.outcome);
    if (outlines_expand(db, run, outcome, SIZE_MAX, err) < 0 ||
        describe_outcome(db, result, &part.step, json_of(outcome), err) < 0)
        return -1;
    result->status = json_present(json_get(json_of(outcome), "error")) ? "failed" : "succeeded";
    result->error_code = json_get(json_get(json_of(outcome), "error"), "code");
    result->answer = json_get(json_of(outcome), "result");
    if (part.step.final) {
        buf_puts(&result->text, "Answer: ");
        add_line(&result->text, json_or_null(result->answer), ANSWER_BYTES);
    }
    mcp_attach_images(&result->attachments, json_get(json_of(outcome), "images"));
    return mcp_attach_files(&result->attachments, db, run, result->step, result->step, err) < 0 ? -1
                                                                                                : 1;
}

static void describe_end(struct result *result, enum run_status status)
{
    struct json error = json_get(result->run, "error");
    struct json counts = json_get(result->run, "write_counts");
    int done = (int)json_int(json_get(counts, "done"), 0);
    int unknown = (int)json_int(json_get(counts, "unknown"), 0);
    const char *noun = result->is_session ? "session" : "run";
    char code[64];

    result->status = run_status_names[status];
    result->error_code = json_get(error, "code");
    if (status == RUN_SUCCEEDED && result->is_session) {
        buf_puts(&result->text, "The session has ended.\n");
        return;
    }
    if (status == RUN_SUCCEEDED) {
        result->answer = json_get(result->run, "answer");
        add_line(&result->text, result->answer, ANSWER_BYTES);
        return;
    }
    if (json_is(result->error_code, "expired")) {
        buf_puts(&result->text, "The session has ended, because it was left idle.\n");
    } else if (status == RUN_CANCELLED) {
        buf_printf(&result->text, "The %s was cancelled.%s\n", noun,
                   result->query->is_repeat ? " A new call would start the work anew." : "");
    } else {
        buf_printf(&result->text, "The %s failed with %s: ", noun,
                   json_copy(json_get(error, "code"), code, sizeof(code)));
        add_line(&result->text, json_get(error, "message"), REASON_BYTES);
    }
    if (done || unknown)
        buf_printf(&result->text,
                   "Of its own writes, %d took place and %d may have. A new call would make them "
                   "again.\n",
                   done, unknown);
}

static bool is_worth_waiting(const struct mcp_result_query *query, struct json waiting)
{
    struct json reason = json_get(waiting, "reason");
    int64_t wakes_at = json_time(json_get(waiting, "expires_at"));

    if (query->patience_ms <= 0)
        return false;
    return query->is_patient || !json_present(waiting) || json_is(reason, "outage") ||
           (wait_need_of(reason) == NEEDS_NOTHING &&
            wakes_at < clock_unix_ms() + query->patience_ms);
}

static void describe_pending(struct result *result, struct json waiting, struct json sub_agent)
{
    struct json question = json_get(waiting, "question");
    struct buf *text = &result->text;
    char reason[32], run[ID_SIZE];

    result->status = json_present(waiting) ? "waiting" : "running";
    if (sub_agent.text) {
        free(result->url);
        result->url =
            xprintf("%s/runs/%s", result->query->site, json_copy(sub_agent, run, sizeof(run)));
    }
    if (!json_present(waiting)) {
        buf_puts(text, "Still running.\n");
    } else {
        buf_printf(
            text, "Waiting (%s): ", json_copy(json_get(waiting, "reason"), reason, sizeof(reason)));
        add_line(text, json_present(question) ? question : json_get(waiting, "message"),
                 REASON_BYTES);
    }
    if (json_present(waiting) && wait_need_of(json_get(waiting, "reason")) == NEEDS_DECISION)
        buf_printf(text,
                   "You cannot decide this. Give your user this link, where a person can: %s\n",
                   result->url);
    buf_printf(text,
               "Do not repeat the call. For its result, now or later, call get_result with "
               "{\"run\": \"%s\"",
               result->query->run);
    if (result->is_session && result->step)
        buf_printf(text, ", \"step\": %d", result->step);
    buf_puts(text, "}.\n");
}

int mcp_put_result(struct db *db, const struct mcp_result_query *query, struct buf *out,
                   struct error *err)
{
    __attribute__((cleanup(result_free))) struct result result = {query, .step = query->step};
    scoped_buf struct buf run = {0}, outcome = {0};
    struct run_size size;

    if (view_run(db, &(struct view_query){query->run, query->project}, &run, err) < 0)
        return -1;
    result.run = json_of(&run);
    result.url = xprintf("%s/runs/%s", query->site, query->run);
    result.attachments = (struct mcp_attachments){query->blobs, result.url};
    result.is_session = json_true(json_get(result.run, "interactive"));
    struct json below = json_get(result.run, "sub_agent_waiting");
    struct json waiting = json_get(below.text ? below : result.run, "waiting");
    int status = choice_index(json_get(result.run, "status"), run_status_names);
    int steps = (int)json_int(json_get(result.run, "step_count"), 0);
    bool has_ended = status > RUN_WAITING;
    bool is_idle = json_is(json_get(waiting, "reason"), "next_step");
    bool wants_step = result.is_session && !query->wants_end;

    /* A step that was accepted may have been cancelled before it began. */
    if (wants_step && ((is_idle && (query->step ?: 1) > steps) ||
                       (has_ended && query->step > steps + (status != RUN_SUCCEEDED))))
        return error_set(err, ERR_NOT_FOUND, "not_found", "the session has run only %d steps",
                         steps);
    /* A step is over once the session has gone past it, for then its variables are saved too. */
    if (!has_ended && !(wants_step && (is_idle || (query->step && query->step < steps)))) {
        if (is_worth_waiting(query, waiting))
            return MCP_UNREADY;
        describe_pending(&result, waiting, json_get(below, "run"));
        put_result(out, &result);
        return json_present(waiting) ? MCP_WAITING : MCP_RUNNING;
    }
    if (steps_open(db, query->run, &size, err) < 0)
        return -1;
    result.step = query->step ?: steps;
    int described = wants_step && result.step && result.step <= steps
                        ? describe_step(db, &result, &outcome, err)
                        : 0;
    if (described < 0 || (!result.is_session &&
                          mcp_attach_files(&result.attachments, db, query->run, 1, steps, err) < 0))
        return -1;
    if (!described || (has_ended && status != RUN_SUCCEEDED && result.step == steps &&
                       strcmp(result.status, "failed") == 0))
        describe_end(&result, has_ended ? (enum run_status)status : RUN_FAILED);
    put_result(out, &result);
    return MCP_FINAL;
}
