#include "base/mem.h"
#include "cli/client/report.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

#include <stdint.h>

/* Whole, since this line may be all that is read before deciding. */
static void print_wait(struct json waiting)
{
    struct json earlier = json_get(waiting, "earlier"), target = json_get(waiting, "target");
    struct json cause = json_get(waiting, "cause");
    bool in_doubt = json_is(json_get(waiting, "reason"), "effect_in_doubt") && earlier.text;
    scoped_free char *id = one_line(json_get(waiting, "id"), SIZE_MAX);
    scoped_free char *reason = one_line(json_get(waiting, "reason"), SIZE_MAX);
    scoped_free char *why = one_line(json_present(cause) ? cause : JSON_LITERAL("\"-\""), SIZE_MAX);
    scoped_free char *key = one_line(json_get(earlier, "key"), SIZE_MAX);

    say(stdout, "%s  %-15s  %-15s  ", id, reason, why);
    if (!json_present(target)) {
        say_json(stdout, json_get(waiting, "code"));
        return;
    }
    report_call(stdout, "", in_doubt ? earlier : waiting, SIZE_MAX);
    if (in_doubt)
        say(stdout, "  key %s", key);
    putchar('\n');
}

static int inbox(const struct args *args, struct error *err)
{
    scoped_client struct client *client = client_open(args, CLIENT_BRIEF, err);
    scoped_buf struct buf runs = {0};

    if (!client ||
        client_list(client, "/v1/runs?waiting_for=decision&limit=1000", INT64_MAX, &runs, err) < 0)
        return -1;
    json_each (run, json_of(&runs)) {
        struct json waiting = json_get(run, "waiting"), reason = json_get(waiting, "reason");
        if (!json_is(reason, "approval") && !json_is(reason, "effect_in_doubt"))
            continue;
        if (args_value(args, "json"))
            say_json(stdout, waiting);
        else
            print_wait(waiting);
    }
    return STATUS_OK;
}

const struct subcommand inbox_subcommand = {
    .name = "inbox",
    .summary = "List the approvals and doubts that wait",
    .syntax.about =
        "Prints a line for each: the wait's id, its reason and cause, and the call or code\n"
        "to decide on. `reprise decide --waits FILE` decides the lines that you keep.",
    .syntax.groups = {client_flags},
    .act = inbox,
};
