/* From a call and what is on disk to the runner's next command. */
#include "api/mcp/call.h"

#include "api/mcp/tools.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "storage/index/outlines.h"
#include "storage/index/steps.h"

#include <stdio.h>
#include <string.h>

/* No MCP session is part of it: a client that has lost its connection often opens a new one. */
void mcp_plan_identify(struct mcp_plan *plan)
{
    const struct mcp_arguments *given = plan->arguments;
    scoped_buf struct buf text = {0};

    if (!*given->digest)
        return;
    buf_printf(&text, "%s %s", given->digest,
               given->tool == MCP_RUN_PYTHON ? plan->python_agent ?: "" : "");
    sha256_hex(text.data, text.len, plan->row.arguments);
    buf_truncate(&text, 0);
    buf_printf(&text, "%s\n", plan->caller->project);
    if (given->idempotency_key.text) {
        buf_puts(&text, "\n");
        json_decode(given->idempotency_key, &text);
    } else {
        buf_printf(&text, "%s\n%s", plan->caller->name, plan->row.arguments);
    }
    sha256_hex(text.data, text.len, plan->row.identity);
}

int mcp_plan_adopt(struct mcp_plan *plan, const struct mcp_call_row *row, struct error *err)
{
    if (strcmp(row->arguments, plan->row.arguments) != 0)
        return error_set(err, ERR_UNPROCESSABLE, "idempotency_key_reused",
                         "this idempotency_key was used for a different call");
    plan->row = *row;
    plan->has_row = true;
    return 0;
}

static void put_inputs(struct buf *out, const struct mcp_arguments *given)
{
    char digest[DIGEST_SIZE];

    json_open(out, "inputs", '[');
    for (const struct mcp_file *file = given->files;
         file && file < given->files + given->file_count; file++) {
        sha256_hex(buf_str(&file->bytes), file->bytes.len, digest);
        json_open(out, NULL, '{');
        json_put(out, "path", file->path);
        json_put_str(out, "file", digest);
        json_close(out, '}');
    }
    json_close(out, ']');
}

static void plan_creation(struct mcp_plan *plan)
{
    const struct mcp_arguments *given = plan->arguments;
    struct buf *out = &plan->body;

    plan->action = MCP_CREATE;
    json_open(out, NULL, '{');
    json_put(out, "metadata", JSON_LITERAL("{\"via\":\"mcp\"}"));
    put_inputs(out, given);
    if (given->tool == MCP_AGENT) {
        json_put_str(out, "agent", given->agent);
        json_put(out, "task", given->task);
        json_put_optional(out, "variables", given->variables);
        json_put_optional(out, "images", given->images);
    } else {
        json_put_bool(out, "interactive", true);
        mcp_put_python_agent(out, "agent", plan->python_agent, plan->catalog);
    }
    json_close(out, '}');
}

/* A decision's comment, by which the journal says whose step it is. */
static char *signature_of(const struct mcp_plan *plan)
{
    return xprintf("MCP call %.32s", plan->row.identity);
}

struct search {
    const char *signature;
    bool is_ours;
};

static int check_decision(void *arg, const struct stored_event *event, size_t size,
                          struct error *err)
{
    struct search *search = arg;

    if (event_type_of(event->type) != EVENT_RUN_DECIDED)
        return 0;
    search->is_ours = json_is(json_get((struct json){event->data, event->data_len}, "comment"),
                              search->signature);
    return 1;
}

/* The row is stored first, so the server may have died before the decision, and another call may
 * have taken that step. Returns whether this one did; or -1. */
static int has_sent_step(struct db *db, const struct mcp_plan *plan, struct error *err)
{
    scoped_free char *signature = signature_of(plan);
    struct search search = {signature};

    if (plan->row.step &&
        outlines_read(db, plan->row.run, plan->row.after, false, check_decision, &search, err) < 0)
        return -1;
    return search.is_ours;
}

static void plan_decision(struct mcp_plan *plan, struct json waiting, enum mcp_action action)
{
    scoped_free char *signature = signature_of(plan);
    struct buf *out = &plan->body;

    plan->action = action;
    json_open(out, NULL, '{');
    json_put(out, "id", json_get(waiting, "id"));
    json_put_str(out, "decision", action == MCP_SEND_STEP ? "run" : "finish");
    if (action == MCP_SEND_STEP) {
        json_put_str(out, "comment", signature);
        json_put(out, "code", plan->arguments->code);
    }
    json_close(out, '}');
}

static int plan_for_run(struct db *db, struct mcp_plan *plan, struct error *err)
{
    const char *id = plan->row.run;
    scoped_buf struct buf view = {0};
    struct run_size size;
    char text[32];

    if (view_run(db, &(struct view_query){id, plan->caller->project}, &view, err) < 0)
        return -1;
    struct json run = json_of(&view), waiting = json_get(run, "waiting");
    bool is_idle = json_is(json_get(waiting, "reason"), "next_step");
    if (plan->arguments->tool == MCP_STOP_RUN) {
        plan->action = MCP_CANCEL_RUN;
        if (is_idle)
            plan_decision(plan, waiting, MCP_FINISH_SESSION);
        return 0;
    }
    if (!json_true(json_get(run, "interactive")))
        return error_field(err, "invalid_field", "", "session", "%s is not a Python session", id);
    if (choice_index(json_get(run, "status"), run_status_names) > RUN_WAITING)
        return error_set(err, ERR_CONFLICT, "session_ended",
                         "The code was not run: the session %s has ended, with the status %s. "
                         "Leave out \"session\" to start a new one",
                         id, json_copy(json_get(run, "status"), text, sizeof(text)));
    if (json_present(waiting) && !is_idle)
        return error_set(err, ERR_CONFLICT, "session_busy",
                         "The code was not run: an earlier call in %s is waiting (%s). Call "
                         "get_result to wait for it",
                         id, json_copy(json_get(waiting, "reason"), text, sizeof(text)));
    plan->action = MCP_AWAIT_SESSION;
    if (!is_idle)
        return 0;
    if (steps_measure(db, id, &size, err) < 0)
        return -1;
    plan->row.step = size.steps + 1;
    plan->row.after = size.events;
    plan_decision(plan, waiting, MCP_SEND_STEP);
    return 0;
}

int mcp_plan_next(struct db *db, struct mcp_plan *plan, struct error *err)
{
    const struct mcp_arguments *given = plan->arguments;
    struct mcp_call_row stored;
    int found = *plan->row.identity ? mcp_calls_find(db, plan->row.identity, &stored, err) : 0;

    buf_free(&plan->body);
    if (found < 0 || (found && mcp_plan_adopt(plan, &stored, err) < 0))
        return -1;
    int begun = found && given->tool != MCP_AGENT ? has_sent_step(db, plan, err) : found;
    if (begun) {
        plan->action = MCP_FOLLOW;
        return begun < 0 ? -1 : 0;
    }
    if (!found && !*given->run) {
        plan_creation(plan);
        return 0;
    }
    if (!found)
        snprintf(plan->row.run, ID_SIZE, "%s", given->run);
    return plan_for_run(db, plan, err);
}
