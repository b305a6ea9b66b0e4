#include "base/id.h"
#include "base/map.h"
#include "base/mem.h"
#include "cli/client/follow.h"
#include "cli/client/input.h"
#include "cli/client/report.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

#include <string.h>

#define PER_REQUEST 1000

/* The first word of each line, as `reprise inbox` prints them, as an array. */
static int read_waits(const char *path, struct buf *ids, struct error *err)
{
    scoped_buf struct buf text = {0};
    scoped_map struct map seen = {0};
    int number = 0;

    if (read_text_file(path, &text, err) < 0)
        return -1;
    json_open(ids, NULL, '[');
    for (char *rest = text.data, *line; (line = strsep(&rest, "\n"));) {
        number++;
        line += strspn(line, " \t");
        line[strcspn(line, " \t")] = '\0';
        if (*line && strncmp(line, "wait_", strlen("wait_")) != 0)
            return usage_error(
                err, "%s, line %d: expected a wait's id first, as `reprise inbox` prints it", path,
                number);
        if (*line && map_count_up(&seen, line) == 1)
            json_put_str(ids, NULL, line);
    }
    json_close(ids, ']');
    return 0;
}

/* Takes up to a request's worth of `ids` after `*id`, and leaves it at the last. */
static int put_decisions(struct buf *body, const struct args *args, struct json ids,
                         struct json *id, struct error *err)
{
    json_open(body, NULL, '{');
    json_open(body, "decisions", '[');
    for (int i = 0; i < PER_REQUEST && json_next(ids, NULL, id); i++) {
        json_open(body, NULL, '{');
        json_put(body, "id", *id);
        json_put_str(body, "decision", args->operands[0]);
        if (put_text_flag(body, args, "comment", err) < 0 ||
            put_json_flag(body, args, "result", err) < 0)
            return -1;
        json_close(body, '}');
    }
    json_close(body, ']');
    json_close(body, '}');
    return 0;
}

static void print_result(struct json result)
{
    scoped_free char *id = one_line(json_get(result, "id"), SIZE_MAX);
    scoped_free char *status = one_line(json_get(result, "status"), SIZE_MAX);
    scoped_free char *message = json_strdup(json_get(result, "message"));

    say(stdout, "%s  %s%s%s\n", id, status, message ? ": " : "", message ? message : "");
}

static int decide_many(const struct args *args, struct error *err)
{
    scoped_buf struct buf ids = {0};
    struct json id = {0};
    size_t decided = 0;

    if (args->operand_count != 1 || args_value(args, "id") || args_value(args, "code") ||
        args_value(args, "answer"))
        return usage_error(err,
                           "--waits takes DECISION with no RUN, and no --id, --code or --answer");
    if (read_waits(args_value(args, "waits"), &ids, err) < 0)
        return -1;
    size_t count = json_count(json_of(&ids));
    scoped_client struct client *client = client_open(args, CLIENT_LASTING, err);
    if (!client)
        return -1;
    for (size_t sent = 0; sent < count; sent += PER_REQUEST) {
        scoped_response struct response reply = {0};
        scoped_buf struct buf body = {0};
        if (put_decisions(&body, args, json_of(&ids), &id, err) < 0 ||
            client_post(client, json_of(&body), &reply, err, "/v1/decisions") < 0)
            return -1;
        struct json results = json_get(reply.json, "data");
        json_each (result, results) {
            decided += json_is(json_get(result, "status"), "decided");
            if (args_value(args, "json"))
                say_json(stdout, result);
            else
                print_result(result);
        }
    }
    say(stderr, "Decided %zu of %zu.\n", decided, count);
    return decided == count ? STATUS_OK : STATUS_FAILED;
}

static int decide_one(const struct args *args, struct error *err)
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

static int decide(const struct args *args, struct error *err)
{
    if (args_value(args, "waits"))
        return decide_many(args, err);
    return args->operand_count == 2
               ? decide_one(args, err)
               : usage_error(err, "expected RUN DECISION, or --waits FILE DECISION");
}

static const struct flag flags[] = {
    {"waits", "FILE", "In place of RUN: decide these lines of `reprise inbox`"},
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
    .syntax = {"[RUN] DECISION", 1, 2},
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
