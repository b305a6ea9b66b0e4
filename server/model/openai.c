/* Chat completions, as OpenAI and the servers that follow it speak them. */
#include "server/model/provider.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/model/openai_calls.h"
#include "server/model/openai_error.h"
#include "server/model/openai_request.h"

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
    json_close(&ours, '}');
    json_put_merged(&model->parameters, NULL, json_of(&ours), extra);
}

static const char *other_limit_name(const char *name)
{
    if (strcmp(name, "max_tokens") == 0)
        return "max_completion_tokens";
    return strcmp(name, "max_completion_tokens") == 0 ? "max_tokens" : NULL;
}

static bool adapt(struct model *model, const char *rejected)
{
    struct json old = json_of(&model->parameters);
    const char *renamed = model->renamed_limit ? NULL : other_limit_name(rejected);
    const char *dependent = strcmp(rejected, "stream") == 0 ? "stream_options" : NULL;
    struct buf fresh = {0};

    if (!json_get(old, rejected).text)
        return false;
    json_open(&fresh, NULL, '{');
    json_put_members(&fresh, old, FIELDS(rejected, dependent));
    if (renamed && !json_get(old, renamed).text)
        json_put(&fresh, renamed, json_get(old, rejected));
    json_close(&fresh, '}');
    model->renamed_limit |= renamed != NULL;
    buf_free(&model->parameters);
    model->parameters = fresh;
    return true;
}

/* `value` is a string, or an array of parts that hold text. */
static void add_parts(struct joined_text *joined, struct json value)
{
    joined_add(joined, value);
    json_each (part, value) {
        joined_add(joined, json_get(part, "text"));
        joined_add(joined, json_get(part, "summary"));
    }
}

static void read_refusal(struct json holder, struct answer *answer)
{
    struct json refusal = json_get(holder, "refusal");

    answer->refused |= json_has_text(refusal);
    joined_add(&answer->text, refusal);
}

static void read_message(struct json message, struct answer *answer)
{
    struct json content = json_get(message, "content");

    joined_add(&answer->text, content);
    json_each (part, content) {
        bool thought = json_is(json_get(part, "type"), "reasoning");
        joined_add(&answer->text, part);
        joined_add(thought ? &answer->reasoning : &answer->text, json_get(part, "text"));
        add_parts(&answer->reasoning, json_get(part, "thinking"));
        read_refusal(part, answer);
    }
    read_refusal(message, answer);
    /* Some servers send the same reasoning under several names. */
    for (const char *const *key = FIELDS("reasoning_content", "reasoning", "reasoning_details");
         *key; key++) {
        struct json reasoning = json_get(message, *key);
        if (json_present(reasoning) && reasoning.len > 2) {
            add_parts(&answer->reasoning, reasoning);
            break;
        }
    }
}

static void read_finish(struct json reason, struct answer *answer)
{
    static const char *const known[] = {"stop", "length", "content_filter", NULL};
    int index = choice_index(reason, known);

    if (choice_index(reason, FIELDS("error", "abort")) >= 0)
        answer_fail(answer, FAULT_TRANSIENT, "the provider broke off its reply");
    else if (json_is(reason, "tool_calls"))
        answer->finish_reason = "stop";
    else if (json_has_text(reason))
        answer->finish_reason = index < 0 ? "other" : known[index];
}

static void read_usage(struct json usage, struct answer *answer)
{
    struct json details = json_get(usage, "prompt_tokens_details");
    int64_t total = 0;

    answer_read_count(usage, "prompt_tokens", &answer->input_tokens);
    answer_read_count(usage, "completion_tokens", &answer->output_tokens);
    answer_read_count(usage, "prompt_cache_hit_tokens", &answer->cached_tokens);
    answer_read_count(details, "cached_tokens", &answer->cached_tokens);
    answer_read_count(details, "cache_write_tokens", &answer->cache_write_tokens);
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
    if (openai_is_error(document)) {
        openai_read_error(model, 200, document, text, answer);
        return;
    }
    read_usage(json_get(document, "usage"), answer);
    json_each (choice, json_get(document, "choices")) {
        if (json_int(json_get(choice, "index"), 0) != 0)
            continue;
        struct json message = json_get(choice, "delta");
        /* A last chunk may repeat the whole message. */
        bool whole = !json_present(message) && !answer->text.text.len && !answer->part_count;
        if (whole)
            message = json_get(choice, "message");
        answer->started |= json_type(message) == JSON_OBJECT;
        read_message(message, answer);
        openai_read_calls(message, whole, answer);
        if (json_count(json_get(choice, "error")) > 0)
            openai_read_error(model, 200, choice, text, answer);
        read_finish(json_get(choice, "finish_reason"), answer);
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
        answer_fail(answer, FAULT_TRANSIENT, "the response is not a chat completion: ");
        scoped_free char *excerpt = secrets_excerpt(&model->endpoint.secrets, body);
        buf_puts(&answer->words, *excerpt ? excerpt : "it is empty");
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
    .adapt = adapt,
};
