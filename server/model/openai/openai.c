/* Chat completions, as OpenAI and the servers that follow it speak them. */
#include "server/model/provider.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/model/openai/openai_calls.h"
#include "server/model/openai/openai_error.h"
#include "server/model/openai/openai_request.h"
#include "server/model/wording.h"

#include <string.h>

static void configure(struct model *model, struct json config)
{
    struct json extra = json_get(config, "extra_body");
    struct json stream = json_get(extra, "stream");
    scoped_buf struct buf ours = {0};

    json_open(&ours, NULL, '{');
    if (!json_present(stream) || json_true(stream)) {
        json_put_bool(&ours, "stream", true);
        json_put(&ours, "stream_options", JSON_LITERAL("{\"include_usage\":true}"));
    }
    if (json_present(json_get(config, "max_tokens")))
        json_put_int(&ours, "max_tokens", json_int(json_get(config, "max_tokens"), 0));
    if (json_present(json_get(config, "temperature")))
        json_put(&ours, "temperature", json_get(config, "temperature"));
    if (openai_marks_cache(model))
        json_put(&ours, "cache_control", JSON_LITERAL("{\"type\":\"ephemeral\"}"));
    json_close(&ours, '}');
    json_put_merged(&model->parameters, NULL, json_of(&ours), extra);
}

/* `value` is a string, or an array of parts that hold text. */
static void add_parts(struct joined_text *joined, struct json value)
{
    joined_add(joined, value);
    json_each (part, value) {
        joined_add(joined, json_get(part, "text"));
        joined_add(joined, json_get(part, "summary"));
        joined_add(joined, json_get(part, "thinking"));
    }
}

/* Whether a message, or a part of its content, is marked as reasoning. */
static bool is_thought(struct json holder)
{
    struct json google = json_get(json_get(holder, "extra_content"), "google");

    return json_true(json_get(holder, "thought")) || json_true(json_get(google, "thought")) ||
           json_is(json_get(holder, "channel"), "analysis") ||
           choice_index(json_get(holder, "type"),
                        FIELDS("reasoning", "reasoning_text", "summary_text", "thinking")) >= 0;
}

/* Gemini puts its thoughts between tags, and sends the closing one with the text that follows. */
static void drop_closing_tag(struct answer *answer)
{
    static const char tag[] = "</thought>";

    if (strncmp(buf_str(&answer->text.text), tag, strlen(tag)) == 0)
        buf_drop(&answer->text.text, strlen(tag));
}

/* A message that came whole may have its answer after the thought. */
static void split_thought(struct answer *answer)
{
    struct buf *thought = &answer->reasoning.text;
    const char *end = strstr(buf_str(thought), "</thought>");

    if (!end || answer->text.text.len)
        return;
    size_t len = (size_t)(end - thought->data);
    buf_add(&answer->text.text, end, thought->len - len);
    buf_truncate(thought, len);
}

static void read_message(struct json message, bool whole, struct answer *answer)
{
    struct json content = json_get(message, "content");
    bool thought = is_thought(message), had_text = answer->text.text.len;

    joined_add(thought ? &answer->reasoning : &answer->text, content);
    json_each (part, content) {
        struct joined_text *joined =
            thought || is_thought(part) ? &answer->reasoning : &answer->text;
        joined_add(joined, part);
        joined_add(joined, json_get(part, "text"));
        add_parts(&answer->reasoning, json_get(part, "thinking"));
        answer_add_refusal(answer, json_get(part, "refusal"));
    }
    if (thought && whole)
        split_thought(answer);
    if (!had_text && answer->reasoning.text.len)
        drop_closing_tag(answer);
    answer_add_refusal(answer, json_get(message, "refusal"));
    /* Some servers send the same reasoning under several names. */
    for (const char *const *key = FIELDS("reasoning_content", "reasoning", "reasoning_text",
                                         "thinking", "reasoning_details", "thinking_blocks");
         *key; key++) {
        struct json reasoning = json_get(message, *key);
        if (json_present(reasoning) && reasoning.len > 2) {
            add_parts(&answer->reasoning, reasoning);
            break;
        }
    }
}

static void read_usage(struct json usage, struct answer *answer)
{
    int64_t total = 0;

    answer_read_count(usage, "prompt_tokens", &answer->input_tokens);
    answer_read_count(usage, "completion_tokens", &answer->output_tokens);
    answer_read_count(usage, "prompt_cache_hit_tokens", &answer->cached_tokens);
    answer_read_cache(json_get(usage, "prompt_tokens_details"), answer);
    /* Gemini bills thinking as output, and counts it in the total alone. */
    answer_read_count(usage, "total_tokens", &total);
    if (answer->input_tokens > 0 && answer->output_tokens >= 0 &&
        total > answer->input_tokens + answer->output_tokens)
        answer->output_tokens = total - answer->input_tokens;
}

/* A whole completion and a chunk of one differ only in where the message is. */
static void read_completion(const struct model *model, struct json document, const char *text,
                            struct answer *answer)
{
    read_usage(json_get(document, "usage"), answer);
    if (openai_is_error(document)) {
        openai_read_error(model, 200, document, text, answer);
        return;
    }
    json_each (choice, json_get(document, "choices")) {
        if (json_int(json_get(choice, "index"), 0) != 0)
            continue;
        struct json message = json_get(choice, "delta");
        /* A last chunk may repeat the whole message. */
        bool whole = !json_present(message) && !answer->text.text.len && !answer->part_count;
        if (whole)
            message = json_get(choice, "message");
        answer->started |= json_type(message) == JSON_OBJECT;
        read_message(message, whole, answer);
        openai_read_calls(message, whole, answer);
        if (json_count(json_get(choice, "error")) > 0)
            openai_read_error(model, 200, choice, text, answer);
        /* OpenRouter passes on the provider's own word, which may say more. */
        if (json_has_text(json_get(choice, "finish_reason")))
            wording_read_ending(json_get(choice, "native_finish_reason"), answer);
        wording_read_ending(json_get(choice, "finish_reason"), answer);
        break;
    }
}

static void end_answer(struct answer *answer)
{
    answer->ended = true;
    if (!answer->finish_reason && answer->started)
        answer->finish_reason = "other";
    if (!answer->finish_reason)
        answer_fail(answer, FAULT_TRANSIENT, "the response holds no reply");
}

static void read_event(const struct model *model, const struct sse_event *event,
                       struct answer *answer)
{
    const char *data = event->data + strspn(event->data, " \t\n");
    struct json document;
    bool valid = answer_parse(event->data, event->len, &document);

    if (strcmp(event->type, "error") == 0)
        openai_read_error(model, 200, document, data, answer);
    else if (valid)
        read_completion(model, document, data, answer);
    else if (strncmp(data, "[DONE]", 6) == 0)
        end_answer(answer);
    else if (*data && strcmp(event->type, "message") == 0 && !answer->finish_reason)
        answer_fail(answer, FAULT_TRANSIENT, "the stream holds an event that is not JSON");
}

static void read_body(const struct model *model, int status, const struct buf *body,
                      struct answer *answer)
{
    const char *text = buf_str(body);
    struct json document;

    answer_parse(text, body->len, &document);
    if (status / 100 != 2) {
        openai_read_error(model, status, document, text, answer);
    } else if (json_get(document, "choices").text || openai_is_error(document)) {
        read_completion(model, document, text, answer);
        end_answer(answer);
    } else {
        answer_fail_unread(answer, model, "a chat completion", body);
    }
}

const struct provider openai_provider = {
    .name = "openai",
    .path = "/chat/completions",
    .configure = configure,
    .write_request = openai_write_request,
    .write_echo = openai_write_echo,
    .read_event = read_event,
    .read_body = read_body,
};
