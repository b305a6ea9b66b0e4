#include "server/agent/prompt.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/agent/reply.h"
#include "server/agent/signature.h"
#include "server/agent/template.h"
#include "server/agent/tool_index.h"
#include "server/policy/write_settings.h"

#include <string.h>

/* Shared by a step's output, value and error. */
#define OBSERVED_BYTES (14 * KIB)
#define MAX_WRITES_LISTED 10
#define WRITE_BYTES 160
#define MAX_VARIABLES_LISTED 100
#define VARIABLE_BYTES 300
#define INPUT_LIST_BYTES (3 * KIB)
#define MAX_SKIPPED_LISTED 5

static char *list_packages(struct json packages)
{
    struct buf list = {0};

    json_each_member (name, version, packages) {
        buf_puts(&list, list.len ? ", " : " and these packages only: ");
        json_decode(name, &list);
        buf_putc(&list, ' ');
        json_decode(version, &list);
    }
    return list.len ? buf_take(&list) : xstrdup(" only");
}

/* Without its write settings, which the code has no use for. */
static void add_host(struct buf *out, struct json entry)
{
    scoped_buf struct buf shown = {0};

    json_open(&shown, NULL, '{');
    json_put_members(&shown, entry, FIELDS(WRITE_SETTING_FIELDS));
    json_close(&shown, '}');
    json_minify(out, json_of(&shown));
}

/* Appends `text` with the list's entries for `slot`, unless there are none. */
static void add_list(struct buf *out, const char *text, const char *slot, struct json list)
{
    scoped_buf struct buf line = {0};

    json_each (entry, list) {
        buf_puts(&line, line.len ? ", " : "");
        if (json_type(entry) == JSON_STRING)
            json_decode(entry, &line);
        else
            add_host(&line, entry);
    }
    if (line.len)
        template_fill(out, text, SLOTS(slot, line.data));
}

static void describe_sandbox(struct buf *out, const char *opening, struct json agent,
                             struct json tools, struct json runtime)
{
    scoped_free char *version = json_strdup(json_get(runtime, "python"));
    scoped_free char *python = xprintf("Python %s", version && *version ? version : "3");
    scoped_free char *packages = list_packages(json_get(runtime, "packages"));
    scoped_free char *steps = xprintf("%g", json_double(json_get(agent, "max_steps"), 0));
    scoped_free char *seconds =
        xprintf("%g", json_double(json_get(json_get(agent, "policy"), "step_wall_seconds"), 0));
    scoped_free char *instructions = json_strdup(json_get(agent, "instructions"));
    scoped_buf struct buf signatures = {0};
    struct json hosts = json_get(json_get(agent, "policy"), "allow_hosts");

    template_fill(out, opening,
                  SLOTS("{python}", python, "{packages}", packages, "{network}",
                        json_count(hosts) ? "" : "no network and ", "{max_steps}", steps,
                        "{step_seconds}", seconds));
    add_list(out, PROMPT("hosts"), "{hosts}", hosts);
    add_list(out, PROMPT("secrets"), "{names}", json_get(agent, "secrets"));
    json_each (tool, tools) {
        if (tool_is_deferred(tool))
            continue;
        if (signatures.len)
            buf_putc(&signatures, '\n');
        signature_write(&signatures, tool);
    }
    if (signatures.len)
        template_fill(out, PROMPT("tools"), SLOTS("{tools}", signatures.data));
    if (instructions && *instructions)
        template_fill(out, PROMPT("instructions"), SLOTS("{instructions}", instructions));
}

void prompt_system(struct buf *out, struct json agent, struct json tools, struct json runtime)
{
    describe_sandbox(out, PROMPT("system"), agent, tools, runtime);
}

void prompt_sandbox(struct buf *out, struct json agent, struct json tools, struct json runtime)
{
    describe_sandbox(out, PROMPT("sandbox"), agent, tools, runtime);
}

static const char *python_type(struct json value)
{
    switch (json_type(value)) {
    case JSON_BOOL:
        return "bool";
    case JSON_NUMBER:
        for (size_t i = 0; i < value.len; i++)
            if (strchr(".eE", value.text[i]))
                return "float";
        return "int";
    case JSON_STRING:
        return "str";
    case JSON_ARRAY:
        return "list";
    case JSON_OBJECT:
        return "dict";
    default:
        return "None";
    }
}

/* Appends the value on one line, or as much of its start as fits. */
static void add_json_start(struct buf *out, struct json value, size_t limit)
{
    scoped_buf struct buf text = {0};

    json_minify(&text, value);
    size_t len = text.len < limit ? text.len : limit;
    while (len < text.len && ((unsigned char)text.data[len] & 0xC0) == 0x80)
        len--;
    buf_add(out, buf_str(&text), len);
    if (len < text.len)
        buf_puts(out, "...");
}

static void describe_variable(struct buf *out, struct json key, struct json value)
{
    scoped_free char *name = json_strdup(key);

    buf_printf(out, "- %s (%s", name, python_type(value));
    if (value.len > VARIABLE_BYTES && json_count(value))
        buf_printf(out, " of %zu items", json_count(value));
    else if (value.len > VARIABLE_BYTES)
        buf_printf(out, ", about %zu bytes", value.len);
    buf_puts(out, "): ");
    add_json_start(out, value, VARIABLE_BYTES);
}

void prompt_task(struct buf *out, struct json task, struct json variables)
{
    scoped_free char *text = json_strdup(task);
    scoped_buf struct buf list = {0};
    size_t count = 0;

    buf_puts(out, text ? text : "");
    json_each_member (key, value, variables) {
        if (++count > MAX_VARIABLES_LISTED)
            continue;
        if (list.len)
            buf_putc(&list, '\n');
        describe_variable(&list, key, value);
    }
    if (count > MAX_VARIABLES_LISTED)
        buf_printf(&list, "\n- and %zu more, in globals()", count - MAX_VARIABLES_LISTED);
    if (count)
        template_fill(out, PROMPT("variables"), SLOTS("{variables}", list.data));
}

void prompt_inputs(struct buf *out, struct json inputs)
{
    scoped_buf struct buf list = {0};
    size_t unlisted = 0;

    json_each (input, inputs) {
        if (list.len > INPUT_LIST_BYTES) {
            unlisted++;
            continue;
        }
        scoped_free char *path = json_strdup(json_get(input, "path"));
        buf_printf(&list, "%s- /inputs/%s (%.0f bytes)", list.len ? "\n" : "", path,
                   json_double(json_get(input, "size"), 0));
    }
    if (unlisted)
        buf_printf(&list, "\n- and %zu more, under /inputs", unlisted);
    if (list.len)
        template_fill(out, PROMPT("inputs"), SLOTS("{files}", list.data));
}

struct section {
    const char *heading;
    char *text; /* NULL if there is none. */
    size_t len;
};

static struct section section_of(const char *heading, char *text)
{
    return (struct section){heading, text, text ? strlen(text) : 0};
}

/* The largest size for each section at which all fit, so that a flood in one spares the others. */
static size_t fair_share(const struct section *sections, size_t count)
{
    size_t share = OBSERVED_BYTES / count;
    for (size_t round = 1; round < count; round++) {
        size_t left = OBSERVED_BYTES;
        size_t larger = 0;
        for (size_t i = 0; i < count; i++) {
            if (sections[i].len > share)
                larger++;
            else
                left -= sections[i].len;
        }
        if (larger)
            share = left / larger;
    }
    return share;
}

/* A traceback ends with its message, unless it has been cut or the error is a limit's. */
static char *error_text(struct json error)
{
    scoped_free char *message = json_strdup(json_get(error, "message"));
    scoped_free char *traceback = json_strdup(json_get(error, "traceback"));

    if (!traceback || !*traceback)
        return xstrdup_or_null(message);
    size_t len = strlen(traceback);
    if (!message || memmem(traceback, len, message, strlen(message)))
        return xstrdup(traceback);
    return xprintf("%s%s%s", traceback, traceback[len - 1] == '\n' ? "" : "\n", message);
}

static void add_sections(struct buf *out, struct json outcome)
{
    struct section sections[] = {
        section_of("", json_strdup(json_get(outcome, "stdout"))),
        section_of("Stderr:\n", json_strdup(json_get(outcome, "stderr"))),
        section_of("Last value:\n", json_strdup(json_get(outcome, "result_text"))),
        section_of("Error:\n", error_text(json_get(outcome, "error"))),
    };
    size_t share = fair_share(sections, countof(sections));
    size_t start = out->len;

    for (size_t i = 0; i < countof(sections); i++) {
        if (sections[i].len) {
            buf_puts(out, sections[i].heading);
            text_shorten(out, sections[i].text, sections[i].len, share);
            if (out->data[out->len - 1] != '\n')
                buf_putc(out, '\n');
        }
        free(sections[i].text);
    }
    if (out->len == start)
        buf_puts(out, PROMPT("no_output"));
}

/* advice.txt has a line "code: advice" for each error that a traceback does not explain. */
static void add_advice(struct buf *out, struct json code)
{
    char name[64];
    size_t len = strlen(json_copy(code, name, sizeof(name)));

    for (const char *line = PROMPT("advice"); *line;) {
        const char *end = strchrnul(line, '\n');
        if (strncmp(line, name, len) == 0 && line[len] == ':') {
            const char *advice = line + len + 2;
            buf_printf(out, "%.*s\n", (int)(end - advice), advice);
        }
        line = end + (*end == '\n');
    }
}

static void add_writes(struct buf *out, const char *heading, struct json writes)
{
    size_t count = 0;

    json_each (write, writes) {
        char target[WRITE_BYTES];
        if (count == 0)
            buf_puts(out, heading);
        if (++count > MAX_WRITES_LISTED)
            continue;
        buf_printf(out, "- %s ", json_copy(json_get(write, "target"), target, sizeof(target)));
        add_json_start(out, json_get(write, "arguments"), WRITE_BYTES);
        if (json_present(json_get(write, "result"))) {
            buf_puts(out, ", which returned ");
            add_json_start(out, json_get(write, "result"), VARIABLE_BYTES);
        }
        buf_putc(out, '\n');
    }
    if (count > MAX_WRITES_LISTED)
        buf_printf(out, "- and %zu more\n", count - MAX_WRITES_LISTED);
}

void prompt_writes(struct buf *out, struct json reused, struct json in_doubt)
{
    add_writes(out, PROMPT("reused"), reused);
    add_writes(out, PROMPT("in_doubt"), in_doubt);
}

static void add_names(struct buf *out, const char *heading, struct json names)
{
    scoped_buf struct buf list = {0}, shown = {0};

    json_each (name, names) {
        scoped_free char *text = json_strdup(name);
        buf_printf(&list, "%s%s", list.len ? ", " : "", text);
    }
    text_shorten(&shown, buf_str(&list), list.len, OBSERVED_BYTES / 4);
    if (list.len)
        template_fill(out, heading, SLOTS("{names}", buf_str(&shown)));
}

void prompt_state(struct buf *out, struct json lost, struct json changed)
{
    if (!json_count(lost) && !json_count(changed))
        return;
    buf_puts(out, PROMPT("resumed"));
    add_names(out, PROMPT("lost"), lost);
    add_names(out, PROMPT("changed"), changed);
    buf_truncate(out, out->len - 1);
}

static void add_skipped(struct buf *out, struct json skipped)
{
    size_t count = 0;

    json_each (entry, skipped) {
        char reason[32];
        if (count == 0)
            buf_puts(out, PROMPT("skipped"));
        if (++count > MAX_SKIPPED_LISTED) {
            buf_puts(out, "- and more\n");
            return;
        }
        buf_puts(out, "- ");
        add_json_start(out, json_get(entry, "path"), WRITE_BYTES);
        buf_printf(out, ": %s\n", json_copy(json_get(entry, "reason"), reason, sizeof(reason)));
    }
}

static void add_review(struct buf *out, const struct observation *observation)
{
    scoped_free char *diff = json_strdup(observation->diff);
    scoped_buf struct buf text = {0};
    scoped_buf struct buf shown = {0};

    json_each (item, observation->comments) {
        scoped_free char *comment = json_strdup(item);
        template_fill(&text, PROMPT("comment"), SLOTS("{comment}", comment));
    }
    text_shorten(out, buf_str(&text), text.len, OBSERVED_BYTES);
    if (diff) {
        text_shorten(&shown, diff, strlen(diff), OBSERVED_BYTES / 4);
        template_fill(out, PROMPT("edited"), SLOTS("{diff}", buf_str(&shown)));
    }
}

/* The code may have caught the error, and kept its reason from the model. */
static void add_rejections(struct buf *out, const struct observation *observation)
{
    scoped_free char *raised =
        json_strdup(json_get(json_get(observation->outcome, "error"), "message"));
    scoped_buf struct buf text = {0};

    json_each (call, observation->rejected) {
        scoped_free char *reason = json_strdup(json_get(json_get(call, "error"), "message"));
        char target[WRITE_BYTES];
        if (reason && !(raised && strstr(raised, reason)))
            buf_printf(&text, "%s: %s\n",
                       json_copy(json_get(call, "target"), target, sizeof(target)), reason);
    }
    text_shorten(out, buf_str(&text), text.len, OBSERVED_BYTES);
}

void prompt_repair(struct buf *out, struct json code, struct json problem)
{
    scoped_free char *source = json_strdup(code);
    scoped_free char *cause = json_strdup(problem);
    scoped_buf struct buf block = {0};

    reply_render_code(&block, source, strlen(source));
    template_fill(out, PROMPT("repair"),
                  SLOTS("{problem}", cause ? cause : "", "{code}", buf_str(&block)));
}

void prompt_notes(struct buf *out, const struct observation *observation)
{
    struct json error = json_get(observation->outcome, "error");
    struct json notice = json_get(observation->outcome, "notice");
    bool killed = json_true(json_get(observation->outcome, "killed"));

    add_review(out, observation);
    add_advice(out, json_get(error, "code"));
    if (!observation->has_vision && json_at(json_get(observation->outcome, "images"), 0).text)
        buf_puts(out, PROMPT("unseen"));
    add_skipped(out, json_get(observation->outcome, "skipped_outputs"));
    if (killed)
        buf_puts(out, PROMPT("killed"));
    if (killed || json_present(error))
        add_writes(out, PROMPT("writes"), observation->writes);
    if (killed || json_present(error))
        add_writes(out, killed ? PROMPT("waited_killed") : PROMPT("waited"), observation->waited);
    prompt_writes(out, observation->reused, observation->in_doubt);
    if (json_present(notice)) {
        json_decode(notice, out);
        buf_putc(out, '\n');
    }
}

void prompt_outcome(struct buf *out, const struct observation *observation)
{
    add_sections(out, observation->outcome);
    prompt_notes(out, observation);
}

void prompt_observation(struct buf *out, const struct observation *observation)
{
    struct json error = json_get(observation->outcome, "error");
    struct json code = json_get(error, "code");

    buf_puts(out, "Observation:\n");
    if (json_is(code, "no_code"))
        buf_puts(out, PROMPT("no_code"));
    else if (json_is(code, "reply_cut_short"))
        buf_puts(out, PROMPT("reply_cut_short"));
    else
        add_sections(out, observation->outcome);
    add_rejections(out, observation);
    prompt_notes(out, observation);
    buf_puts(out, observation->verdict ? observation->verdict : "");
    if (observation->steps_left == 1)
        buf_puts(out, PROMPT("last_step"));
    else if (!json_present(error) && !observation->verdict)
        buf_puts(out, PROMPT("next")); /* Without it, small models print the answer and stall. */
}
