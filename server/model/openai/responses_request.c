#include "server/model/openai/responses_request.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/model/echo.h"
#include "server/model/history.h"
#include "server/model/openai/openai_request.h"
#include "server/model/tool_offer.h"

static struct json content_of(struct json message)
{
    struct json content = json_get(message, "content");

    return json_present(content) ? content : JSON_LITERAL("\"\"");
}

static void put_plain(struct buf *out, struct json message)
{
    struct json images = json_get(message, "images");

    json_open(out, NULL, '{');
    json_put(out, "role", json_get(message, "role"));
    if (!json_at(images, 0).text) {
        json_put(out, "content", content_of(message));
        json_close(out, '}');
        return;
    }
    json_open(out, "content", '[');
    json_open(out, NULL, '{');
    json_put_str(out, "type", "input_text");
    json_put(out, "text", content_of(message));
    json_close(out, '}');
    json_each (url, images) {
        json_open(out, NULL, '{');
        json_put_str(out, "type", "input_image");
        json_put(out, "image_url", url);
        json_put_str(out, "detail", "auto");
        json_close(out, '}');
    }
    json_close(out, ']');
    json_close(out, '}');
}

/* `place` has the id, which ties an item to the reasoning before it. */
static void put_said(struct buf *out, struct json message, struct json place)
{
    json_open(out, NULL, '{');
    json_put_members(out, place, NULL);
    json_put_str(out, "role", "assistant");
    json_put_str(out, "status", "completed");
    json_open(out, "content", '[');
    json_open(out, NULL, '{');
    json_put_str(out, "type", "output_text");
    json_put(out, "text", content_of(message));
    json_put(out, "annotations", JSON_LITERAL("[]"));
    json_close(out, '}');
    json_close(out, ']');
    json_close(out, '}');
}

static void put_call(struct buf *out, struct json call, struct json place, struct call_ids *ids)
{
    scoped_buf struct buf scratch = {0};
    struct json arguments = history_arguments(call, &scratch);

    json_open(out, NULL, '{');
    json_put_str(out, "type", "function_call");
    json_put_optional(out, "id", json_get(place, "id"));
    json_put_str(out, "call_id", call_ids_assign(ids, json_get(call, "id")));
    tool_put_name(out, json_get(call, "name"));
    json_put_text(out, "arguments", arguments.text, arguments.len);
    json_close(out, '}');
}

/* The echo has the reply's items in order: reasoning whole, and places for the text and calls.
 * Reasoning is refused unless what it led to follows. */
static void put_assistant(struct buf *out, struct json message, struct json echo,
                          struct call_ids *ids)
{
    struct json items = json_get(echo, "items"), calls = json_get(message, "tool_calls");
    struct json call = {0};
    bool has_call = json_next(calls, NULL, &call), has_place = false;

    json_each (item, items)
        has_place |= json_is(json_get(item, "type"), "message");
    if (!has_place && (!has_call || json_has_text(json_get(message, "content"))))
        put_plain(out, message);
    size_t followed = out->len;
    json_each (item, items) {
        struct json type = json_get(item, "type");
        if (json_is(type, "reasoning")) {
            json_put(out, NULL, item);
        } else if (json_is(type, "message")) {
            put_said(out, message, item);
            followed = out->len;
        } else if (has_call) {
            put_call(out, call, item, ids);
            has_call = json_next(calls, NULL, &call);
            followed = out->len;
        }
    }
    buf_truncate(out, followed);
    for (; has_call; has_call = json_next(calls, NULL, &call))
        put_call(out, call, (struct json){0}, ids);
}

static void put_input(const struct model *model, const struct prompt *prompt, struct buf *out)
{
    scoped_call_ids struct call_ids ids = {model->quirks};
    struct echo_walk echoes = echo_walk_begin(model, prompt);

    json_open(out, "input", '[');
    json_each (message, prompt->messages) {
        struct json role = json_get(message, "role"), echo = echo_walk_next(&echoes, message);
        if (json_is(role, "assistant")) {
            put_assistant(out, message, echo, &ids);
        } else if (json_is(role, "tool")) {
            json_open(out, NULL, '{');
            json_put_str(out, "type", "function_call_output");
            json_put_str(out, "call_id", call_ids_find(&ids, json_get(message, "tool_call_id")));
            json_put(out, "output", content_of(message));
            json_close(out, '}');
        } else {
            put_plain(out, message);
        }
    }
    json_close(out, ']');
}

static void put_text_config(struct buf *out, struct json configured, struct json schema)
{
    if (!schema.text) {
        json_put_optional(out, "text", configured);
        return;
    }
    json_open(out, "text", '{');
    json_put_members(out, configured, FIELDS("format"));
    json_open(out, "format", '{');
    json_put_str(out, "type", "json_schema");
    openai_put_reply_schema(out, schema);
    json_close(out, '}');
    json_close(out, '}');
}

void responses_write_request(const struct model *model, const struct prompt *prompt,
                             struct buf *body)
{
    struct json parameters = json_of(&model->parameters);

    json_open(body, NULL, '{');
    if (model->id)
        json_put_str(body, "model", model->id);
    json_put_members(body, parameters,
                     prompt->tools.text
                         ? FIELDS("input", "text")
                         : FIELDS("input", "text", "tool_choice", "parallel_tool_calls"));
    put_text_config(body, json_get(parameters, "text"), prompt->reply_schema);
    if (prompt->tools.text) {
        json_open(body, "tools", '[');
        json_each (tool, prompt->tools) {
            json_open(body, NULL, '{');
            json_put_str(body, "type", "function");
            tool_put_members(body, tool, "parameters");
            /* Else the model is made to fill in every optional parameter. */
            json_put_bool(body, "strict", false);
            json_close(body, '}');
        }
        json_close(body, ']');
    }
    put_input(model, prompt, body);
    json_close(body, '}');
}
