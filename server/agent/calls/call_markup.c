#include "server/agent/calls/call_markup.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/agent/calls/coerce.h"
#include "server/agent/calls/literal.h"
#include "server/agent/markup.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#define MAX_TAG 600
#define MAX_ARGUMENTS 256
#define WIDE_BAR "｜"
#define WIDE_SPACE "▁"

static const char *const call_openers[] = {
    "tool_call",
    "tool_calls",
    "toolcall",
    "tool-call",
    "tool_use",
    "tool_code",
    "tool_request",
    "use_tool",
    "use_mcp_tool",
    "function_call",
    "function_calls",
    "functioncall",
    "invoke",
    "python_tag",
    "python_start",
    "start_action",
    "action_start",
    "tools_prefix",
    "tool_call_begin",
    "tool_calls_begin",
    "tool_call_start",
    "longcat_tool_call",
    "start_function_call",
    "tool_calls_section_begin",
    NULL,
};

static const char *skip(const char *at, const char *text)
{
    return strncmp(at, text, strlen(text)) == 0 ? at + strlen(text) : at;
}

static bool is_name_byte(char byte)
{
    return isalnum((unsigned char)byte) || byte == '_' || byte == '-';
}

const char *call_name_read(const char *at, char name[CALL_NAME_SIZE])
{
    size_t len = 0;

    for (const char *const *prefix = FIELDS("functions.", "default_api.", "tools."); *prefix;
         prefix++)
        at = skip(at, *prefix);
    while (len < CALL_NAME_SIZE - 1 && is_name_byte(*at))
        name[len++] = *at++;
    name[len] = '\0';
    return at;
}

static const char *read_tag_name(const char *at, struct tag *tag)
{
    for (size_t len = 0, read = 0; read < CALL_NAME_SIZE - 1; read++) {
        const char *past_bar = skip(skip(at, "|"), WIDE_BAR);
        if (past_bar > at) {
            tag->is_token = true;
            len = is_name_byte(*past_bar) ? 0 : len;
            at = past_bar;
        } else if (*at == ':' && len && isalpha((unsigned char)at[1])) {
            len = 0;
            at++;
        } else if (is_name_byte(*at)) {
            tag->name[len++] = *at++;
        } else if (skip(at, WIDE_SPACE) > at) {
            tag->name[len++] = '_';
            at = skip(at, WIDE_SPACE);
        } else {
            break;
        }
        tag->name[len] = '\0';
    }
    return at;
}

/* Gives the end of the attribute at `at`, or NULL. */
static const char *read_attribute(const char *at, char name[CALL_NAME_SIZE], struct buf *value)
{
    const char *name_end = call_name_read(skip_space(at), name), *open = name_end + 1;

    if (!*name || *name_end != '=' || (*open != '"' && *open != '\''))
        return NULL;
    const char *close = memchr(open + 1, *open, strnlen(open + 1, MAX_TAG));
    buf_truncate(value, 0);
    if (close)
        buf_add(value, open + 1, (size_t)(close - open - 1));
    return close ? close + 1 : NULL;
}

bool tag_read(const char *at, struct tag *tag)
{
    scoped_buf struct buf value = {0};
    char name[CALL_NAME_SIZE];
    const char *start = at;

    if (*at != '<' && *at != '[')
        return false;
    *tag = (struct tag){.closing = at[1] == '/'};
    at = tag->attributes = read_tag_name(at + 1 + tag->closing, tag);
    if (*start == '[') {
        tag->is_token = true;
        tag->end = at + 1;
        return *at == ']' && strspn(tag->name, "ABCDEFGHIJKLMNOPQRSTUVWXYZ_") >= strlen("ARGS");
    }
    if (*at == '=') {
        at += 1 + (at[1] == '"');
        at = call_name_read(at, tag->label);
        at += *at == '"';
        /* Llama often goes straight on to the arguments. */
        tag->end = at + (*at == '>');
        return *tag->name;
    }
    for (const char *end; at - start < MAX_TAG && (end = read_attribute(at, name, &value));
         at = end)
        if (strcmp(name, "name") == 0)
            call_name_read(buf_str(&value), tag->label);
    at = skip_blanks(at);
    tag->empty = *at == '/';
    tag->end = at + tag->empty + 1;
    /* Gemma closes <|name> with <name|>. */
    tag->closing |= tag->is_token && is_name_byte(start[1]);
    return *tag->name && at[tag->empty] == '>';
}

bool tag_is(const struct tag *tag, const char *const *names)
{
    while (*names && strcasecmp(tag->name, *names) != 0)
        names++;
    return *names;
}

bool tag_opens_call(const struct tag *tag)
{
    return !tag->closing &&
           (tag_is(tag, call_openers) || (*tag->label && tag_is(tag, FIELDS("function", "tool"))));
}

bool tag_closes_call(const struct tag *tag)
{
    if (tag->is_token && strcasestr(tag->name, "end"))
        return true;
    return tag->closing && (tag_is(tag, call_openers) || tag_is(tag, FIELDS("function", "tool")));
}

/* Copies the text of the element that `opener` opens. Gives the element's end, or NULL. */
static const char *read_content(const struct tag *opener, struct buf *text)
{
    const char *start = opener->end, *at = start, *end = NULL;
    struct tag tag;

    buf_truncate(text, 0);
    for (; !end && !opener->empty; at++) {
        if (!(at = strchr(at, '<')))
            return NULL;
        if (!tag_read(at, &tag))
            continue;
        bool same = strcmp(tag.name, opener->name) == 0;
        if (same && tag.closing)
            end = tag.end;
        else if (*opener->label && ((same && *tag.label) || tag_closes_call(&tag)))
            end = at; /* The closer was forgotten. */
    }
    if (!end)
        return start;
    at--;
    /* One line end on each side is layout. */
    start = skip(start, start < at ? "\n" : "");
    at -= at > start && at[-1] == '\n';
    if (skip(start, "<![CDATA[") > start && at - start >= 12 && strncmp(at - 3, "]]>", 3) == 0) {
        start = skip(start, "<![CDATA[");
        at -= 3;
    }
    buf_add(text, start, (size_t)(at - start));
    return end;
}

/* <parameter=KEY>…, <parameter name="KEY">…, <arg_key>KEY</arg_key><arg_value>… or <KEY>… */
static const char *read_argument(struct tag tag, struct json schema, struct buf *out)
{
    scoped_buf struct buf text = {0};
    char name[CALL_NAME_SIZE];
    bool is_string = memmem(tag.attributes, (size_t)(tag.end - tag.attributes), "string=\"true\"",
                            strlen("string=\"true\""));
    const char *end = read_content(&tag, &text);

    call_name_read(*tag.label ? tag.label : tag.name, name);
    if (end && strstr(tag.name, "arg_key")) {
        call_name_read(skip_space(buf_str(&text)), name);
        end = tag_read(skip_space(end), &tag) && strstr(tag.name, "arg_value")
                  ? read_content(&tag, &text)
                  : NULL;
    }
    if (is_string)
        json_put_buf(out, name, &text);
    else
        coerce_put_text(out, schema, name, &text);
    return end;
}

/* Adds members to the object that is being written. */
static const char *read_members(const char *at, struct json schema, struct buf *out)
{
    struct json properties = json_get(schema, "properties");
    struct tag tag;

    for (int count = 0; at && count < MAX_ARGUMENTS; count++) {
        scoped_buf struct buf object = {0};
        const char *next = skip_space(at);
        if (*next == '{') {
            at = literal_read(&next, false, &object) ? next : NULL;
            json_put_members(out, json_of(&object), NULL);
        } else if (*next != '<' || !tag_read(next, &tag)) {
            return *next == '<' ? NULL : at;
        } else if (!*tag.label && !json_get(properties, tag.name).text &&
                   tag_is(&tag, FIELDS("parameters", "arguments", "args", "params", "input"))) {
            at = tag.end;
        } else if (tag.closing || tag_closes_call(&tag) || tag_opens_call(&tag)) {
            return at;
        } else {
            at = read_argument(tag, schema, out);
        }
    }
    return NULL;
}

const char *call_markup_read(const char *at, struct json schema, struct buf *out)
{
    json_open(out, NULL, '{');
    at = read_members(at, schema, out);
    json_close(out, '}');
    return at;
}

const char *call_markup_read_element(const struct tag *tag, struct json schema, struct buf *out)
{
    struct json properties = json_get(schema, "properties");
    scoped_buf struct buf text = {0};
    char name[CALL_NAME_SIZE];
    const char *at = tag->attributes, *body = skip_space(tag->end);
    struct json key = {0}, only = {0};

    json_open(out, NULL, '{');
    while ((at = read_attribute(at, name, &text)) && at < tag->end)
        coerce_put_text(out, schema, name, &text);
    if (tag->empty) {
        at = tag->end;
    } else if (*body == '<' || *body == '{') {
        struct tag closer;
        at = read_members(body, schema, out);
        at = at && tag_read(skip_space(at), &closer) && closer.closing ? closer.end : NULL;
    } else if (json_count(properties) == 1 && json_next(properties, &key, &only)) {
        at = read_content(tag, &text);
        coerce_put_text(out, schema, json_copy(key, name, sizeof(name)), &text);
    } else {
        at = NULL;
    }
    json_close(out, '}');
    return at;
}
