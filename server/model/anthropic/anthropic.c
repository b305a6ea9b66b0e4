/* Anthropic's Messages API. Its errors have one of the shapes that openai_error.c reads. */
#include "server/model/provider.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/model/anthropic/anthropic_request.h"
#include "server/model/openai/openai_error.h"
#include "server/model/wording.h"

#include <string.h>

/* Thinking, which newer models do unasked, counts against it. */
#define DEFAULT_MAX_TOKENS 64000

static void configure(struct model *model, struct json config)
{
    scoped_buf struct buf ours = {0};

    model->limit_is_ours = !json_present(json_get(config, "max_tokens")) &&
                           !json_present(json_get(json_get(config, "extra_body"), "max_tokens"));
    json_open(&ours, NULL, '{');
    json_put_bool(&ours, "stream", true);
    json_put_int(&ours, "max_tokens", json_int(json_get(config, "max_tokens"), DEFAULT_MAX_TOKENS));
    if (json_present(json_get(config, "temperature")))
        json_put(&ours, "temperature", json_get(config, "temperature"));
    /* A parameter, so that it can be set and rejected like one; it is sent on blocks. */
    json_put(&ours, "cache_control", JSON_LITERAL("{\"type\":\"ephemeral\"}"));
    json_close(&ours, '}');
    json_put_merged(&model->parameters, NULL, json_of(&ours), json_get(config, "extra_body"));
}

/* Counts are cumulative, and a later event may give only some of them. */
static void read_usage(struct json usage, struct answer *answer)
{
    int64_t fresh = answer->input_tokens - answer->cached_tokens - answer->cache_write_tokens;

    answer_read_count(usage, "input_tokens", &fresh);
    answer_read_count(usage, "output_tokens", &answer->output_tokens);
    if (fresh < 0)
        return;
    answer_read_count(usage, "cache_read_input_tokens", &answer->cached_tokens);
    answer_read_count(usage, "cache_creation_input_tokens", &answer->cache_write_tokens);
    answer_read_count(json_get(usage, "cache_creation"), "ephemeral_1h_input_tokens",
                      &answer->long_write_tokens);
    answer->input_tokens = fresh + answer->cached_tokens + answer->cache_write_tokens;
}

static void read_stop(struct json holder, struct answer *answer)
{
    wording_read_ending(json_get(holder, "stop_reason"), answer);
    if (answer->verdict == FAULT_REFUSAL)
        answer_add_refusal(answer, json_get(json_get(holder, "stop_details"), "explanation"));
}

/* A block's start and its deltas name their members alike. */
static void add_to_part(struct part *part, struct json piece, struct answer *answer)
{
    size_t text_before = answer->text.text.len, before = part->text.text.len + part->id.len;

    if (part->kind == PART_TEXT) {
        joined_add(&answer->text, json_get(piece, "text"));
        part->text_bytes += answer->text.text.len - text_before;
    } else if (part->kind == PART_CALL) {
        joined_add(&part->text, json_get(piece, "partial_json"));
    } else {
        joined_add(&part->text, json_get(piece, "thinking"));
        joined_add(&answer->reasoning, json_get(piece, "thinking"));
        json_decode(json_get(piece, "signature"), &part->id);
    }
    answer->part_bytes += part->text.text.len + part->id.len - before;
}

static void start_block(struct json block, int64_t index, struct answer *answer)
{
    static const enum part_kind kinds[] = {PART_TEXT, PART_CALL, PART_THINKING, PART_THINKING};
    int type = choice_index(json_get(block, "type"),
                            FIELDS("text", "tool_use", "thinking", "redacted_thinking"));
    struct part *part = type < 0 ? NULL : answer_add_part(answer, kinds[type], index);
    struct json input = json_get(block, "input");
    char label[PART_LABEL_SIZE];

    if (!part)
        return;
    if (part->kind == PART_CALL) {
        buf_puts(&part->id, json_copy(json_get(block, "id"), label, sizeof(label)));
        buf_puts(&part->name, json_copy(json_get(block, "name"), label, sizeof(label)));
        if (json_count(input))
            buf_add(&part->text.text, input.text, input.len);
    } else if (json_is(json_get(block, "type"), "redacted_thinking")) {
        json_minify(&part->extra, block);
    }
    answer->part_bytes += input.len + part->extra.len;
    add_to_part(part, block, answer);
}

static void read_message(struct json message, struct answer *answer)
{
    answer->started = true;
    read_usage(json_get(message, "usage"), answer);
    json_each (block, json_get(message, "content"))
        start_block(block, -1, answer);
}

static void end_answer(struct answer *answer)
{
    answer->ended = true;
    if (!answer->started)
        answer_fail(answer, FAULT_TRANSIENT, "the response holds no reply");
    else if (!answer->finish_reason)
        answer->finish_reason = "other";
}

static void read_event(const struct model *model, const struct sse_event *event,
                       struct answer *answer)
{
    struct json data;
    bool valid = answer_parse(event->data, event->len, &data);
    struct json type = json_get(data, "type"), delta = json_get(data, "delta");
    int64_t index = json_int(json_get(data, "index"), -1);

    if (strcmp(event->type, "error") == 0 || openai_is_error(data)) {
        openai_read_error(model, 200, data, event->data, answer);
    } else if (!valid && event->len && !answer->finish_reason) {
        answer_fail(answer, FAULT_TRANSIENT, "the stream holds an event that is not JSON");
    } else if (json_is(type, "message_start")) {
        read_message(json_get(data, "message"), answer);
    } else if (json_is(type, "content_block_start")) {
        start_block(json_get(data, "content_block"), index, answer);
    } else if (json_is(type, "content_block_delta")) {
        size_t at = answer->part_count;
        while (at && answer->parts[at - 1].index != index)
            at--;
        if (at)
            add_to_part(&answer->parts[at - 1], delta, answer);
    } else if (json_is(type, "message_delta")) {
        read_usage(json_get(data, "usage"), answer);
        read_stop(delta, answer);
    } else if (json_is(type, "message_stop")) {
        end_answer(answer);
    }
}

static void read_body(const struct model *model, int status, const struct buf *body,
                      struct answer *answer)
{
    struct json document;

    answer_parse(buf_str(body), body->len, &document);
    if (status / 100 != 2 || openai_is_error(document)) {
        openai_read_error(model, status, document, buf_str(body), answer);
    } else if (json_type(json_get(document, "content")) == JSON_ARRAY) {
        read_message(document, answer);
        read_stop(document, answer);
        end_answer(answer);
    } else {
        answer_fail_unread(answer, model, "a message", body);
    }
}

static void put_block(struct buf *echo, const struct part *part)
{
    if (part->extra.len) {
        json_put(echo, NULL, json_of(&part->extra));
        return;
    }
    /* Thinking that was cut off has no signature, and would be refused. */
    if (part->kind == PART_THINKING && !part->id.len)
        return;
    json_open(echo, NULL, '{');
    if (part->kind == PART_THINKING) {
        json_put_str(echo, "type", "thinking");
        json_put_buf(echo, "thinking", &part->text.text);
        json_put_buf(echo, "signature", &part->id);
    } else if (part->kind == PART_TEXT) {
        json_put_str(echo, "type", "text");
        json_put_int(echo, "bytes", (int64_t)part->text_bytes);
    } else {
        json_put_str(echo, "type", "tool_use");
    }
    json_close(echo, '}');
}

static bool write_echo(const struct answer *answer, struct buf *echo)
{
    bool thought = false;

    for (size_t i = 0; i < answer->part_count; i++)
        thought |= answer->parts[i].kind == PART_THINKING;
    if (!thought)
        return false;
    json_open(echo, "blocks", '[');
    for (size_t i = 0; i < answer->part_count; i++)
        put_block(echo, &answer->parts[i]);
    json_close(echo, ']');
    return true;
}

const struct provider anthropic_provider = {
    .name = "anthropic",
    .path = "/v1/messages",
    .configure = configure,
    .write_request = anthropic_write_request,
    .write_echo = write_echo,
    .read_event = read_event,
    .read_body = read_body,
};
