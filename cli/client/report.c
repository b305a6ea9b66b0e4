#include "cli/client/report.h"

#include "base/json/fields.h"
#include "base/mem.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

#include <inttypes.h>

#define WORD_WIDTH 128
#define CALL_WIDTH 200

/* Those that `reprise decide` offers. The rest are for the program that started the run. */
static const struct decision {
    const char *reason;
    const char *word;
    const char *meaning;
} decisions[] = {
    {"approval", "approve", "Go ahead"},
    {"approval", "reject", "Refuse, and say why with --comment TEXT"},
    {"approval", "same", "It is the earlier write again; give it that result, and send nothing"},
    {"credential", "renew", "Try again, with --credential NAME=VARIABLE"},
    {"credential", "reject", "Fail the call"},
    {"question", "answer", "Reply, with --answer VALUE"},
    {"question", "reject", "Decline to"},
    {"effect_in_doubt", "happened", "It took place; give its result with --result JSON"},
    {"effect_in_doubt", "did_not_happen", "It did not; the call goes on as a new write"},
    {"effect_in_doubt", "retry", "Send it again under the same key"},
    {"effect_in_doubt", "fail", "Fail the run"},
};

bool run_ended(struct json run)
{
    return choice_index(json_get(run, "status"), FIELDS("succeeded", "failed", "cancelled")) >= 0;
}

bool run_needs_nothing(struct json run)
{
    return json_is(json_get(json_get(run, "waiting"), "needs"), "nothing");
}

struct json run_wait(struct json run)
{
    struct json below = json_get(run, "sub_agent_waiting");

    return json_get(below.text ? below : run, "waiting");
}

bool run_settled(struct json run)
{
    return run_ended(run) || json_get(run, "sub_agent_waiting").text ||
           (json_is(json_get(run, "status"), "waiting") && !run_needs_nothing(run));
}

int run_exit_status(struct json run)
{
    struct json status = json_get(run, "status");
    struct json verdict = json_get(json_get(run, "replay"), "verdict");

    if (json_is(verdict, "identical"))
        return STATUS_OK;
    if (json_is(verdict, "diverged"))
        return STATUS_FAILED;
    if (json_is(status, "cancelled"))
        return STATUS_CANCELLED;
    if (json_present(verdict))
        return STATUS_INCONCLUSIVE;
    if (json_present(run_wait(run)))
        return STATUS_WAITING;
    return json_is(status, "succeeded") ? STATUS_OK : STATUS_FAILED;
}

/* Prints `before` and the member on the current line, unless the member is null. */
static void say_member(FILE *out, const char *before, struct json object, const char *key)
{
    struct json value = json_get(object, key);
    scoped_free char *text = one_line(value, WORD_WIDTH);

    if (json_present(value))
        fprintf(out, "%s%s", before, text);
}

void report_call(FILE *out, const char *prefix, struct json call, size_t width)
{
    scoped_free char *arguments = one_line(json_get(call, "arguments"), width);

    say_member(out, prefix, call, "target");
    fprintf(out, "(%s)", arguments);
}

void report_differences(FILE *out, struct json differences)
{
    json_each_member (name, sides, differences) {
        scoped_free char *shown = one_line(name, WORD_WIDTH);
        fprintf(out, "  differ | in %s\n", shown);
        fputs("         |   earlier: ", out);
        say_json(out, json_get(sides, "earlier"));
        fputs("         |   now:     ", out);
        say_json(out, json_get(sides, "now"));
    }
}

static void report_finished_call(FILE *out, struct json call)
{
    struct json earlier = json_get(call, "earlier");

    report_call(out, "  call   | ", call, CALL_WIDTH);
    say_member(out, " ", call, "status");
    if (json_present(json_get(call, "trial")))
        fputs(", not sent in a trial", out);
    else if (!json_is(json_get(call, "outcome"), "done") &&
             !json_is(json_get(call, "status"), "unknown"))
        say_member(out, ", outcome ", call, "outcome");
    if (json_is(json_get(call, "source"), "journal"))
        fputs(", from the journal", out);
    say_member(out, ": call ", earlier, "call");
    say_member(out, " of ", earlier, "run");
    if (json_is(json_get(call, "source"), "journal") && json_is(json_get(call, "outcome"), "done"))
        fputs(" (reused, not sent again)", out);
    fputc('\n', out);
    report_differences(out, json_get(call, "differences"));
}

void report_step_start(FILE *out, struct json step)
{
    struct json code = json_get(step, "executed_code");

    if (!json_present(code))
        code = json_get(step, "proposed_code");
    say_member(out, "Step ", step, "number");
    fputs(json_is(json_get(step, "source"), "journal") ? " (from the journal)\n" : "\n", out);
    if (json_present(code))
        say_block(out, "  code   | ", code);
    else
        say_block(out, "  reply  | ", json_get(step, "model_output"));
}

static void report_files(FILE *out, struct json step)
{
    struct json artifacts = json_get(step, "artifacts");
    struct json skipped = json_get(step, "skipped_outputs");

    json_each (artifact, artifacts) {
        say_member(out, "  file   | ", artifact, "path");
        say_member(out, ", kept as ", artifact, "id");
        fputc('\n', out);
    }
    json_each (entry, skipped) {
        say_member(out, "  file   | ", entry, "path");
        say_member(out, ", skipped: ", entry, "reason");
        fputc('\n', out);
    }
}

void report_step_end(FILE *out, struct json step)
{
    struct json error = json_get(step, "error");
    struct json traceback = json_get(error, "traceback");
    struct json calls = json_get(step, "calls");

    json_each (call, calls)
        report_finished_call(out, call);
    report_files(out, step);
    say_block(out, "  stdout | ", json_get(step, "stdout"));
    say_block(out, "  stderr | ", json_get(step, "stderr"));
    if (!json_true(json_get(step, "final")))
        say_block(out, "  value  | ", json_get(step, "result_text"));
    say_block(out, "  error  | ", json_present(traceback) ? traceback : json_get(error, "message"));
}

static void report_earlier(FILE *out, struct json earlier)
{
    scoped_free char *key = one_line(json_get(earlier, "key"), SIZE_MAX);
    struct json stopped = json_get(earlier, "sender_stopped");

    say_member(out, "Sent earlier, by call ", earlier, "call");
    say_member(out, " of ", earlier, "run");
    say_member(out, ", with the outcome ", earlier, "outcome");
    report_call(out, ":\n  sent   | ", earlier, SIZE_MAX);
    say_member(out, "\n  at     | ", earlier, "sent_at");
    say_member(out, "\n  sends  | ", earlier, "sends");
    fprintf(out, "\n  key    | %s\n", key);
    if (json_present(stopped)) {
        say_member(out, "  sender | server ", earlier, "may_arrive_from");
        fputs(json_true(stopped) ? " has stopped, and can send no more of it\n"
                                 : " is not known to have stopped, so it may yet arrive\n",
              out);
    }
    say_block(out, "  error  | ", json_get(json_get(earlier, "error"), "message"));
    say_block(out, "  result | ", json_get(earlier, "result"));
}

static void report_signals(FILE *out, const struct client *client, struct json run)
{
    struct json below = json_get(run, "sub_agent_waiting"),
                names = json_get(run_wait(run), "signals");
    scoped_free char *id =
        one_line(below.text ? json_get(below, "run") : json_get(run, "id"), WORD_WIDTH);
    scoped_free char *command = client_command(client, "signal", id);

    json_each (item, names) {
        scoped_free char *name = json_strdup(item);
        scoped_buf struct buf quoted = {0};
        add_shell_word(&quoted, name ?: "");
        say(out, "Send it, with a value if it takes one:\n  %s%s\n", command, buf_str(&quoted));
    }
}

static void report_unread(FILE *out, struct json run)
{
    struct json messages = json_get(run, "unread_messages");

    json_each (message, messages) {
        say_member(out, "Unread message from ", message, "author");
        fputs(":\n", out);
        say_block(out, "  | ", json_get(message, "text"));
    }
    say_member(out, "Signals that its code has not taken: ", run, "unread_signals");
    if (json_get(run, "unread_signals").text)
        fputc('\n', out);
}

static void report_waiting(FILE *out, const struct client *client, struct json run)
{
    struct json waiting = run_wait(run), below = json_get(run, "sub_agent_waiting");
    scoped_free char *id = one_line(json_get(run, "id"), WORD_WIDTH);
    scoped_free char *question = one_line(json_get(waiting, "id"), WORD_WIDTH);
    scoped_free char *command = client_command(client, "decide", id);
    scoped_buf struct buf quoted = {0};

    say_member(out, ", and its sub-agent ", below, "agent");
    say_member(out, " is waiting, in ", below, "run");
    say_member(out, " at step ", waiting, "step");
    say_member(out, ": ", waiting, "reason");
    if (json_is(json_get(waiting, "reason"), "sleep") || json_get(waiting, "signals").text)
        say_member(out, ", until ", waiting, "expires_at");
    fputc('\n', out);
    say_block(out, "  | ", json_get(waiting, "message"));
    say_block(out, "  code   | ", json_get(waiting, "code"));
    if (json_present(json_get(waiting, "target"))) {
        /* Uncut: a person must see all of what they approve. */
        report_call(out, "  call   | ", waiting, SIZE_MAX);
        fputc('\n', out);
    }
    if (json_present(json_get(waiting, "earlier")))
        report_earlier(out, json_get(waiting, "earlier"));
    report_differences(out, json_get(waiting, "differences"));
    report_signals(out, client, run);
    add_shell_word(&quoted, question);
    json_each (offered, json_get(waiting, "decisions"))
        for (const struct decision *row = decisions; row < decisions + countof(decisions); row++)
            if (json_is(json_get(waiting, "reason"), row->reason) && json_is(offered, row->word))
                say(out, "%s:\n  %s %s --id%s\n", row->meaning, command, row->word,
                    buf_str(&quoted));
}

static void report_writes(FILE *out, struct json run)
{
    /* A fork's counts take in what it reused, and must not read as writes that were sent again. */
    const char *lead =
        json_present(json_get(run, "fork")) ? "Writes, with any reused: " : "Writes: ";

    json_each_member (outcome, count, json_get(run, "write_counts")) {
        scoped_free char *word = one_line(outcome, WORD_WIDTH);
        if (!json_int(count, 0))
            continue;
        fprintf(out, "%s%" PRId64 " %s", lead, json_int(count, 0), word);
        lead = ", ";
    }
    if (*lead == ',')
        fputc('\n', out);
    if (json_true(json_get(run, "work_cut_off")))
        fputs("It ended before its background work did, so some writes may not have been sent\n",
              out);
}

static void report_verdict(FILE *out, struct json replay)
{
    struct json difference = json_get(replay, "first_difference");

    say_member(out, "Replay of ", replay, "of");
    say_member(out, ": ", replay, "verdict");
    say_member(out, " at step ", difference, "step");
    say_member(out, ", in ", difference, "field");
    fputc('\n', out);
    say_block(out, "  recorded | ", json_get(difference, "recorded"));
    say_block(out, "  replayed | ", json_get(difference, "replayed"));
    say_block(out, "  | ", json_get(replay, "reason"));
}

void report_start(FILE *out, struct json run)
{
    if (json_is(json_get(run, "status"), "queued"))
        say_block(out, "Starts no earlier than ", json_get(run, "start_at"));
}

void report_blocker(FILE *out, struct json run)
{
    if (!json_present(json_get(run, "blocked_by")))
        return;
    say_member(out, "Waiting for ", run, "blocked_by");
    say_member(out, ", which has the same concurrency key: ", run, "concurrency_key");
    fputc('\n', out);
}

void report_outcome(FILE *out, const struct client *client, struct json run)
{
    struct json error = json_get(run, "error");
    struct json replay = json_get(run, "replay");

    say_member(out, "Run ", run, "id");
    say_member(out, run_ended(run) ? " " : " is ", run, "status");
    if (json_present(run_wait(run))) {
        report_waiting(out, client, run);
        report_unread(out, run);
        return;
    }
    if (json_is(json_get(run, "status"), "failed")) {
        say_member(out, " at step ", error, "step");
        say_member(out, ": ", error, "code");
    }
    fputc('\n', out);
    say_block(out, "  | ", json_get(error, "message"));
    if (json_present(json_get(replay, "verdict")))
        report_verdict(out, replay);
    else
        report_writes(out, run);
    report_unread(out, run);
}
