#include "server/journal/cause.h"

#include "base/json/fields.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/policy/exchange.h"

#include <ctype.h>
#include <string.h>
#include <sys/param.h>

#define ELLIPSIS "\xE2\x80\xA6"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define DIGITS "0123456789"
#define MAX_MESSAGE 160 /* Leaves room to say where it was raised. */
#define MIN_RANDOM_LETTERS 8

static bool is_one_of(struct json value, const char *const *choices)
{
    return choice_index(value, choices) >= 0;
}

/* A number, an address, or a name such as ch_NffrFeUfNV. */
static bool is_id(const char *word, size_t len)
{
    const char *tail = NULL;
    bool mixed = false;

    for (size_t i = 0; i < len; i++) {
        if (isdigit((unsigned char)word[i]) || word[i] == '@')
            return true;
        if (word[i] == '_')
            tail = word + i + 1;
        mixed |= tail && word + i > tail && isupper((unsigned char)word[i]) &&
                 islower((unsigned char)word[i - 1]);
    }
    return mixed && word + len - tail >= MIN_RANDOM_LETTERS;
}

/* The status that follows "HTTP " or "HTTP Error " at `text`, or 0. */
static int status_at(const char *text, size_t *len)
{
    size_t lead = strncmp(text, "HTTP Error ", 11) == 0 ? 11 : 5;

    if (strncmp(text, "HTTP ", 5) != 0 || strspn(text + lead, DIGITS) != 3)
        return 0;
    *len = lead + 3;
    return (int)strtol(text + lead, NULL, 10);
}

static size_t word_length(const char *text)
{
    size_t len = strspn(text, LETTERS DIGITS "_.@+-%");

    while (len && text[len - 1] == '.')
        len--;
    return len;
}

/* Appends the start of the first line, with # for each id and number but an HTTP status. */
static void add_general(struct buf *out, const char *text, bool keeps_quoted)
{
    size_t end = out->len + MAX_MESSAGE;
    bool after_word = false;

    for (size_t len; *text && *text != '\n' && out->len < end; text += len) {
        const char *close =
            strchr("'\"", *text) && !after_word && !keeps_quoted ? strchr(text + 1, *text) : NULL;
        uint32_t character = 0;
        len = word_length(text);
        after_word = len > 0;
        if (close) {
            buf_printf(out, "%c" ELLIPSIS "%c", *text, *text);
            len = (size_t)(close - text) + 1;
        } else if (len && !status_at(text, &len) && is_id(text, len)) {
            buf_putc(out, '#');
        } else if (len) {
            buf_add(out, text, MIN(len, MAX_MESSAGE));
        } else {
            len = MAX(utf8_decode(text, strnlen(text, 4), &character), 1);
            utf8_encode(out, character == '\t' || text_is_invisible(character) ? ' ' : character);
        }
    }
}

static char *string_of(struct json value)
{
    char *text = json_strdup(value);

    return text ? text : xstrdup("");
}

static struct json error_of(const struct call *call)
{
    return json_get(call->outcome, "error");
}

static int http_status_of(const struct call *call)
{
    scoped_free char *message = string_of(json_get(error_of(call), "message"));
    const char *said = strstr(message, " answered HTTP ");
    size_t len;

    if (said)
        return status_at(said + strlen(" answered "), &len);
    if (call->status != CALL_SUCCEEDED || !exchange_is_target(call->target))
        return 0;
    return (int)(json_int(json_get(json_get(call->outcome, "result"), "status"), 0) & 0x3FF);
}

static bool call_failed(const struct call *call)
{
    return (call->status > CALL_SUCCEEDED && call->status != CALL_CANCELLED) ||
           http_status_of(call) >= 400;
}

static void add_target(struct buf *out, const struct call *call)
{
    scoped_free char *target = string_of(call->target);

    if (!exchange_is_target(call->target)) {
        buf_puts(out, target);
        return;
    }
    scoped_free char *method = string_of(json_get(call->arguments, "method"));
    scoped_free char *url = string_of(json_get(call->arguments, "url"));
    url[strcspn(url, "?#")] = '\0';
    const char *host = strstr(url, "//"), *path = host ? strchr(host + 2, '/') : NULL;
    add_general(out, method, false);
    buf_printf(out, " %s", target);
    add_general(out, path ? path : "", false);
}

static void describe_call(struct buf *out, const struct call *call)
{
    struct json error = error_of(call), code = json_get(error, "code");
    struct json inherited = json_get(call->outcome, "cause");
    scoped_free char *message = string_of(json_get(error, "message"));
    int status = http_status_of(call);

    add_target(out, call);
    buf_puts(out, ": ");
    if (json_present(inherited))
        json_decode(inherited, out);
    else if (status)
        buf_printf(out, "HTTP %d", status);
    else if (is_one_of(code, FIELDS("tool_error", "agent_failed")))
        add_general(out, message, false);
    else if (code.text)
        json_decode(code, out);
    else
        buf_puts(out, "no reply");
}

/* A model's steps differ from run to run, so only a script's number says where. */
static void add_place(struct buf *out, const struct record *record, const struct step *step,
                      struct json error)
{
    static const char frame[] = "File \"<step ";
    scoped_free char *traceback = string_of(json_get(error, "traceback"));
    char *last = NULL;

    for (char *at = traceback; (at = strstr(at, frame)); at += strlen(frame))
        last = at;
    if (last)
        last[strcspn(last, "\n")] = '\0';
    const char *function = last ? strstr(last, ", in ") : NULL;
    if (function && !strchr(function, '<'))
        add_general(out, function, false);
    else if (json_present(record->script))
        buf_printf(out, ", in step %d", step->number);
}

static void describe_error(struct buf *out, struct json error)
{
    struct json code = json_get(error, "code");
    scoped_free char *message = string_of(json_get(error, "message"));
    char *attempts = strstr(message, " (after ");

    json_decode(code, out);
    if (!is_one_of(code, FIELDS("model_error", "model_unavailable", "unknown_model",
                                "runtime_missing", "sandbox_unavailable", "internal_error")))
        return;
    if (attempts)
        *attempts = '\0';
    buf_puts(out, ": ");
    add_general(out, message, true);
}

/* The call whose failure the step's exception is likely to tell of, or NULL. */
static const struct call *call_behind(const struct record *record, const struct step *step,
                                      struct json error)
{
    bool raised_by_call = json_is(json_get(error, "type"), "ToolError");

    for (int i = step->call_count - 1; i >= 0; i--) {
        const struct call *call = record->calls[step->first_call + i];
        if (call_failed(call) && (raised_by_call || exchange_is_target(call->target)))
            return call;
        if (!raised_by_call)
            break;
    }
    return NULL;
}

static void blame_step(const struct record *record, const struct step *step, struct cause *cause,
                       struct buf *text)
{
    struct json error = json_get(step->outcome, "error"), type = json_get(error, "type");

    cause->step = step->number;
    if (!json_present(type) ||
        !is_one_of(json_get(error, "code"), FIELDS("exception", "missing_dependency"))) {
        describe_error(text, error);
        return;
    }
    const struct call *call = call_behind(record, step, error);
    if (call) {
        cause->call = call->number;
        describe_call(text, call);
        return;
    }
    scoped_free char *message = string_of(json_get(error, "message"));
    /* What these quote is a name in the code. What others quote is data. */
    add_general(text, message,
                is_one_of(type, FIELDS("KeyError", "AttributeError", "NameError", "TypeError",
                                       "ImportError", "ModuleNotFoundError")));
    add_place(text, record, step, error);
}

/* The first of the failed steps that the run ends with, or NULL. */
static const struct step *first_of_last_failures(const struct record *record, struct json code)
{
    const struct step *first = NULL;

    for (int number = record->step_count; number > record->earlier_steps; number--) {
        const struct step *step = record_step(record, number);
        bool was_stopped = !step->outcome.text ||
                           json_same(json_get(json_get(step->outcome, "error"), "code"), code);
        if (!was_stopped && !step->failed)
            break;
        if (!was_stopped)
            first = step;
    }
    return first;
}

static void blame_ending(const struct record *record, struct cause *cause, struct buf *text)
{
    struct json error = json_get(record->finished, "error"), code = json_get(error, "code");
    int64_t number = json_int(json_get(error, "step"), 0);
    const struct step *step = NULL;

    if (number < 1 || number > record->step_count)
        number = record_finished_steps(record) + 1;
    cause->step = MAX((int)number, record->earlier_steps + 1);
    /* A model that fails until it meets a limit is stopped by the limit, but not because of it. */
    if (is_one_of(code, FIELDS("max_steps", "token_budget", "cost_budget", "run_wall_limit")))
        step = first_of_last_failures(record, code);
    if (!step) {
        step = record_step(record, cause->step);
        if (step && !json_same(json_get(json_get(step->outcome, "error"), "code"), code))
            step = NULL;
    }
    if (step)
        blame_step(record, step, cause, text);
    else
        describe_error(text, error);
}

/* What later calls have got through. Each value is the latest such call. */
struct later_writes {
    struct map identities, targets;
};

static enum write_outcome final_outcome(const struct record *record, const struct call *call)
{
    const enum write_outcome *latest = map_get(&record->outcomes, call->effect_id);

    if (latest)
        return *latest;
    return call->outcome.text ? call->write_outcome
           : *call->effect_id ? WRITE_UNKNOWN
                              : WRITE_REFUSED;
}

/* Whether `map` has the name. With a `call`, it then does. */
static bool has_name(struct map *map, struct json name, const struct call *call)
{
    scoped_free char *text = string_of(name);

    if (call && *text)
        map_put(map, text, (void *)call);
    return map_get(map, text) != NULL;
}

static bool has_identity(struct map *map, const struct call *call, bool adds)
{
    struct json identity = json_get(call->outcome, "identity");
    struct json names[] = {json_get(identity, "content"), json_get(identity, "declared"),
                           json_get(call->request, "match")};
    bool found = false;

    for (size_t i = 0; i < countof(names); i++)
        found |= has_name(map, names[i], adds ? call : NULL);
    return found;
}

/* The target of the write that the call lost, if it lost one. Calls come last first. */
static struct json lost_write_of(const struct record *record, const struct call *call,
                                 struct later_writes *later)
{
    struct json none = {0}, code = json_get(error_of(call), "code");

    if (*call->sub_agent) {
        struct json lost = json_get(call->outcome, "lost_write");
        struct json targets = json_get(call->outcome, "targets");
        if (json_present(lost) && !has_name(&later->targets, lost, NULL))
            return lost;
        json_each (target, targets)
            has_name(&later->targets, target, call);
        return none;
    }
    if (!call->write)
        return none;
    enum write_outcome outcome = final_outcome(record, call);
    if (outcome == WRITE_DONE) {
        has_identity(&later->identities, call, true);
        has_name(&later->targets, call->target, call);
        return none;
    }
    /* Held back by design, or cut off by whatever ended the run. */
    if (is_one_of(code, FIELDS("may_repeat", "write_denied")) ||
        (record->status == RUN_FAILED && outcome == WRITE_REFUSED && !call_failed(call) &&
         call->status != CALL_SUCCEEDED))
        return none;
    /* A malformed write is put right in other words. Any other, only by being made again. */
    int status = http_status_of(call);
    bool malformed = status == 400 || status == 422 ||
                     is_one_of(code, FIELDS("invalid_arguments", "invalid_request"));
    const struct call *next = NULL;
    if (malformed) {
        scoped_free char *target = string_of(call->target);
        next = map_get(&later->targets, target);
    }
    if ((next && next->step != call->step && !json_present(record->script)) ||
        has_identity(&later->identities, call, false))
        return none;
    return call->target;
}

static bool may_have_lost_writes(const struct record *record)
{
    for (int i = record->earlier.calls; i < record->call_count; i++) {
        const struct call *call = record->calls[i];
        if (*call->sub_agent || (call->write && call->write_outcome != WRITE_DONE))
            return true;
    }
    return false;
}

static const struct call *first_lost_write(const struct record *record, struct json *target)
{
    struct later_writes later = {0};
    const struct call *first = NULL;

    for (int i = may_have_lost_writes(record) ? record->call_count : 0;
         i-- > 0 && record->calls[i]->step->number > record->earlier_steps;) {
        struct json lost = lost_write_of(record, record->calls[i], &later);
        if (lost.text) {
            first = record->calls[i];
            *target = lost;
        }
    }
    map_free(&later.identities);
    map_free(&later.targets);
    return first;
}

bool cause_find(const struct record *record, struct cause *cause)
{
    scoped_buf struct buf text = {0};

    *cause = (struct cause){0};
    if (record->trial.text || (record->status != RUN_FAILED && record->status != RUN_SUCCEEDED))
        return false;
    const struct call *call = first_lost_write(record, &cause->lost_write);
    if (call) {
        cause->step = call->step->number;
        cause->call = call->number;
        describe_call(&text, call);
    } else if (record->status == RUN_FAILED) {
        blame_ending(record, cause, &text);
    } else {
        return false;
    }
    const char *words = *buf_str(&text) ? text.data : "unknown";
    size_t len = strnlen(words, CAUSE_SIZE - 1);
    while (!utf8_valid(words, len) || (len && words[len - 1] == ' '))
        len--;
    memcpy(cause->text, words, len);
    return true;
}
