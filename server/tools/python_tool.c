/* A tool that is Python source. Runs pin it and their sandboxes run it, so nothing is sent. */
#include "server/tools/kind.h"

#include "base/crypto.h"
#include "base/embedded.h"
#include "base/file.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "base/text.h"

#include <string.h>

struct python_tool {
    char *name;
    struct buf source; /* A JSON string. */
};

static int read_source(struct json config, const char *path, struct buf *text, struct error *err)
{
    scoped_free char *file = NULL;
    scoped_free char *expected = NULL;
    struct json source = {0};
    char digest[DIGEST_SIZE];

    if (fields_check(
            config, path,
            FIELDS("type", "description", "parameters", "effect", "source", "file", "sha256"),
            err) < 0 ||
        field_get(config, path, "source", JSON_STRING, &source, err) < 0 ||
        field_str(config, path, "file", &file, err) < 0 ||
        field_str(config, path, "sha256", &expected, err) < 0)
        return -1;
    if (!file == !source.text)
        return error_field(err, "invalid_field", path, NULL, "expected either source or file");
    json_decode(source, text);
    if (file && file_read(file, TOOL_MAX_SOURCE, text, err) < 0)
        return error_field(err, "invalid_field", path, "file", "%s", err->message);
    if (text->len > TOOL_MAX_SOURCE || !utf8_valid(buf_str(text), text->len))
        return error_field(err, "invalid_field", path, file ? "file" : "source",
                           "expected at most 256 KiB of UTF-8");
    sha256_hex(buf_str(text), text->len, digest);
    if (expected && strcasecmp(expected, digest) != 0)
        return error_field(err, "invalid_field", path, "sha256",
                           "the source has changed; its digest is now %s", digest);
    return 0;
}

static void *open_tool(struct http_client *client, const char *name, struct json config,
                       const char *path, struct error *err)
{
    scoped_buf struct buf text = {0};

    if (read_source(config, path, &text, err) < 0)
        return NULL;
    struct python_tool *tool = xnew(struct python_tool, .name = xstrdup(name));
    json_put_buf(&tool->source, NULL, &text);
    return tool;
}

static void close_tool(void *state)
{
    struct python_tool *tool = state;

    buf_free(&tool->source);
    free(tool->name);
    free(tool);
}

static int derive(void *state, const struct tool_inspector *inspector, struct buf *out,
                  struct error *err)
{
    const struct python_tool *tool = state;
    scoped_buf struct buf found = {0};

    if (inspector->inspect(inspector->arg, tool->name, json_of(&tool->source), &found, err) < 0)
        return -1;
    /* The source has run in the worker that says this, so nothing else of it is taken. */
    json_put_optional(out, "description", json_get(json_of(&found), "description"));
    json_put_optional(out, "parameters", json_get(json_of(&found), "parameters"));
    json_put(out, "source", json_of(&tool->source));
    return 0;
}

const struct tool_kind python_tool_kind = {
    .type = "python",
    .open = open_tool,
    .derive = derive,
    .close = close_tool,
};

void python_tool_write_visit_webpage(struct buf *out)
{
    json_open(out, NULL, '{');
    json_put_str(out, "description", "Fetches a web page, and returns its text as Markdown.");
    json_put(out, "parameters",
             JSON_LITERAL("{\"type\":\"object\",\"properties\":{\"url\":{\"type\":\"string\"},"
                          "\"max_characters\":{\"type\":\"integer\",\"default\":40000}},"
                          "\"required\":[\"url\"]}"));
    json_put_str(out, "effect", "read");
    json_put_str(out, "source", embedded_text("server/tools/builtin/visit_webpage.py"));
    json_close(out, '}');
}
