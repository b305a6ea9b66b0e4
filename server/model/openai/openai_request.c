#include "server/model/openai/openai_request.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/model/echo.h"
#include "server/model/history.h"
#include "server/model/tool_offer.h"

/* What Gemini takes in place of a signature, for a call that another model made. */
#define UNSIGNED_CALL "{\"google\":{\"thought_signature\":\"skip_thought_signature_validator\"}}"

bool openai_marks_cache(const struct model *model)
{
    return model->quirks & QUIRK_CACHE_NEEDS_MARKS && model->quirks & QUIRK_CACHE_ON_REQUEST;
}

/* `marker`, unless absent, ends a cached prefix. */
static void put_content(struct buf *out, struct json message, struct json marker)
{
    struct json content = json_get(message, "content"), images = json_get(message, "images");

    if (!json_at(images, 0).text && !(marker.text && json_has_text(content))) {
        json_put(out, "content", json_present(content) ? content : JSON_LITERAL("\"\""));
        return;
    }
    json_open(out, "content", '[');
    if (json_has_text(content)) {
        json_open(out, NULL, '{');
        json_put_str(out, "type", "text");
        json_put(out, "text", content);
        json_put_optional(out, "cache_control", marker);
        json_close(out, '}');
    }
    json_each (url, images) {
        json_open(out, NULL, '{');
        json_put_str(out, "type", "image_url");
        json_open(out, "image_url", '{');
        json_put(out, "url", url);
        json_close(out, '}');
        json_close(out, '}');
    }
    json_close(out, ']');
}

static void put_call(struct buf *out, struct json call, struct json extra, struct call_ids *ids)
{
    scoped_buf struct buf scratch = {0};
    struct json arguments = history_arguments(call, &scratch);

    json_open(out, NULL, '{');
    json_put_str(out, "id", call_ids_assign(ids, json_get(call, "id")));
    json_put_str(out, "type", "function");
    json_open(out, "function", '{');
    tool_put_name(out, json_get(call, "name"));
    json_put_text(out, "arguments", arguments.text, arguments.len);
    json_close(out, '}');
    if (json_present(extra))
        json_put(out, "extra_content", extra);
    json_close(out, '}');
}

static void put_calls(const struct model *model, struct buf *out, struct json message,
                      struct json echo, struct call_ids *ids)
{
    struct json extras = json_get(echo, "extra_content"), extra = {0};
    bool first = true;

    json_put_optional(out, "reasoning_content", json_get(echo, "reasoning_content"));
    json_put_optional(out, "reasoning_details", json_get(echo, "reasoning_details"));
    json_put_optional(out, "thinking_blocks", json_get(echo, "thinking_blocks"));
    json_open(out, "tool_calls", '[');
    json_each (call, json_get(message, "tool_calls")) {
        if (!json_next(extras, NULL, &extra))
            extras = extra = (struct json){0};
        bool lacking = first && model->quirks & QUIRK_SIGNED_CALLS && !json_present(extra);
        put_call(out, call, lacking ? JSON_LITERAL(UNSIGNED_CALL) : extra, ids);
        first = false;
    }
    json_close(out, ']');
}

/* The cache is marked where anthropic_request.c marks it. */
static bool ends_prefix(struct json messages, struct json message, size_t replies_left)
{
    struct json next = message;

    if (!json_next(messages, NULL, &next))
        return true;
    return replies_left == 1 && json_is(json_get(next, "role"), "assistant");
}

static void put_messages(const struct model *model, const struct prompt *prompt, struct buf *out)
{
    scoped_call_ids struct call_ids ids = {model->quirks};
    struct echo_walk echoes = echo_walk_begin(model, prompt);
    struct json messages = prompt->messages;
    struct json marker = json_get(json_of(&model->parameters), "cache_control");
    bool marks = openai_marks_cache(model) && json_type(marker) == JSON_OBJECT, after_tool = false;
    size_t replies_left = 0;

    if (marks)
        json_each (message, messages)
            replies_left += json_is(json_get(message, "role"), "assistant");
    json_open(out, "messages", '[');
    json_each (message, messages) {
        struct json role = json_get(message, "role"), echo = echo_walk_next(&echoes, message);
        bool has_calls = json_at(json_get(message, "tool_calls"), 0).text;
        bool marked = marks && (echoes.at == 1 || ends_prefix(messages, message, replies_left));
        replies_left -= marks && json_is(role, "assistant");
        if (after_tool && json_is(role, "user") && model->quirks & QUIRK_STRICT_TURNS)
            json_put(out, NULL, JSON_LITERAL("{\"role\":\"assistant\",\"content\":\"Noted.\"}"));
        after_tool = json_is(role, "tool");
        json_open(out, NULL, '{');
        json_put(out, "role", role);
        if (has_calls && !json_has_text(json_get(message, "content")))
            json_put_null(out, "content");
        else
            put_content(out, message, marked ? marker : (struct json){0});
        if (has_calls)
            put_calls(model, out, message, echo, &ids);
        if (json_is(role, "tool"))
            json_put_str(out, "tool_call_id",
                         call_ids_find(&ids, json_get(message, "tool_call_id")));
        json_close(out, '}');
    }
    json_close(out, ']');
}

static void put_tools(struct buf *out, struct json tools)
{
    json_open(out, "tools", '[');
    json_each (tool, tools) {
        json_open(out, NULL, '{');
        json_put_str(out, "type", "function");
        json_open(out, "function", '{');
        tool_put_members(out, tool, "parameters");
        json_close(out, '}');
        json_close(out, '}');
    }
    json_close(out, ']');
}

/* Strict mode refuses a schema with an open object or an optional member. */
static bool suits_strict_mode(struct json schema)
{
    struct json properties = json_get(schema, "properties");

    json_each_member (key, property, properties)
        if (choice_index(json_get(property, "type"),
                         FIELDS("string", "number", "integer", "boolean")) < 0)
            return false;
    return json_same(json_get(schema, "additionalProperties"), JSON_LITERAL("false")) &&
           json_count(json_get(schema, "required")) == json_count(properties);
}

void openai_put_reply_schema(struct buf *out, struct json schema)
{
    json_put_str(out, "name", "reply");
    json_put_bool(out, "strict", suits_strict_mode(schema));
    json_put(out, "schema", schema);
}

static void put_response_format(struct buf *out, struct json schema)
{
    json_open(out, "response_format", '{');
    json_put_str(out, "type", "json_schema");
    json_open(out, "json_schema", '{');
    openai_put_reply_schema(out, schema);
    json_close(out, '}');
    json_close(out, '}');
}

void openai_write_request(const struct model *model, const struct prompt *prompt, struct buf *body)
{
    const char *apart[6] = {"response_format"}, **more = apart + 1;

    if (!prompt->tools.text) {
        *more++ = "tool_choice";
        *more++ = "parallel_tool_calls";
    }
    if (openai_marks_cache(model))
        *more++ = "cache_control";
    if (prompt->stop.text)
        *more = "stop";
    json_open(body, NULL, '{');
    if (model->id)
        json_put_str(body, "model", model->id);
    json_put_members(body, json_of(&model->parameters), apart);
    json_put_optional(body, "stop", prompt->stop);
    if (prompt->reply_schema.text)
        put_response_format(body, prompt->reply_schema);
    else
        json_put_optional(body, "response_format",
                          json_get(json_of(&model->parameters), "response_format"));
    if (prompt->tools.text)
        put_tools(body, prompt->tools);
    put_messages(model, prompt, body);
    json_close(body, '}');
}
