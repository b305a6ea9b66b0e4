#include "cli/client/follow.h"

#include "base/id.h"
#include "base/mem.h"
#include "cli/client/report.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

#include <inttypes.h>
#include <signal.h>

/* The server answers as soon as the run settles; this bounds how late a step is shown. */
#define POLL_SECONDS "0.25"

struct progress {
    int64_t started;       /* The last step whose code has been shown. */
    int64_t ended;         /* The last step whose outcome has. */
    bool delayed;          /* That it waits for a sandbox has been said, */
    int64_t waits_until;   /* or that it sleeps or waits for its model until then, */
    char blocker[ID_SIZE]; /* or that it waits for this run. */
};

static volatile sig_atomic_t interrupted;

static void on_interrupt(int number)
{
    interrupted = 1;
}

static void show_step(struct json step, struct json run, struct progress *shown)
{
    int64_t number = json_int(json_get(step, "number"), 0);
    bool over = run_ended(run) || number < json_int(json_get(run, "step_count"), 0) ||
                json_present(json_get(step, "finished_at"));

    if (number != shown->ended + 1)
        return;
    if (number > shown->started && (over || json_present(json_get(step, "executed_code")))) {
        report_step_start(stderr, step);
        shown->started = number;
    }
    if (over) {
        report_step_end(stderr, step);
        shown->ended = number;
    }
}

static void show_delay(struct json run, struct progress *shown)
{
    scoped_free char *cause = one_line(json_get(run, "sandbox_delay"), KIB);
    bool delayed = json_present(json_get(run, "sandbox_delay"));
    struct json waiting = json_get(run, "waiting"), until = json_get(waiting, "expires_at");

    if (delayed && !shown->delayed)
        say(stderr, "Waiting for a sandbox: %s\n", cause);
    shown->delayed = delayed;
    if (!json_is(json_get(run, "blocked_by"), shown->blocker))
        report_blocker(stderr, run);
    json_copy(json_get(run, "blocked_by"), shown->blocker, sizeof(shown->blocker));
    if (!run_needs_nothing(run) || json_time(until) == shown->waits_until)
        return;
    shown->waits_until = json_time(until);
    say_block(stderr, "", json_get(waiting, "message"));
    if (json_is(json_get(waiting, "reason"), "sleep"))
        say_block(stderr, "  until  | ", until);
}

static int show_new_steps(struct client *client, const char *id, struct json run,
                          struct progress *shown, struct error *err)
{
    scoped_response struct response page = {0};

    if (client_get(client, &page, err, "/v1/runs/%s/steps?cursor=%" PRId64, id, shown->ended) < 0)
        return -1;
    struct json steps = json_get(page.json, "data");
    json_each (step, steps)
        show_step(step, run, shown);
    return 0;
}

int cancel_run(struct client *client, const char *id, struct response *run, struct error *err)
{
    if (client_post(client, JSON_LITERAL("{}"), run, err, "/v1/runs/%s/cancel", id) < 0)
        return -1;
    while (!run_ended(run->json))
        if (client_get(client, run, err, "/v1/runs/%s?wait=" POLL_SECONDS, id) < 0)
            return -1;
    return 0;
}

static void print_result(const struct args *args, struct json run)
{
    struct json answer = json_get(run, "answer");
    struct json verdict = json_get(json_get(run, "replay"), "verdict");

    if (args_value(args, "json"))
        say_json(stdout, run);
    else if (json_present(verdict))
        say_block(stdout, "", verdict);
    else if (json_type(answer) == JSON_STRING)
        say_block(stdout, "", answer);
    else if (json_is(json_get(run, "status"), "succeeded"))
        say_json(stdout, answer);
}

struct client *follow_open_client(const struct args *args, struct error *err)
{
    return client_open(args, args_value(args, "detach") ? CLIENT_LASTING : CLIENT_RUNS_CODE, err);
}

static int detach(const struct args *args, struct json run)
{
    if (args_value(args, "json"))
        say_json(stdout, run);
    else
        say_block(stdout, "", json_get(run, "id"));
    return STATUS_OK;
}

int follow_run(struct client *client, const struct args *args, const char *path, struct json body,
               int64_t first_step, struct error *err)
{
    return follow_parent(client, args, NULL, path, body, first_step, err);
}

int follow_parent(struct client *client, const struct args *args, const char *parent,
                  const char *path, struct json body, int64_t first_step, struct error *err)
{
    struct sigaction once = {.sa_handler = on_interrupt, .sa_flags = SA_RESETHAND | SA_RESTART};
    struct progress shown = {first_step - 1, first_step - 1};
    scoped_response struct response run = {0};
    char posted[ID_SIZE];

    sigaction(SIGINT, &once, NULL);
    if (client_post(client, body, &run, err, "%s", path) < 0)
        return -1;
    const char *id = parent ?: json_copy(json_get(run.json, "id"), posted, sizeof(posted));
    if (!id_valid("run", id))
        return error_set(err, ERR_UNAVAILABLE, "refused", "the server's reply is not a run");
    if (args_value(args, "detach"))
        return detach(args, run.json);
    say(stderr, "Run %s\n", id);
    report_start(stderr, run.json);
    do {
        if (interrupted)
            fputs("\nCancelling; Ctrl-C again leaves at once\n", stderr);
        int status = interrupted
                         ? cancel_run(client, id, &run, err)
                         : client_get(client, &run, err, "/v1/runs/%s?wait=" POLL_SECONDS, id);
        if (status < 0 || show_new_steps(client, id, run.json, &shown, err) < 0)
            return -1;
        show_delay(run.json, &shown);
    } while (interrupted ? !run_ended(run.json) : !run_settled(run.json));
    report_outcome(stderr, client, run.json);
    print_result(args, run.json);
    return run_exit_status(run.json);
}
