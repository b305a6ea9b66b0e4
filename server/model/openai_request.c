#include "server/model/openai_request.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/model/history.h"

/* What Gemini takes in place of a signature, for a call that another model made. */
#define UNSIGNED_CALL "{\"google\":{\"thought_signature\":\"skip_thought_signature_validator\"}}"

static void put_content(struct buf *out, struct json message)
{
    struct json content = json_get(message, "content"), images = json_get(message, "images");

    if (!json_at(images, 0).text) {
        json_put(out, "content", json_present(content) ? content : JSON_LITERAL("\"\""));
        return;
    }
    json_open(out, "content", '[');
    if (json_has_text(content)) {
        json_open(out, NULL, '{');
        json_put_str(out, "type", "text");
        json_put(out, "text", content);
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
    history_put_name(out, call);
    json_put_text(out, "arguments", arguments.text, arguments.len);
    json_close(out, '}');
    if (json_present(extra))
        json_put(out, "extra_content", extra);
    json_close(out, '}');
}

static void put_calls(const struct model *model, struct buf *out, struct json message,
                      struct call_ids *ids)
{
    struct json echo = history_echo(model, message), extra = {0};
    bool first = true;

    /* Many vendors share this format, and none takes another's signatures. */
    if (!json_is(json_get(echo, "model"), model->id ? model->id : ""))
        echo = (struct json){0};
    struct json extras = json_get(echo, "extra_content");
    json_put_optional(out, "reasoning_content", json_get(echo, "reasoning_content"));
    json_put_optional(out, "reasoning_details", json_get(echo, "reasoning_details"));
    json_open(out, "tool_calls", '[');
    json_each (call, json_get(message, "tool_calls")) {
        if (!json_next(extras, NULL, &extra))
            extras = extra = (struct json){0};
        bool lacking = first && model->signs_calls && !json_present(extra);
        put_call(out, call, lacking ? JSON_LITERAL(UNSIGNED_CALL) : extra, ids);
        first = false;
    }
    json_close(out, ']');
}

static void put_messages(const struct model *model, struct buf *out, struct json messages)
{
    scoped_call_ids struct call_ids ids = {0};

    json_open(out, "messages", '[');
    json_each (message, messages) {
        struct json role = json_get(message, "role");
        bool has_calls = json_at(json_get(message, "tool_calls"), 0).text;
        json_open(out, NULL, '{');
        json_put(out, "role", role);
        if (has_calls && !json_has_text(json_get(message, "content")))
            json_put_null(out, "content");
        else
            put_content(out, message);
        if (has_calls)
            put_calls(model, out, message, &ids);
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

static void put_response_format(struct buf *out, struct json schema)
{
    json_open(out, "response_format", '{');
    json_put_str(out, "type", "json_schema");
    json_open(out, "json_schema", '{');
    json_put_str(out, "name", "reply");
    json_put_bool(out, "strict", suits_strict_mode(schema));
    json_put(out, "schema", schema);
    json_close(out, '}');
    json_close(out, '}');
}

void openai_write_request(const struct model *model, const struct prompt *prompt, struct buf *body)
{
    json_open(body, NULL, '{');
    if (model->id)
        json_put_str(body, "model", model->id);
    json_put_members(body, json_of(&model->parameters),
                     prompt->tools.text
                         ? FIELDS("response_format")
                         : FIELDS("response_format", "tool_choice", "parallel_tool_calls"));
    if (prompt->reply_schema.text)
        put_response_format(body, prompt->reply_schema);
    else
        json_put_optional(body, "response_format",
                          json_get(json_of(&model->parameters), "response_format"));
    if (prompt->tools.text)
        put_tools(body, prompt->tools);
    put_messages(model, body, prompt->messages);
    json_close(body, '}');
}
