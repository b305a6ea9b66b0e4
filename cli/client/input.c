#include "cli/client/input.h"

#include "base/base64.h"
#include "base/file.h"
#include "base/mem.h"
#include "base/text.h"

#include <stdio.h>
#include <string.h>

#define INPUT_MAX (16 * MIB)

const struct flag agent_flags[] = {
    {"model", "NAME", "A model of the server's, or a provider's for a temporary server"},
    {"runtime", "NAME", "The packages that the code may import, such as data"},
    {"tool", "NAME", "A tool that the run may call", .repeatable = true},
    {"instructions", "TEXT", "Added to the system prompt"},
    {"style", "STYLE", "code or tool_calling"},
    {"max-steps", "N", "Fail the task after this many steps"},
    {0},
};

const struct flag base_agent_flags[] = {
    {"agent", "AGENT", "A stored agent, or a .json file that holds one"},
    {0},
};

const struct flag credential_flags[] = {
    {"credential", "NAME=VARIABLE", "Give the run the token in that environment variable",
     .repeatable = true},
    {0},
};

const struct flag queue_flags[] = {
    {"priority", "N", "From -1000 to 1000; higher goes first"},
    {"start-at", "TIME", "Not before this time, such as 2030-01-31T09:00:00+01:00"},
    {"concurrency-key", "KEY", "Runs with the same key go one at a time"},
    {"detach", NULL, "Print the run's id, and leave it to a running server"},
    {0},
};

const struct flag task_flags[] = {
    {"image", "FILE", "A PNG, JPEG, GIF or WebP for the model to look at", .repeatable = true},
    {0},
};

const struct flag policy_flags[] = {
    {"approval", "WHEN", "Ask a person: never, writes or every_step"},
    {"approval-expiry-seconds", "S", "How long a question may wait"},
    {"lifetime-seconds", "S", "Until when it may sleep or wait for a signal"},
    {"step-wall-seconds", "S", "Time for one step"},
    {"step-cpu-seconds", "S", "Processor time for one step"},
    {"run-wall-seconds", "S", "Time for the whole run"},
    {"memory-mb", "N", "Memory of the sandbox"},
    {"max-processes", "N", "Processes and threads in the sandbox"},
    {"workspace-mb", "N", "Size of the workspace"},
    {"output-kb", "N", "Output kept of one step"},
    {"max-tokens", "N", "Budget of tokens"},
    {"max-cost-usd", "N", "Budget of money"},
    {"max-calls", "N", "Limit on tool calls"},
    {0},
};

static int read_standard_input(struct buf *out, struct error *err)
{
    char chunk[16 * KIB];

    while (!feof(stdin) && !ferror(stdin) && out->len <= INPUT_MAX)
        buf_add(out, chunk, fread(chunk, 1, sizeof(chunk), stdin));
    if (ferror(stdin))
        return error_errno(err, "cannot read standard input");
    if (out->len > INPUT_MAX)
        return error_set(err, ERR_TOO_LARGE, "too_large", "standard input is larger than %zu bytes",
                         INPUT_MAX);
    return 0;
}

static int not_utf8(const char *what, struct error *err)
{
    return error_set(err, ERR_INVALID, "invalid_utf8", "%s is not UTF-8 text", what);
}

int require_utf8(const char *what, const char *text, struct error *err)
{
    return utf8_valid(text, strlen(text)) ? 0 : not_utf8(what, err);
}

int read_text_file(const char *path, struct buf *text, struct error *err)
{
    bool piped = strcmp(path, "-") == 0;
    size_t kept = 0;

    if ((piped ? read_standard_input(text, err) : file_read(path, INPUT_MAX, text, err)) < 0)
        return -1;
    if (strlen(buf_str(text)) != text->len || !utf8_valid(text->data, text->len))
        return not_utf8(piped ? "standard input" : path, err);
    if (strncmp(buf_str(text), "\xEF\xBB\xBF", 3) == 0)
        buf_drop(text, 3);
    for (size_t at = 0; at < text->len; at++)
        if (text->data[at] != '\r' || text->data[at + 1] != '\n')
            text->data[kept++] = text->data[at];
    buf_truncate(text, kept);
    return 0;
}

int put_file(struct buf *out, const char *key, const char *path, struct error *err)
{
    scoped_buf struct buf text = {0};

    if (read_text_file(path, &text, err) < 0)
        return -1;
    json_put_buf(out, key, &text);
    return 0;
}

int put_json_or_text(struct buf *out, const char *key, const char *text, struct error *err)
{
    struct json value;

    if (require_utf8(key, text, err) < 0)
        return -1;
    if (json_parse(text, strlen(text), &value, err) == 0)
        json_put(out, key, value);
    else if (strcmp(err->code, "json_too_deep") == 0)
        return error_field(err, err->code, NULL, key, "%s", err->message);
    else
        json_put_str(out, key, text);
    return 0;
}

static int put_text(struct buf *out, const char *key, const char *text, struct error *err)
{
    json_put_str(out, key, text);
    return require_utf8(key, text, err);
}

typedef int putter(struct buf *out, const char *key, const char *value, struct error *err);

static int put_flag(struct buf *out, const struct args *args, const char *name, putter *put,
                    struct error *err)
{
    const char *value = args_value(args, name);
    scoped_free char *key = xstrdup(name);

    for (char *dash = key; (dash = strchr(dash, '-'));)
        *dash = '_';
    return value ? put(out, key, value, err) : 0;
}

int put_text_flag(struct buf *out, const struct args *args, const char *name, struct error *err)
{
    return put_flag(out, args, name, put_text, err);
}

int put_json_flag(struct buf *out, const struct args *args, const char *name, struct error *err)
{
    return put_flag(out, args, name, put_json_or_text, err);
}

int put_file_flag(struct buf *out, const struct args *args, const char *name, struct error *err)
{
    return put_flag(out, args, name, put_file, err);
}

int put_queueing(struct buf *out, const struct args *args, struct error *err)
{
    if (put_json_flag(out, args, "priority", err) < 0 ||
        put_text_flag(out, args, "start-at", err) < 0)
        return -1;
    return put_text_flag(out, args, "concurrency-key", err);
}

static int put_image(struct buf *out, const char *path, struct error *err)
{
    scoped_buf struct buf bytes = {0};
    scoped_buf struct buf url = {0};

    if (file_read(path, INPUT_MAX, &bytes, err) < 0)
        return -1;
    /* The server checks the rest of the signature. */
    char first = *buf_str(&bytes);
    buf_printf(&url, "data:image/%s;base64,",
               first == 'G'      ? "gif"
               : first == 'R'    ? "webp"
               : first == '\xFF' ? "jpeg"
                                 : "png");
    base64_encode(&url, bytes.data, bytes.len);
    json_put_buf(out, NULL, &url);
    return 0;
}

int put_task(struct buf *out, const char *task, const struct args *args, struct error *err)
{
    const char *path;

    if (require_utf8("the task", task, err) < 0)
        return -1;
    if (strcmp(task, "-") != 0)
        json_put_str(out, "task", task);
    else if (put_file(out, "task", task, err) < 0)
        return -1;
    if (!args_value(args, "image"))
        return 0;
    json_open(out, "images", '[');
    for (size_t i = 0; (path = args_nth(args, "image", i)); i++)
        if (put_image(out, path, err) < 0)
            return -1;
    json_close(out, ']');
    return 0;
}

static int write_base_agent(struct buf *out, const char *base, struct error *err)
{
    const char *extension = strrchr(base, '.');
    scoped_buf struct buf text = {0};
    struct json agent;

    if (!strchr(base, '/') && (!extension || strcmp(extension, ".json") != 0)) {
        json_open(out, NULL, '{');
        json_put_str(out, "extends", base);
        json_close(out, '}');
        return 0;
    }
    if (read_text_file(base, &text, err) < 0)
        return -1;
    if (json_parse(text.data, text.len, &agent, err) < 0)
        return error_set(err, ERR_INVALID, err->code, "%s: %s", base, err->message);
    if (json_type(agent) != JSON_OBJECT)
        return usage_error(err, "%s does not hold an agent, which is a JSON object", base);
    json_put(out, NULL, json_get(agent, "agent").text ? json_get(agent, "agent") : agent);
    return 0;
}

static int write_agent_flags(struct buf *out, const struct args *args, const char *model,
                             struct error *err)
{
    const char *tool;

    json_open(out, NULL, '{');
    if (model)
        json_put_str(out, "model", model);
    if (args_value(args, "tool")) {
        json_open(out, "tools", '[');
        for (size_t i = 0; (tool = args_nth(args, "tool", i)); i++)
            json_put_str(out, NULL, tool);
        json_close(out, ']');
    }
    if (put_text_flag(out, args, "runtime", err) < 0 ||
        put_text_flag(out, args, "instructions", err) < 0 ||
        put_text_flag(out, args, "style", err) < 0 ||
        put_json_flag(out, args, "max-steps", err) < 0)
        return -1;
    json_open(out, "policy", '{');
    for (const struct flag *flag = policy_flags; flag->name; flag++)
        if (put_json_flag(out, args, flag->name, err) < 0)
            return -1;
    json_close(out, '}');
    json_close(out, '}');
    return 0;
}

int write_agent(struct buf *out, const char *base, const struct args *args, const char *model,
                struct error *err)
{
    scoped_buf struct buf under = {0};
    scoped_buf struct buf over = {0};

    if ((base && write_base_agent(&under, base, err) < 0) ||
        write_agent_flags(&over, args, model, err) < 0)
        return -1;
    json_put_merged(out, NULL, json_of(&under), json_of(&over));
    return 0;
}

int put_agent(struct buf *out, const struct args *args, const char *model, struct error *err)
{
    json_put_key(out, JSON_LITERAL("\"agent\""));
    return write_agent(out, args_value(args, "agent"), args, model, err);
}

int put_credentials(struct buf *out, const struct args *args, struct error *err)
{
    const char *given;

    if (!args_value(args, "credential"))
        return 0;
    json_open(out, "credentials", '{');
    for (size_t i = 0; (given = args_nth(args, "credential", i)); i++) {
        const char *equals = strchr(given, '=');
        const char *value = equals ? getenv(equals + 1) : NULL;
        /* Not repeated, since it may be the token itself. */
        if (!value)
            return usage_error(err, "--credential takes NAME=VARIABLE, where VARIABLE is set in "
                                    "the environment");
        scoped_free char *name = xmemdup(given, (size_t)(equals - given));
        json_put_str(out, name, value);
    }
    json_close(out, '}');
    return 0;
}
