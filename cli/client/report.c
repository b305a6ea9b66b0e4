#include "cli/client/report.h"

#include "base/json/fields.h"
#include "base/mem.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

#define WORD_WIDTH 128
#define CALL_WIDTH 200

/* What may be decided, by the reason for waiting. */
static const struct decision {
    const char *reason;
    const char *words;
    const char *meaning;
} decisions[] = {
    {"approval", "approve", "Go ahead"},
    {"approval", "reject", "Refuse, and say why with --comment TEXT"},
    {"question", "answer", "Reply, with --answer VALUE"},
    {"question", "reject", "Decline to"},
    {"effect_in_doubt", "happened", "It took place; give its result with --result JSON"},
    {"effect_in_doubt", "retry", "Send it again under the same key"},
    {"effect_in_doubt", "fail", "Fail the run"},
};

bool run_ended(struct json run)
{
    return choice_index(json_get(run, "status"), FIELDS("succeeded", "failed", "cancelled")) >= 0;
}

bool run_settled(struct json run)
{
    return run_ended(run) || json_is(json_get(run, "status"), "waiting");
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
    if (json_is(status, "waiting"))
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

    json_each (call, calls) {
        report_call(out, "  call   | ", call, CALL_WIDTH);
        say_member(out, " ", call, "status");
        fputs(json_is(json_get(call, "source"), "journal") ? ", from the journal\n" : "\n", out);
    }
    report_files(out, step);
    say_block(out, "  stdout | ", json_get(step, "stdout"));
    say_block(out, "  stderr | ", json_get(step, "stderr"));
    if (!json_true(json_get(step, "final")))
        say_block(out, "  value  | ", json_get(step, "result_text"));
    say_block(out, "  error  | ", json_present(traceback) ? traceback : json_get(error, "message"));
}

static void report_waiting(FILE *out, const struct client *client, struct json run)
{
    struct json waiting = json_get(run, "waiting");
    scoped_free char *id = one_line(json_get(run, "id"), WORD_WIDTH);
    scoped_free char *question = one_line(json_get(waiting, "id"), WORD_WIDTH);
    scoped_free char *command = client_command(client, "decide", id);
    scoped_buf struct buf quoted = {0};

    say_member(out, " at step ", waiting, "step");
    say_member(out, ": ", waiting, "reason");
    fputc('\n', out);
    say_block(out, "  | ", json_get(waiting, "message"));
    say_block(out, "  code   | ", json_get(waiting, "code"));
    if (json_present(json_get(waiting, "target"))) {
        /* Uncut: a person must see all of what they approve. */
        report_call(out, "  call   | ", waiting, SIZE_MAX);
        fputc('\n', out);
    }
    add_shell_word(&quoted, question);
    for (size_t i = 0; i < countof(decisions); i++)
        if (json_is(json_get(waiting, "reason"), decisions[i].reason))
            say(out, "%s:\n  %s %s --id%s\n", decisions[i].meaning, command, decisions[i].words,
                buf_str(&quoted));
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

void report_outcome(FILE *out, const struct client *client, struct json run)
{
    struct json error = json_get(run, "error");
    struct json replay = json_get(run, "replay");

    say_member(out, "Run ", run, "id");
    say_member(out, run_ended(run) ? " " : " is ", run, "status");
    if (json_is(json_get(run, "status"), "waiting")) {
        report_waiting(out, client, run);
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
}
