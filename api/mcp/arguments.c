#include "api/mcp/arguments.h"

#include "base/base64.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

/* Under the minute after which most clients give a call up. */
#define USUAL_WAIT_SECONDS 50
#define MAX_WAIT_SECONDS 3600
#define MAX_FILES 100
#define MAX_KEY 255
#define MAX_CODE MIB

static int require_string(struct json given, const char *path, const char *key, struct json *out,
                          struct error *err)
{
    return field_require(given, path, key, err) < 0
               ? -1
               : field_get(given, path, key, JSON_STRING, out, err);
}

static int read_file(struct json entry, struct mcp_file *file, struct error *err)
{
    struct json text = {0}, base64 = {0};
    scoped_buf struct buf encoded = {0};

    if (fields_check(entry, "files", FIELDS("path", "text", "base64"), err) < 0 ||
        require_string(entry, "files", "path", &file->path, err) < 0 ||
        field_get(entry, "files", "text", JSON_STRING, &text, err) < 0 ||
        field_get(entry, "files", "base64", JSON_STRING, &base64, err) < 0)
        return -1;
    if (!text.text == !base64.text)
        return error_field(err, "invalid_field", "", "files", "each takes either text or base64");
    json_decode(text, &file->bytes);
    json_decode(base64, &encoded);
    if (encoded.len && !base64_decode(&file->bytes, encoded.data, encoded.len))
        return error_field(err, "invalid_field", "files", "base64",
                           "expected Base64 with padding, and without line breaks");
    return 0;
}

/* Models fill in what they do not need, so an empty string counts as none. */
static int read_optional(struct json given, const char *key, struct json *out, struct error *err)
{
    return json_is(json_get(given, key), "") ? 0 : field_get(given, "", key, JSON_STRING, out, err);
}

static int read_run(struct json given, const char *key, struct mcp_arguments *out,
                    struct error *err)
{
    struct json id = {0};

    if (read_optional(given, key, &id, err) < 0)
        return -1;
    if ((id.text || out->tool != MCP_RUN_PYTHON) &&
        !id_valid("run", json_copy(id, out->run, ID_SIZE)))
        return error_field(err, "invalid_field", "", key,
                           "expected the id that an earlier result gave, which starts with run_%s",
                           out->tool == MCP_RUN_PYTHON ? "; leave it out for a new session" : "");
    return 0;
}

/* What the tools that begin work share. */
static int read_work(const char *tool, struct json given, struct mcp_arguments *out,
                     struct error *err)
{
    struct json files = {0};
    scoped_buf struct buf work = {0}, canonical = {0};

    if (read_optional(given, "idempotency_key", &out->idempotency_key, err) < 0 ||
        field_get(given, "", "files", JSON_ARRAY, &files, err) < 0)
        return -1;
    if (out->idempotency_key.len > MAX_KEY + strlen("\"\""))
        return error_field(err, "invalid_field", "", "idempotency_key", "is longer than %d bytes",
                           MAX_KEY);
    if (json_count(files) > MAX_FILES)
        return error_field(err, "invalid_field", "", "files", "has more than %d", MAX_FILES);
    if (json_count(files) && *out->run)
        return error_field(err, "invalid_field", "", "files",
                           "go only with a new session; in this one, write them with code");
    json_each (entry, files)
        if (read_file(entry, array_push(out->files, out->file_count), err) < 0)
            return -1;
    json_put_except(&work, NULL, given, FIELDS("wait_seconds"));
    if (json_canonical(&canonical, json_of(&work), err) < 0)
        return -1;
    sha256_hex2(tool, strlen(tool) + 1, canonical.data, canonical.len, out->digest);
    return 0;
}

static int read_python(const char *tool, struct json given, struct mcp_arguments *out,
                       struct error *err)
{
    if (fields_check(given, "",
                     FIELDS("code", "session", "files", "idempotency_key", "wait_seconds"),
                     err) < 0 ||
        require_string(given, "", "code", &out->code, err) < 0 ||
        read_run(given, "session", out, err) < 0)
        return -1;
    if (out->code.len > MAX_CODE)
        return error_field(err, "invalid_field", "", "code", "is longer than 1 MiB");
    return read_work(tool, given, out, err);
}

static int read_agent(const char *tool, struct json given, struct mcp_arguments *out,
                      struct error *err)
{
    snprintf(out->agent, NAME_SIZE, "%s", tool + strlen(MCP_AGENT_PREFIX));
    if (fields_check(
            given, "",
            FIELDS("task", "variables", "files", "images", "idempotency_key", "wait_seconds"),
            err) < 0 ||
        require_string(given, "", "task", &out->task, err) < 0 ||
        field_get(given, "", "variables", JSON_OBJECT, &out->variables, err) < 0 ||
        field_get(given, "", "images", JSON_ARRAY, &out->images, err) < 0)
        return -1;
    return read_work(tool, given, out, err);
}

static int read_reference(const char *tool, struct json given, struct mcp_arguments *out,
                          struct error *err)
{
    if (fields_check(given, "", FIELDS("run", "step", "wait_seconds"), err) < 0 ||
        field_int(given, "", "step", 0, INT_MAX, &out->step, err) < 0)
        return -1;
    return read_run(given, "run", out, err);
}

int mcp_arguments_read(const char *tool, struct json given, struct mcp_arguments *out,
                       struct error *err)
{
    static const struct {
        const char *name;
        int (*read)(const char *, struct json, struct mcp_arguments *, struct error *);
    } tools[] = {
        [MCP_RUN_PYTHON] = {"run_python", read_python},
        [MCP_GET_RESULT] = {"get_result", read_reference},
        [MCP_STOP_RUN] = {"stop_run", read_reference},
        [MCP_AGENT] = {MCP_AGENT_PREFIX, read_agent},
    };

    *out = (struct mcp_arguments){.wait_seconds = USUAL_WAIT_SECONDS};
    while (out->tool < MCP_AGENT && strcmp(tools[out->tool].name, tool) != 0)
        out->tool++;
    if (out->tool == MCP_AGENT && (strncmp(tool, MCP_AGENT_PREFIX, strlen(MCP_AGENT_PREFIX)) != 0 ||
                                   strlen(tool + strlen(MCP_AGENT_PREFIX)) >= NAME_SIZE))
        return error_set(err, ERR_NOT_FOUND, "unknown_tool", "there is no tool \"%.100s\"", tool);
    if (!json_present(given))
        given = JSON_LITERAL("{}");
    return tools[out->tool].read(tool, given, out, err) < 0
               ? -1
               : field_int(given, "", "wait_seconds", 0, MAX_WAIT_SECONDS, &out->wait_seconds, err);
}

void mcp_arguments_free(struct mcp_arguments *arguments)
{
    for (int i = 0; i < arguments->file_count; i++)
        buf_free(&arguments->files[i].bytes);
    free(arguments->files);
    arguments->files = NULL;
    arguments->file_count = 0;
}
