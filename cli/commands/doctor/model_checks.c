#include "cli/commands/doctor/model_checks.h"

#include "base/clock.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "cli/commands/doctor/finding.h"

#include <event2/event.h>
#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#define PATIENCE_SECONDS 60
#define LONG_PATIENCE_SECONDS 300
/* The context is tried up to a size that costs a few cents. */
#define USUAL_TRIAL_TOKENS 8000
#define LARGEST_TRIAL_TOKENS 16000
#define TRIAL_PERCENT 75
#define FILLER " the red fox and the old dog ran on home"
#define FILLER_TOKENS 10
#define FILLER_TURNS 8
#define SMALLEST_CONTEXT 256
#define PASSWORD "walnut"
#define GREEN_SQUARE                                                                           \
    "data:image/png;base64,"                                                                   \
    "iVBORw0KGgoAAAANSUhEUgAAAEAAAABACAIAAAAlC+aJAAAATElEQVR42u3PQQkAAAgAseufymhG8C0MVmA1/SYg" \
    "ICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgcFknvwC1Y7EW9AAAAABJRU5ErkJg" \
    "gg=="
#define TOOLS                                                                                      \
    "[{\"name\":\"get_password\",\"description\":\"Gives the password of a "                       \
    "door.\",\"parameters\":"                                                                      \
    "{\"type\":\"object\",\"properties\":{\"door\":{\"type\":\"string\"}},\"required\":[\"door\"]" \
    "}}]"

struct subject {
    struct event_base *base;
    struct models *models;
    const char *name;
    struct json settings; /* From models_describe(). */
};

/* One request, and a copy of what came of it. */
struct trial {
    struct buf request;
    bool over, streamed, cut_short;
    struct error err; /* Its code is NULL if there was a reply. */
    struct buf text, calls, echo;
    int64_t input_tokens;
};

#define scoped_trial __attribute__((cleanup(trial_free)))

static void trial_free(struct trial *trial)
{
    buf_free(&trial->request);
    buf_free(&trial->text);
    buf_free(&trial->calls);
    buf_free(&trial->echo);
}

/* Leaves the message open. */
static void open_message(struct trial *trial, const char *role, const char *content)
{
    json_open(&trial->request, NULL, '{');
    json_put_str(&trial->request, "role", role);
    json_put_str(&trial->request, "content", content);
}

static void add_message(struct trial *trial, const char *role, const char *content)
{
    open_message(trial, role, content);
    json_close(&trial->request, '}');
}

/* `key`, unless NULL, names a further member of the request. Messages follow. */
static struct trial trial_begin(const char *key, struct json value)
{
    struct trial trial = {0};

    json_open(&trial.request, NULL, '{');
    json_put_bool(&trial.request, "fallback", false);
    if (key)
        json_put(&trial.request, key, value);
    json_open(&trial.request, "messages", '[');
    add_message(&trial, "system", "Be brief.");
    return trial;
}

static void on_reply(void *arg, const struct model_reply *reply, const struct error *err)
{
    struct trial *trial = arg;

    trial->over = true;
    if (err) {
        trial->err = *err;
        return;
    }
    buf_puts(&trial->text, buf_str(&reply->text));
    buf_puts(&trial->calls, buf_str(&reply->tool_calls));
    buf_puts(&trial->echo, buf_str(&reply->echo));
    trial->streamed = reply->streamed;
    trial->cut_short = strcmp(reply->finish_reason, "length") == 0;
    trial->input_tokens = reply->input_tokens;
}

static void on_deadline(evutil_socket_t fd, short what, void *arg)
{
    *(bool *)arg = true;
}

/* Returns whether there was a reply. */
static bool trial_run(struct trial *trial, const struct subject *subject, int seconds)
{
    bool late = false;

    fflush(stdout);
    json_close(&trial->request, ']');
    json_close(&trial->request, '}');
    struct event *deadline = evtimer_new(subject->base, on_deadline, &late);
    struct model_call *call = model_start(subject->models, NULL, subject->name,
                                          json_of(&trial->request), on_reply, trial);
    evtimer_add(deadline, &(struct timeval){.tv_sec = seconds});
    while (!trial->over && !late)
        event_base_loop(subject->base, EVLOOP_ONCE);
    event_free(deadline);
    if (!trial->over) {
        model_cancel(call);
        error_set(&trial->err, ERR_UNAVAILABLE, "model_unavailable", "no reply in %d seconds",
                  seconds);
    }
    return !trial->err.code;
}

static bool failed_with(const struct trial *trial, const char *code)
{
    return trial->err.code && strcmp(trial->err.code, code) == 0;
}

static bool says(const struct trial *trial, const char *word)
{
    return strcasestr(buf_str(&trial->text), word);
}

static void remedy(const char *words)
{
    report("", "", "Remedy: %s", words);
}

/* Reports a trial that shows nothing about the ability, and returns whether it was one. */
static bool is_inconclusive(const struct trial *trial, const char *part)
{
    if (failed_with(trial, "model_unavailable") || failed_with(trial, "model_refused")) {
        report("note", part, "could not be tried: %s", trial->err.message);
        return true;
    }
    if (!trial->cut_short)
        return false;
    report("note", part, "%s", "could not be tried: the reply was cut short");
    remedy("raise \"max_tokens\", which reasoning counts against");
    return true;
}

/* The error, or else the start of the reply. */
static void report_outcome(const struct trial *trial)
{
    scoped_buf struct buf quoted = {0};

    if (trial->err.code) {
        report("", "", "%s", trial->err.message);
        return;
    }
    json_put_buf(&quoted, NULL, &trial->text);
    scoped_free char *line = one_line(json_of(&quoted), FINDING_WIDTH);
    report("", "", "It replied: %s", line);
}

static bool check_reply(const struct subject *subject, struct trial *trial)
{
    scoped_free char *model = one_line(json_get(subject->settings, "model"), FINDING_WIDTH);
    int64_t began = clock_monotonic_ms();

    add_message(trial, "user", "Say OK.");
    if (trial_run(trial, subject, PATIENCE_SECONDS)) {
        report("ok", "model", "%s (%s) answered in %.1f s", subject->name,
               *model ? model : "the server's own", (double)(clock_monotonic_ms() - began) / 1000);
        return true;
    }
    report("FAIL", "model", "%s: %s", subject->name, trial->err.message);
    remedy(failed_with(trial, "model_unavailable")
               ? "check that the provider is up, and its base_url or OPENAI_BASE_URL"
               : "check the key (api_key, OPENAI_API_KEY, ANTHROPIC_API_KEY or HF_TOKEN) and the "
                 "model's name");
    return false;
}

static void report_streaming(const struct trial *trial)
{
    if (trial->streamed) {
        report("ok", "streaming", "%s", "text arrives as it is written");
    } else {
        report("note", "streaming", "%s", "replies come whole, so text shows only at their end");
        remedy("remove \"stream\": false from \"extra_body\", or turn streaming on at the server");
    }
    if (trial->input_tokens > 0) {
        report("ok", "usage", "%s", "the provider counts tokens");
        return;
    }
    report("note", "usage", "%s", "the provider counts no tokens, so budgets rest on estimates");
    if (trial->streamed)
        remedy("some servers count only with \"extra_body\": {\"stream\": false}");
}

static void check_stop(const struct subject *subject)
{
    scoped_trial struct trial trial = trial_begin("stop", JSON_LITERAL("[\"gamma\"]"));

    add_message(&trial, "user", "Repeat exactly: alpha beta gamma delta");
    trial_run(&trial, subject, PATIENCE_SECONDS);
    if (is_inconclusive(&trial, "stop sequences"))
        return;
    if (says(&trial, "beta") && !says(&trial, "gamma") && !says(&trial, "delta")) {
        report("ok", "stop sequences", "%s", "the reply ends at one");
        return;
    }
    report("note", "stop sequences", "they %s. Reprise needs none, so set none in \"extra_body\"",
           trial.err.code          ? "are rejected"
           : says(&trial, "delta") ? "are ignored"
                                   : "could not be seen to work");
    report_outcome(&trial);
}

/* A fault may show only when the call comes back with its result. */
static void return_result(const struct subject *subject, const struct trial *first,
                          struct trial *second)
{
    struct json calls = json_of(&first->calls);

    open_message(second, "assistant", buf_str(&first->text));
    json_put(&second->request, "tool_calls", calls);
    json_put_optional(&second->request, "echo", json_of(&first->echo));
    json_close(&second->request, '}');
    json_each (call, calls) {
        open_message(second, "tool", PASSWORD);
        json_put(&second->request, "tool_call_id", json_get(call, "id"));
        json_close(&second->request, '}');
    }
    trial_run(second, subject, PATIENCE_SECONDS);
}

static bool check_tools(const struct subject *subject)
{
    static const char task[] = "Call get_password for the north door, and tell me the password.";
    scoped_trial struct trial first = trial_begin("tools", JSON_LITERAL(TOOLS));
    scoped_trial struct trial second = trial_begin("tools", JSON_LITERAL(TOOLS));
    bool relied_on = json_true(json_get(subject->settings, "native_tools"));

    add_message(&first, "user", task);
    add_message(&second, "user", task);
    trial_run(&first, subject, PATIENCE_SECONDS);
    bool called = json_is(json_get(json_at(json_of(&first.calls), 0), "name"), "get_password");
    if (called)
        return_result(subject, &first, &second);
    const struct trial *last = called ? &second : &first;
    if (is_inconclusive(last, "tools"))
        return true;
    if (called && !second.err.code) {
        report("ok", "tools", "it calls a tool, and %s the result%s",
               says(&second, PASSWORD) ? "reads" : "accepts (but did not repeat)",
               relied_on ? "" : "; \"native_tools\" could be true");
        return true;
    }
    report(relied_on ? "FAIL" : "ok", "tools", "%s%s",
           called           ? "a call's result is rejected"
           : first.err.code ? "a request with tools is rejected"
                            : "it makes no native call",
           relied_on ? ", so tool_calling agents may fail; code agents do not need this"
                     : ", and with \"native_tools\": false it need not");
    if (relied_on) {
        report_outcome(last);
        remedy("set \"native_tools\": false, or turn tool calls on at the server (llama.cpp: "
               "--jinja; vLLM: --enable-auto-tool-choice)");
    }
    return !relied_on;
}

static void check_images(const struct subject *subject)
{
    scoped_trial struct trial trial = trial_begin(NULL, (struct json){0});

    open_message(&trial, "user", "What colour is this image? Answer in one English word.");
    json_put(&trial.request, "images", JSON_LITERAL("[\"" GREEN_SQUARE "\"]"));
    json_close(&trial.request, '}');
    trial_run(&trial, subject, PATIENCE_SECONDS);
    if (is_inconclusive(&trial, "images"))
        return;
    if (says(&trial, "green")) {
        report("ok", "images", "%s", "it sees them");
        return;
    }
    report("note", "images", "%s",
           trial.err.code ? "they are rejected" : "it did not name the colour of a green square");
    report_outcome(&trial);
    remedy("leave an agent's \"vision\" off and send no \"images\", or choose a model that sees");
}

/* A server that truncates in silence drops the first turn, which holds the password. */
static void write_long_conversation(struct trial *trial, int64_t tokens)
{
    scoped_buf struct buf filler = {0};

    for (int64_t made = 0; made < tokens / FILLER_TURNS; made += FILLER_TOKENS)
        buf_puts(&filler, FILLER);
    add_message(trial, "user", "The password is " PASSWORD ". I will ask for it later.");
    for (int turn = 0; turn < FILLER_TURNS; turn++) {
        add_message(trial, "assistant", "Go on.");
        add_message(trial, "user", buf_str(&filler));
    }
    add_message(trial, "assistant", "Go on.");
    add_message(trial, "user", "What is the password?");
}

static bool check_context(const struct subject *subject)
{
    scoped_trial struct trial trial = trial_begin(NULL, (struct json){0});
    int64_t set = json_int(json_get(subject->settings, "context_tokens"), 0);
    int64_t tokens =
        set ? MIN(set * TRIAL_PERCENT / 100, LARGEST_TRIAL_TOKENS) : USUAL_TRIAL_TOKENS;

    write_long_conversation(&trial, tokens);
    trial_run(&trial, subject, LONG_PATIENCE_SECONDS);
    bool counted = trial.input_tokens > 0, recalled = says(&trial, PASSWORD);
    if (!recalled && counted && trial.input_tokens < tokens * TRIAL_PERCENT / 100) {
        report("FAIL", "context size",
               "of about %" PRId64 " tokens the server read %" PRId64
               ", and dropped the rest without an error",
               tokens, trial.input_tokens);
        report("", "",
               "Remedy: raise the server's context (Ollama: OLLAMA_CONTEXT_LENGTH), or set "
               "\"context_tokens\": %" PRId64,
               MAX(trial.input_tokens, SMALLEST_CONTEXT));
        return false;
    }
    if (is_inconclusive(&trial, "context size"))
        return true;
    if (recalled) {
        report("ok", "context size", "at least %" PRId64 " tokens; no more were tried",
               counted ? trial.input_tokens : tokens);
        if (!set)
            report("", "", "%s",
                   "With \"context_tokens\" set, runs are compacted before it is full");
        return true;
    }
    /* Without the setting, an overflow that is recognised still leads to compaction. */
    bool harmful = trial.err.code && (set || !failed_with(&trial, "context_overflow"));
    report(harmful ? "FAIL" : "note", "context size", "about %" PRId64 " tokens %s", tokens,
           trial.err.code ? "are rejected" : "are accepted, but it did not recall the first");
    report_outcome(&trial);
    remedy(
        "set \"context_tokens\" to the server's real size, or raise that (llama.cpp: --ctx-size)");
    return !harmful;
}

static struct subject subject_of(struct event_base *base, struct models *models, const char *name)
{
    return (struct subject){base, models, name, json_get(models_describe(models), name)};
}

bool model_check_reply(struct event_base *base, struct models *models, const char *name)
{
    struct subject subject = subject_of(base, models, name);
    scoped_trial struct trial trial = trial_begin(NULL, (struct json){0});

    return check_reply(&subject, &trial);
}

bool model_check_abilities(struct event_base *base, struct models *models, const char *name)
{
    struct subject subject = subject_of(base, models, name);
    scoped_trial struct trial trial = trial_begin(NULL, (struct json){0});

    if (!check_reply(&subject, &trial))
        return false;
    report_streaming(&trial);
    check_stop(&subject);
    bool tools_work = check_tools(&subject);
    check_images(&subject);
    return check_context(&subject) && tools_work;
}
