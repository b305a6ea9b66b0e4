#include "server/model/anthropic/anthropic_request.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/model/echo.h"
#include "server/model/history.h"
#include "server/model/presets.h"
#include "server/model/tool_offer.h"

#include <string.h>

/* Messages become turns of blocks, and neighbours of one role share a turn. */
struct writer {
    struct echo_walk echoes;
    struct buf *out;
    struct call_ids ids;
    struct json marker; /* For the prompt cache; absent if that is off. */
    bool native;        /* Without tools, past calls and results are told as text. */
    const char *role;   /* Of the open turn, or NULL. */
    size_t blocks;
};

static void open_block(struct writer *writer, const char *type)
{
    writer->blocks++;
    json_open(writer->out, NULL, '{');
    json_put_str(writer->out, "type", type);
}

/* Reopens the block just written, to end a cached prefix there. */
static void mark(struct writer *writer)
{
    if (!json_present(writer->marker) || !writer->blocks)
        return;
    buf_truncate(writer->out, writer->out->len - 1);
    json_put(writer->out, "cache_control", writer->marker);
    json_close(writer->out, '}');
}

/* A blank block is refused. */
static void put_text(struct writer *writer, const char *text, size_t len)
{
    if (strspn(text, " \t\r\n\f\v") >= len)
        return;
    open_block(writer, "text");
    json_put_text(writer->out, "text", text, len);
    json_close(writer->out, '}');
}

static void put_content(struct writer *writer, const char *prefix, struct json string)
{
    scoped_buf struct buf text = {0};

    buf_puts(&text, prefix);
    json_decode(string, &text);
    put_text(writer, buf_str(&text), text.len);
}

static void put_image(struct writer *writer, struct json string)
{
    scoped_free char *url = json_strdup(string);
    const char *comma = url && strncmp(url, "data:", 5) == 0 ? strchr(url, ',') : NULL;

    if (!comma)
        return;
    open_block(writer, "image");
    json_open(writer->out, "source", '{');
    json_put_str(writer->out, "type", "base64");
    json_put_text(writer->out, "media_type", url + 5, strcspn(url + 5, ";,"));
    json_put_str(writer->out, "data", comma + 1);
    json_close(writer->out, '}');
    json_close(writer->out, '}');
}

static void put_call(struct writer *writer, struct json call)
{
    scoped_buf struct buf scratch = {0};

    if (!writer->native) {
        scoped_free char *name = json_strdup(json_get(call, "name"));
        buf_printf(&scratch, "Called %s with ", name ? name : "");
        put_content(writer, scratch.data, json_get(call, "arguments"));
        return;
    }
    open_block(writer, "tool_use");
    json_put_str(writer->out, "id", call_ids_assign(&writer->ids, json_get(call, "id")));
    tool_put_name(writer->out, json_get(call, "name"));
    json_put(writer->out, "input", history_arguments(call, &scratch));
    json_close(writer->out, '}');
}

static void put_result(struct writer *writer, struct json message)
{
    struct json content = json_get(message, "content");

    if (!writer->native) {
        put_content(writer, "Result: ", content);
        return;
    }
    open_block(writer, "tool_result");
    json_put_str(writer->out, "tool_use_id",
                 call_ids_find(&writer->ids, json_get(message, "tool_call_id")));
    if (json_has_text(content))
        json_put(writer->out, "content", content);
    json_close(writer->out, '}');
}

/* The echo has the reply's blocks in order: thinking whole, and places for text and calls. */
static void put_assistant(struct writer *writer, struct json message, struct json echo)
{
    struct json calls = json_get(message, "tool_calls"), call = {0};
    bool has_call = json_next(calls, NULL, &call);
    scoped_buf struct buf text = {0};
    size_t at = 0;

    json_decode(json_get(message, "content"), &text);
    json_each (block, json_get(echo, "blocks")) {
        struct json type = json_get(block, "type");
        if (json_is(type, "text")) {
            size_t len = (size_t)json_int(json_get(block, "bytes"), 0);
            len = len < text.len - at ? len : text.len - at;
            put_text(writer, buf_str(&text) + at, len);
            at += len;
        } else if (json_is(type, "tool_use") && has_call) {
            put_call(writer, call);
            has_call = json_next(calls, NULL, &call);
        } else if (choice_index(type, FIELDS("thinking", "redacted_thinking")) >= 0) {
            json_put(writer->out, NULL, block);
        }
    }
    put_text(writer, buf_str(&text) + at, text.len - at);
    for (; has_call; has_call = json_next(calls, NULL, &call))
        put_call(writer, call);
}

static void close_turn(struct writer *writer, bool marked)
{
    if (!writer->role)
        return;
    if (!writer->blocks)
        put_content(writer, "(empty)", (struct json){0});
    if (marked && strcmp(writer->role, "user") == 0)
        mark(writer);
    json_close(writer->out, ']');
    json_close(writer->out, '}');
}

/* The end is marked for the next request to read. So is the end of the request before, because
 * the cache looks back only a few blocks from a marker. */
static void put_messages(struct writer *writer, struct json messages)
{
    size_t replies_left = 0;

    json_each (message, messages)
        replies_left += json_is(json_get(message, "role"), "assistant");
    json_open(writer->out, "messages", '[');
    json_each (message, messages) {
        struct json from = json_get(message, "role");
        struct json echo = echo_walk_next(&writer->echoes, message);
        bool assistant = json_is(from, "assistant");
        const char *role = assistant ? "assistant" : "user";
        if (json_is(from, "system") && !writer->role)
            continue;
        if (!writer->role || strcmp(role, writer->role) != 0) {
            close_turn(writer, replies_left == 1);
            writer->role = role;
            writer->blocks = 0;
            json_open(writer->out, NULL, '{');
            json_put_str(writer->out, "role", role);
            json_open(writer->out, "content", '[');
        }
        replies_left -= assistant;
        if (assistant)
            put_assistant(writer, message, echo);
        else if (json_is(from, "tool"))
            put_result(writer, message);
        else
            put_content(writer, "", json_get(message, "content"));
        json_each (url, json_get(message, "images"))
            put_image(writer, url);
    }
    close_turn(writer, true);
    json_close(writer->out, ']');
}

static void put_system(struct writer *writer, struct json messages)
{
    size_t start = writer->out->len;

    json_open(writer->out, "system", '[');
    json_each (message, messages) {
        if (!json_is(json_get(message, "role"), "system"))
            break;
        put_content(writer, "", json_get(message, "content"));
    }
    mark(writer);
    json_close(writer->out, ']');
    if (!writer->blocks)
        buf_truncate(writer->out, start);
}

static void put_output_config(struct buf *out, struct json configured, struct json schema)
{
    if (!schema.text) {
        json_put_optional(out, "output_config", configured);
        return;
    }
    json_open(out, "output_config", '{');
    json_put_members(out, configured, FIELDS("format"));
    json_open(out, "format", '{');
    json_put_str(out, "type", "json_schema");
    json_put(out, "schema", schema);
    json_close(out, '}');
    json_close(out, '}');
}

static void put_parameters(const struct model *model, const struct prompt *prompt, struct buf *out)
{
    const char *apart[7] = {"cache_control", "output_config"}, **more = apart + 2;
    const char *version = model->preset->body_version;
    struct json parameters = json_of(&model->parameters);

    if (!version)
        json_put_str(out, "model", model->id);
    else if (!json_get(parameters, "anthropic_version").text)
        json_put_str(out, "anthropic_version", version);
    if (!prompt->tools.text)
        *more++ = "tool_choice";
    if (prompt->without_thinking)
        *more++ = "thinking";
    if (prompt->max_tokens) {
        json_put_int(out, "max_tokens", prompt->max_tokens);
        *more++ = "max_tokens";
    }
    if (prompt->stop.text) {
        json_put(out, "stop_sequences", prompt->stop);
        *more = "stop_sequences";
    }
    json_put_members(out, parameters, apart);
}

void anthropic_write_request(const struct model *model, const struct prompt *prompt,
                             struct buf *body)
{
    struct json parameters = json_of(&model->parameters);
    struct writer writer = {
        .echoes = echo_walk_begin(model, prompt),
        .out = body,
        .ids.quirks = model->quirks,
        .marker = json_get(parameters, "cache_control"),
        .native = prompt->tools.text,
    };

    if (json_type(writer.marker) != JSON_OBJECT)
        writer.marker = (struct json){0};
    json_open(body, NULL, '{');
    put_parameters(model, prompt, body);
    put_output_config(body, json_get(parameters, "output_config"), prompt->reply_schema);
    if (writer.native) {
        json_open(body, "tools", '[');
        json_each (tool, prompt->tools) {
            json_open(body, NULL, '{');
            tool_put_members(body, tool, "input_schema");
            json_close(body, '}');
        }
        json_close(body, ']');
    }
    put_system(&writer, prompt->messages);
    put_messages(&writer, prompt->messages);
    json_close(body, '}');
    call_ids_free(&writer.ids);
}
