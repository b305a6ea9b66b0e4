#include "base/id.h"
#include "base/mem.h"
#include "cli/client/client.h"
#include "cli/client/failure_filter.h"
#include "cli/client/input.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#define BAR_WIDTH 30
#define POLL_US 200000
#define MAX_LISTED 20

static int64_t number(struct json object, const char *key)
{
    return json_int(json_get(object, key), 0);
}

static void print_fates(FILE *out, struct json counts)
{
    fprintf(out, "%" PRId64 " reused, %" PRId64 " sent, %" PRId64 " asked",
            number(counts, "reused"), number(counts, "sent"), number(counts, "asked"));
    if (number(counts, "denied"))
        fprintf(out, ", %" PRId64 " denied", number(counts, "denied"));
    fputc('\n', out);
}

static void print_forecast(FILE *out, struct json forecast)
{
    struct json targets = json_get(forecast, "targets");

    fprintf(out, "Runs to retry: %" PRId64 "\nWrites: ", number(forecast, "total"));
    print_fates(out, forecast);
    json_each (target, targets) {
        scoped_free char *name = one_line(json_get(target, "target"), 60);
        say(out, "  %s: ", name);
        print_fates(out, target);
    }
    if (number(forecast, "remaining"))
        fprintf(out, "Left for another batch: %" PRId64 "\n", number(forecast, "remaining"));
}

static void print_skipped(FILE *out, struct json runs)
{
    json_each (run, runs)
        say_block(out, "Skipped: ", json_get(json_get(run, "error"), "message"));
}

/* The caller frees it. */
static char *progress_line(struct json batch)
{
    struct json counts = json_get(batch, "counts");
    int64_t total = number(batch, "total");
    int64_t settled = total - number(counts, "pending") - number(counts, "running");
    struct buf line = {0};

    buf_putc(&line, '[');
    for (int64_t i = 1; i <= BAR_WIDTH; i++)
        buf_putc(&line, i * total <= settled * BAR_WIDTH ? '#' : '-');
    buf_printf(&line, "] %" PRId64 "/%" PRId64, settled, total);
    json_each_member (key, count, counts) {
        scoped_free char *name = one_line(key, 20);
        if (json_int(count, 0) && !json_is(key, "pending") && !json_is(key, "running"))
            buf_printf(&line, ", %" PRId64 " %s", json_int(count, 0), name);
    }
    return buf_take(&line);
}

static bool is_under_way(struct json batch)
{
    return json_is(json_get(batch, "status"), "running") ||
           number(json_get(batch, "counts"), "running");
}

/* A terminal gets one line that is redrawn, and a log a line for each change. */
static int watch(struct client *client, const char *id, struct response *batch, struct error *err)
{
    bool redraws = isatty(STDERR_FILENO);
    scoped_free char *shown = xstrdup("");

    for (;;) {
        char *line = progress_line(batch->json);
        if (strcmp(line, shown) != 0)
            fprintf(stderr, redraws ? "\r%s\033[K" : "%s\n", line);
        free(shown);
        shown = line;
        if (!is_under_way(batch->json))
            break;
        usleep(POLL_US);
        if (client_get(client, batch, err, "/v1/retries/%s", id) < 0)
            return -1;
    }
    fputs(redraws ? "\n" : "", stderr);
    return 0;
}

static int list_runs(struct client *client, const char *id, struct json batch, const char *status,
                     struct error *err)
{
    scoped_response struct response page = {0};

    if (!number(json_get(batch, "counts"), status))
        return 0;
    if (client_get(client, &page, err, "/v1/retries/%s/runs?status=%s&limit=%d", id, status,
                   MAX_LISTED) < 0)
        return -1;
    struct json runs = json_get(page.json, "data");
    json_each (run, runs) {
        scoped_free char *retry = one_line(json_get(run, "retry"), ID_SIZE);
        if (json_present(json_get(run, "retry")))
            say(stdout, "%s: %s\n", status, retry);
    }
    print_skipped(stdout, runs);
    if (json_present(json_get(page.json, "next_cursor")))
        printf("%s: %" PRId64 " more\n", status,
               number(json_get(batch, "counts"), status) - MAX_LISTED);
    return 0;
}

static int report(struct client *client, const char *id, struct json batch, struct error *err)
{
    scoped_free char *status = one_line(json_get(batch, "status"), 20);

    say(stdout, "Batch %s: %" PRId64 " of %" PRId64 " succeeded\n", status,
        number(json_get(batch, "counts"), "succeeded"), number(batch, "total"));
    if (json_is(json_get(batch, "status"), "stopped"))
        printf("The first retries failed as before, so %" PRId64 " were not started\n",
               number(json_get(batch, "counts"), "pending"));
    if (number(batch, "departed"))
        printf("Departed from the forecast: %" PRId64 "\n", number(batch, "departed"));
    return list_runs(client, id, batch, "waiting", err) < 0 ||
                   list_runs(client, id, batch, "failed", err) < 0
               ? -1
               : list_runs(client, id, batch, "skipped", err);
}

static int exit_status(struct json batch)
{
    struct json counts = json_get(batch, "counts");

    if (json_is(json_get(batch, "status"), "cancelled") || number(counts, "cancelled"))
        return STATUS_CANCELLED;
    if (number(counts, "failed") || number(counts, "skipped"))
        return STATUS_FAILED;
    return number(counts, "waiting") ? STATUS_WAITING : STATUS_OK;
}

static int follow_batch(struct client *client, const struct args *args, struct response *batch,
                        struct error *err)
{
    char id[ID_SIZE];

    if (!id_valid("batch", json_copy(json_get(batch->json, "id"), id, sizeof(id))))
        return error_set(err, ERR_UNAVAILABLE, "refused", "the server's reply is not a batch");
    say(stderr, "Batch %s\n", id);
    print_forecast(stderr, json_get(batch->json, "forecast"));
    if (watch(client, id, batch, err) < 0)
        return -1;
    if (args_value(args, "json"))
        say_json(stdout, batch->json);
    else if (report(client, id, batch->json, err) < 0)
        return -1;
    return exit_status(batch->json);
}

static int join_batch(const struct args *args, struct error *err)
{
    scoped_client struct client *client = client_open(args, CLIENT_RUNS_CODE, err);
    scoped_response struct response batch = {0};
    const char *id = args->operands[0];

    if (!client ||
        (args_value(args, "cancel")
             ? client_post(client, JSON_LITERAL("{}"), &batch, err, "/v1/retries/%s/cancel", id)
             : client_get(client, &batch, err, "/v1/retries/%s", id)) < 0)
        return -1;
    return follow_batch(client, args, &batch, err);
}

/* Writes "runs" and "filter". */
static int put_selection(struct buf *body, const struct args *args, struct error *err)
{
    scoped_buf struct buf as_query = {0}, filter = {0};

    if (put_failure_filter(args, &as_query, &filter, err) < 0)
        return -1;
    if (json_count(json_of(&filter)) || args_value(args, "all"))
        json_put(body, "filter", json_of(&filter));
    else if (!args->operand_count)
        return usage_error(err, "name the runs, or give --cause or --all");
    if (!args->operand_count)
        return 0;
    json_open(body, "runs", '[');
    for (size_t i = 0; i < args->operand_count; i++)
        json_put_str(body, NULL, args->operands[i]);
    json_close(body, ']');
    return 0;
}

static int retry(const struct args *args, struct error *err)
{
    bool dry_run = args_value(args, "dry-run");
    scoped_response struct response reply = {0};
    scoped_buf struct buf body = {0}, agent = {0};

    if (args->operand_count == 1 && id_valid("batch", args->operands[0]) && !dry_run)
        return join_batch(args, err);
    if (args_value(args, "cancel"))
        return usage_error(err, "--cancel goes only with a batch's id");
    json_open(&body, NULL, '{');
    if (put_selection(&body, args, err) < 0 || put_json_flag(&body, args, "rate", err) < 0 ||
        put_json_flag(&body, args, "stop-after", err) < 0 ||
        put_json_flag(&body, args, "priority", err) < 0)
        return -1;
    scoped_client struct client *client =
        client_open(args, dry_run ? CLIENT_BRIEF : CLIENT_RUNS_CODE, err);
    if (!client ||
        write_agent(&agent, args_value(args, "with-agent"), args, client_model(client), err) < 0)
        return -1;
    if (!json_same(json_of(&agent), JSON_LITERAL("{}")))
        json_put(&body, "agent", json_of(&agent));
    json_close(&body, '}');
    if (client_post(client, json_of(&body), &reply, err, "/v1/retries%s",
                    dry_run ? "?dry_run=true" : "") < 0)
        return -1;
    if (!dry_run)
        return follow_batch(client, args, &reply, err);
    if (args_value(args, "json")) {
        say_json(stdout, reply.json);
    } else {
        print_forecast(stdout, reply.json);
        print_skipped(stdout, json_get(reply.json, "runs"));
    }
    return STATUS_OK;
}

static const struct flag flags[] = {
    {"cause", "CAUSE", "The open failures with this cause, as `reprise failures` shows it"},
    {"all", NULL, "Every open failure"},
    {"with-agent", "AGENT", "Go on with this stored agent, such as clerk@4, or a .json file"},
    {"dry-run", NULL, "Start nothing; count the writes that would be reused, sent and asked"},
    {"rate", "N", "Start at most this many a second; 10 by default"},
    {"priority", "N", "Of every retry; by default each has its run's"},
    {"stop-after", "N", "Stop if the first N fail as before; 3 by default, and 0 for never"},
    {"cancel", NULL, "Start no more of BATCH's retries"},
    {0},
};

const struct subcommand retry_subcommand = {
    .name = "retry",
    .summary = "Retry failed runs, without repeating their writes",
    .syntax = {"[RUN... | BATCH]", 0, SIZE_MAX},
    .syntax.about =
        "Retries each run from its first step that went wrong, as one batch, and shows the\n"
        "progress. The batch goes on in the server if this command is stopped: give its id to\n"
        "see it again.",
    .syntax.groups = {flags, failure_filter_flags, agent_flags, policy_flags, client_flags},
    .act = retry,
};
