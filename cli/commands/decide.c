#include "base/id.h"
#include "base/mem.h"
#include "cli/client/follow.h"
#include "cli/client/input.h"
#include "cli/client/report.h"
#include "cli/commands/commands.h"

static int decide(const struct args *args, struct error *err)
{
    const char *id = run_operand(args, err);
    scoped_response struct response run = {0};
    scoped_buf struct buf body = {0};

    json_open(&body, NULL, '{');
    json_put_str(&body, "decision", args->operands[1]);
    if (!id || put_text_flag(&body, args, "id", err) < 0 ||
        put_text_flag(&body, args, "comment", err) < 0 ||
        put_file_flag(&body, args, "code", err) < 0 ||
        put_json_flag(&body, args, "answer", err) < 0 ||
        put_json_flag(&body, args, "result", err) < 0 || put_credentials(&body, args, err) < 0)
        return -1;
    scoped_client struct client *client = client_open(args, CLIENT_RUNS_CODE, err);
    if (!client || client_get(client, &run, err, "/v1/runs/%s", id) < 0)
        return -1;
    struct json waiting = run_wait(run.json);
    scoped_free char *status = json_strdup(json_get(run.json, "status"));
    if (!json_present(waiting))
        return error_set(err, ERR_CONFLICT, "refused", "%s is not waiting: its status is %s", id,
                         status ? status : "unknown");
    if (!args_value(args, "id"))
        json_put(&body, "id", json_get(waiting, "id"));
    json_close(&body, '}');
    char below[ID_SIZE];
    json_copy(json_get(json_get(run.json, "sub_agent_waiting"), "run"), below, sizeof(below));
    bool is_below = id_valid("run", below);
    scoped_free char *path = xprintf("/v1/runs/%s/decisions", is_below ? below : id);
    struct json step = is_below ? json_get(run.json, "step_count") : json_get(waiting, "step");
    return follow_parent(client, args, id, path, json_of(&body), json_int(step, 1), err);
}

static const struct flag flags[] = {
    {"id", "ID", "Decide only if this is still what the run waits for"},
    {"comment", "TEXT", "Kept with the decision"},
    {"code", "FILE", "With approve: run this Python in place of the step's code"},
    {"result", "VALUE", "With happened: what the call returned; JSON, or else text"},
    {"answer", "VALUE", "With answer: the reply to a question; JSON, or else text"},
    {"model", "NAME", "The provider's model, for a temporary server"},
    {0},
};

const struct subcommand decide_subcommand = {
    .name = "decide",
    .summary = "Answer a run that is waiting",
    .syntax = {"RUN DECISION", 2, 2},
    .syntax.about =
        "Answers a run that waits, or whose sub-agent does, and follows it as\n"
        "`reprise run` does. DECISION is\n"
        "  approve, reject   for an approval\n"
        "  same              for one that is shown beside an earlier write: it is that\n"
        "                    write again, and gets its result\n"
        "  answer, reject    for a question\n"
        "  renew, reject     for a credential that is missing or was rejected\n"
        "  happened, did_not_happen, retry, fail\n"
        "                    for a write whose outcome is in doubt\n"
        "`reprise show RUN` gives the evidence, and the decisions that are on offer.",
    .syntax.groups = {flags, credential_flags, client_flags},
    .act = decide,
};
