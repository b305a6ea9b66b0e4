#include "cli/input.h"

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
    {"max-steps", "N", "Fail the task after this many steps"},
    {0},
};

const struct flag policy_flags[] = {
    {"approval", "WHEN", "Ask a person: never, writes or every_step"},
    {"approval-expiry-seconds", "S", "How long a question may wait"},
    {"step-wall-seconds", "S", "Time for one step"},
    {"step-cpu-seconds", "S", "Processor time for one step"},
    {"run-wall-seconds", "S", "Time for the whole run"},
    {"memory-mb", "N", "Memory of the sandbox"},
    {"max-processes", "N", "Processes and threads in the sandbox"},
    {"workspace-mb", "N", "Size of the workspace"},
    {"output-kb", "N", "Output kept of one step"},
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

int put_file(struct buf *out, const char *key, const char *path, struct error *err)
{
    scoped_buf struct buf text = {0};
    bool piped = strcmp(path, "-") == 0;
    size_t kept = 0;

    if ((piped ? read_standard_input(&text, err) : file_read(path, INPUT_MAX, &text, err)) < 0)
        return -1;
    if (strlen(buf_str(&text)) != text.len || !utf8_valid(text.data, text.len))
        return not_utf8(piped ? "standard input" : path, err);
    if (strncmp(buf_str(&text), "\xEF\xBB\xBF", 3) == 0)
        buf_drop(&text, 3);
    for (size_t at = 0; at < text.len; at++)
        if (text.data[at] != '\r' || text.data[at + 1] != '\n')
            text.data[kept++] = text.data[at];
    json_put_text(out, key, text.data, kept);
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

int put_agent(struct buf *out, const struct args *args, const char *model, struct error *err)
{
    const char *tool;

    json_open(out, "agent", '{');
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
