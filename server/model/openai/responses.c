/* OpenAI's Responses API. The provider stores nothing: reasoning comes back encrypted, and is sent
 * again with the conversation. */
#include "server/model/provider.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/model/openai/openai_error.h"
#include "server/model/openai/responses_request.h"
#include "server/model/wording.h"

#include <string.h>

static void put_nested(struct buf *out, const char *outer, const char *inner, struct json value)
{
    if (!json_present(value))
        return;
    json_open(out, outer, '{');
    json_put(out, inner, value);
    json_close(out, '}');
}

/* `extra_body` may have been written for chat completions. */
static void configure(struct model *model, struct json config)
{
    struct json extra = json_get(config, "extra_body"), limit = json_get(config, "max_tokens");
    scoped_buf struct buf ours = {0};
    scoped_buf struct buf theirs = {0};

    for (const char *const *key = FIELDS("max_tokens", "max_completion_tokens"); *key; key++)
        if (json_present(json_get(extra, *key)))
            limit = json_get(extra, *key);
    json_open(&ours, NULL, '{');
    json_put_bool(&ours, "stream", true);
    json_put_bool(&ours, "store", false);
    json_put(&ours, "include", JSON_LITERAL("[\"reasoning.encrypted_content\"]"));
    if (json_present(limit))
        json_put(&ours, "max_output_tokens", limit);
    if (json_present(json_get(config, "temperature")))
        json_put(&ours, "temperature", json_get(config, "temperature"));
    put_nested(&ours, "reasoning", "effort", json_get(extra, "reasoning_effort"));
    put_nested(&ours, "text", "verbosity", json_get(extra, "verbosity"));
    json_close(&ours, '}');
    json_put_except(&theirs, NULL, extra,
                    FIELDS("max_tokens", "max_completion_tokens", "reasoning_effort", "verbosity"));
    json_put_merged(&model->parameters, NULL, json_of(&ours), json_of(&theirs));
}

static void read_usage(struct json usage, struct answer *answer)
{
    answer_read_count(usage, "input_tokens", &answer->input_tokens);
    answer_read_count(usage, "output_tokens", &answer->output_tokens);
    answer_read_cache(json_get(usage, "input_tokens_details"), answer);
}

static bool is_commentary(struct json item)
{
    return json_is(json_get(item, "phase"), "commentary");
}

/* Items are kept whole until the end, when it is known which messages are the answer. */
static void keep_item(struct json item, struct answer *answer)
{
    static const enum part_kind kinds[] = {PART_TEXT, PART_CALL, PART_THINKING};
    int type =
        choice_index(json_get(item, "type"), FIELDS("message", "function_call", "reasoning"));
    struct part *part = type < 0 ? NULL : answer_add_part(answer, kinds[type], -1);

    if (!part)
        return;
    json_minify(&part->extra, item);
    answer->part_bytes += item.len;
}

static void add_texts(struct joined_text *joined, struct json pieces, bool apart)
{
    json_each (piece, pieces) {
        if (apart && joined->text.len)
            buf_puts(&joined->text, "\n\n");
        joined_add(joined, json_get(piece, "text"));
    }
}

/* Leaves in `extra` what the echo has of the item. */
static void read_item(struct part *part, bool has_answer, struct answer *answer)
{
    scoped_buf struct buf whole = part->extra;
    struct json item = json_of(&whole), content = json_get(item, "content");
    const char *const *echoed = FIELDS("type", "id", "phase");
    const char *const *of_reasoning =
        FIELDS("type", "id", "summary", "content", "encrypted_content");
    char label[PART_LABEL_SIZE];

    part->extra = (struct buf){0};
    if (part->kind == PART_CALL) {
        buf_puts(&part->id, json_copy(json_get(item, "call_id"), label, sizeof(label)));
        buf_puts(&part->name, json_copy(json_get(item, "name"), label, sizeof(label)));
        joined_add(&part->text, json_get(item, "arguments"));
    } else if (part->kind == PART_THINKING) {
        add_texts(&answer->reasoning, json_count(content) ? content : json_get(item, "summary"),
                  true);
        /* Without either, it only names something that the provider has not stored. */
        if (!json_has_text(json_get(item, "encrypted_content")) && !json_count(content))
            return;
        echoed = of_reasoning;
    } else {
        json_each (piece, content)
            answer_add_refusal(answer, json_get(piece, "refusal"));
        if (has_answer && is_commentary(item)) {
            add_texts(&answer->reasoning, content, true);
            return;
        }
        if (answer->text.text.len)
            buf_puts(&answer->text.text, "\n\n");
        add_texts(&answer->text, content, false);
        if (!json_has_text(json_get(item, "id")))
            return;
    }
    json_open(&part->extra, NULL, '{');
    for (; *echoed; echoed++)
        if (json_present(json_get(item, *echoed)))
            json_put(&part->extra, *echoed, json_get(item, *echoed));
    json_close(&part->extra, '}');
}

/* Deltas are for showing the text as it comes. The whole items have the last word. */
static void read_items(struct json output, struct answer *answer)
{
    bool has_text = false, has_answer = false;

    if (!answer->part_count)
        json_each (item, output)
            keep_item(item, answer);
    for (size_t i = 0; i < answer->part_count; i++) {
        const struct part *part = &answer->parts[i];
        has_text |= part->kind == PART_TEXT;
        has_answer |= part->kind == PART_TEXT && !is_commentary(json_of(&part->extra));
    }
    if (has_text)
        joined_clear(&answer->text);
    if (answer->part_count)
        joined_clear(&answer->reasoning);
    if (answer->verdict == FAULT_REFUSAL && has_text)
        joined_clear(&answer->refusal);
    answer->part_bytes = 0;
    for (size_t i = 0; i < answer->part_count; i++) {
        read_item(&answer->parts[i], has_answer, answer);
        answer->part_bytes += answer->parts[i].text.text.len + answer->parts[i].extra.len;
    }
}

static void read_response(const struct model *model, struct json response, const char *text,
                          struct answer *answer)
{
    struct json reason = json_get(json_get(response, "incomplete_details"), "reason");
    struct json status = json_get(response, "status");

    answer->started = answer->ended = true;
    read_usage(json_get(response, "usage"), answer);
    if (openai_is_error(response)) {
        openai_read_error(model, 200, response, text, answer);
        return;
    }
    read_items(json_get(response, "output"), answer);
    answer->finish_reason = "other";
    wording_read_ending(json_has_text(reason) ? reason : status, answer);
    if (json_is(status, "incomplete") && !answer->verdict)
        answer->finish_reason = "length";
    if (choice_index(status, FIELDS("queued", "in_progress")) >= 0)
        answer_fail(answer, FAULT_PERMANENT, "background responses are not supported");
}

static void read_event(const struct model *model, const struct sse_event *event,
                       struct answer *answer)
{
    struct json data;
    bool valid = answer_parse(event->data, event->len, &data);
    struct json type = json_get(data, "type"), delta = json_get(data, "delta");

    if (strcmp(event->type, "error") == 0 || openai_is_error(data)) {
        openai_read_error(model, 200, data, event->data, answer);
        return;
    }
    answer->started |= valid;
    if (!valid && event->len && strncmp(event->data, "[DONE]", 6) != 0)
        answer_fail(answer, FAULT_TRANSIENT, "the stream holds an event that is not JSON");
    else if (choice_index(
                 type, FIELDS("response.completed", "response.incomplete", "response.failed")) >= 0)
        read_response(model, json_get(data, "response"), event->data, answer);
    else if (json_is(type, "response.output_item.added"))
        answer->in_thought = is_commentary(json_get(data, "item"));
    else if (json_is(type, "response.output_item.done"))
        keep_item(json_get(data, "item"), answer);
    else if (json_is(type, "response.output_text.delta"))
        joined_add(answer->in_thought ? &answer->reasoning : &answer->text, delta);
    else if (json_is(type, "response.refusal.delta"))
        answer_add_refusal(answer, delta);
    else
        answer->part_bytes += delta.len;
}

static void read_body(const struct model *model, int status, const struct buf *body,
                      struct answer *answer)
{
    struct json document;

    answer_parse(buf_str(body), body->len, &document);
    if (status / 100 == 2 && json_type(json_get(document, "output")) == JSON_ARRAY)
        read_response(model, document, buf_str(body), answer);
    else if (status / 100 != 2 || openai_is_error(document))
        openai_read_error(model, status, document, buf_str(body), answer);
    else
        answer_fail_unread(answer, model, "one of the Responses API", body);
}

static bool write_echo(const struct answer *answer, struct buf *echo)
{
    bool needed = false, said = false;

    json_open(echo, "items", '[');
    for (size_t i = 0; i < answer->part_count; i++) {
        const struct part *part = &answer->parts[i];
        struct json item = json_of(&part->extra);
        /* The text is stored in one piece, and so has one place. */
        if (!item.text || (part->kind == PART_TEXT && said))
            continue;
        said |= part->kind == PART_TEXT;
        needed |= part->kind == PART_THINKING || json_get(item, "phase").text;
        json_put(echo, NULL, item);
    }
    json_close(echo, ']');
    return needed;
}

const struct provider responses_provider = {
    .name = "responses",
    .path = "/responses",
    .configure = configure,
    .write_request = responses_write_request,
    .write_echo = write_echo,
    .read_event = read_event,
    .read_body = read_body,
};
