#include "server/tools/mcp/entry.h"

#include "base/env.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "base/text.h"

#include <string.h>

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"
/* Some clients count "timeout" in seconds, and others in milliseconds. */
#define FEWEST_MILLISECONDS 1000

struct translation {
    struct buf *out;
    const char *path;
    struct json env;
    struct secrets *secrets;
    struct error *err;
};

static const char *const synonyms[][2] = {
    {"serverUrl", "url"},
    {"httpUrl", "url"},
    {"baseUrl", "url"},
    {"environment", "env"},
    {"includeTools", "tools"},
    {"excludeTools", "excluded_tools"},
    {"disabledTools", "excluded_tools"},
    {"transport", "type"},
    {"transportType", "type"},
};

/* These speak to a client's own interface. Ignoring them lets through nothing that they forbid. */
static const char *const ignored[] = {"autoApprove", "alwaysAllow", "trust",      "description",
                                      "name",        "icon",        "source",     "gallery",
                                      "version",     "dev",         "watchPaths", "disabled",
                                      "enabled",     "isActive",    NULL};

bool mcp_entry_is_disabled(struct json entry)
{
    return json_true(json_get(entry, "disabled")) ||
           json_same(json_get(entry, "enabled"), JSON_LITERAL("false")) ||
           json_same(json_get(entry, "isActive"), JSON_LITERAL("false"));
}

/* `inside` is what stands between "${" and "}". Returns 1 if it has added the value, and 0 if the
 * reference is to stay as it is. */
static int fill_reference(const struct translation *to, const char *field, const char *inside,
                          struct buf *text)
{
    bool explicit = strncmp(inside, "env:", strlen("env:")) == 0;
    const char *start = inside + (explicit ? strlen("env:") : 0);
    scoped_free char *name = xmemdup(start, strspn(start, NAME_CHARACTERS));
    const char *rest = start + strlen(name);
    const char *fallback = strncmp(rest, ":-", 2) == 0 ? rest + 2 : NULL;
    const char *value = env_get(strcmp(name, "userHome") == 0 ? "HOME" : name);
    /* A shell, or a program such as mcp-remote, fills its arguments in from its own variables. */
    bool may_be_its_own = !explicit && strcmp(field, "args") == 0;

    if (strcmp(name, "workspaceFolder") == 0 || (strcmp(name, "input") == 0 && *rest && !fallback))
        return error_field(to->err, "invalid_field", to->path, field,
                           "only an editor can fill in ${%.100s}; write the value, or ${VARIABLE}",
                           inside);
    if (!*name || (*rest && !fallback) || (may_be_its_own && json_get(to->env, name).text))
        return 0;
    if (!value && !fallback)
        return may_be_its_own ? 0
                              : error_field(to->err, "invalid_field", to->path, field,
                                            "the environment variable %.100s is not set", name);
    if (value && secrets_named_like_one(name))
        secrets_add(to->secrets, value);
    buf_puts(text, value ? value : fallback);
    return 1;
}

/* Numbers and booleans become text, as clients pass them on. */
static int put_filled(const struct translation *to, const char *field, struct json value)
{
    scoped_free char *given = json_strdup(value);
    scoped_buf struct buf text = {0};
    const char *at = given;

    if (!given) {
        if (json_type(value) == JSON_NUMBER || json_type(value) == JSON_BOOL)
            json_put_text(to->out, NULL, value.text, value.len);
        else
            json_put(to->out, NULL, value);
        return 0;
    }
    for (const char *open, *close; (open = strstr(at, "${")) && (close = strchr(open, '}'));
         at = close + 1) {
        scoped_free char *inside = xmemdup(open + 2, (size_t)(close - open - 2));
        buf_add(&text, at, (size_t)(open - at));
        int filled = fill_reference(to, field, inside, &text);
        if (filled < 0)
            return -1;
        if (!filled)
            buf_add(&text, open, (size_t)(close + 1 - open));
    }
    buf_puts(&text, at);
    json_put_buf(to->out, NULL, &text);
    return 0;
}

/* Leaves out the first `skip` items. */
static int put_arguments(const struct translation *to, struct json words, int skip)
{
    json_open(to->out, "args", '[');
    json_each (word, words)
        if (skip-- <= 0 && put_filled(to, "args", word) < 0)
            return -1;
    json_close(to->out, ']');
    return 0;
}

static int put_named_values(const struct translation *to, const char *field, struct json values)
{
    json_open(to->out, field, '{');
    json_each_member (name, value, values) {
        json_put_key(to->out, name);
        if (put_filled(to, field, value) < 0)
            return -1;
    }
    json_close(to->out, '}');
    return 0;
}

static int put_text(const struct translation *to, const char *field, struct json value)
{
    scoped_buf struct buf key = {0};

    json_put_str(&key, NULL, field);
    json_put_key(to->out, json_of(&key));
    return put_filled(to, field, value);
}

/* Whether there is a "url" decides the transport, so the type need only be one that we speak. */
static int check_type(const struct translation *to, struct json type)
{
    if (choice_index(type, FIELDS("stdio", "local", "http", "remote", "streamable-http",
                                  "streamable_http", "streamableHttp")) >= 0)
        return 0;
    return error_field(to->err, "invalid_field", to->path, "type", "%s",
                       json_is(type, "sse")
                           ? "the old SSE transport is not supported; give \"http\" and the "
                             "server's streamable HTTP address, which often ends in /mcp"
                           : "expected \"stdio\" or \"http\"");
}

static int put_field(const struct translation *to, const char *field, struct json value)
{
    enum json_type type = json_type(value);

    for (size_t i = 0; i < countof(synonyms); i++)
        if (strcmp(field, synonyms[i][0]) == 0)
            field = synonyms[i][1];
    if (type == JSON_NULL || text_is_among(field, ignored) ||
        (strcmp(field, "tools") == 0 && json_is(json_at(value, 0), "*")))
        return 0;
    if (strcmp(field, "type") == 0)
        return check_type(to, value);
    if (strcmp(field, "command") == 0 && json_at(value, 0).text)
        return put_text(to, field, json_at(value, 0)) < 0 ? -1 : put_arguments(to, value, 1);
    if (strcmp(field, "args") == 0 && type == JSON_ARRAY)
        return json_count(value) ? put_arguments(to, value, 0) : 0;
    if (text_is_among(field, FIELDS("env", "headers", "list_headers")) && type == JSON_OBJECT)
        return json_count(value) ? put_named_values(to, field, value) : 0;
    if (text_is_among(field, FIELDS("command", "cwd", "url")) && type == JSON_STRING)
        return put_text(to, field, value);
    if (strcmp(field, "timeout") == 0 && type == JSON_NUMBER) {
        double number = json_double(value, 0);
        json_put_double(to->out, "timeout_seconds",
                        number >= FEWEST_MILLISECONDS ? number / 1000 : number);
    } else {
        json_put(to->out, field, value);
    }
    return 0;
}

int mcp_entry_translate(struct buf *out, struct json entry, const char *path,
                        struct secrets *secrets, struct error *err)
{
    struct json env = json_get(entry, json_get(entry, "env").text ? "env" : "environment");
    const struct translation to = {out, path, env, secrets, err};

    if (json_type(entry) != JSON_OBJECT)
        return error_field(err, "invalid_field", path, NULL, "expected an object");
    json_open(out, NULL, '{');
    json_each_member (key, value, entry) {
        scoped_free char *field = json_strdup(key);
        if (put_field(&to, field, value) < 0)
            return -1;
    }
    json_close(out, '}');
    return 0;
}
