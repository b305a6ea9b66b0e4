#include "server/model/wording.h"

#include "base/json/fields.h"
#include "base/mem.h"

#include <string.h>

/* Case is ignored. */
static const char *const *const phrases[] = {
    [MEANS_OVERFLOW] = FIELDS(
        "context length", "context_length", "context window", "context_window", "contextwindow",
        "context size", "context_size", "context limit", "context overflow", "prompt is too long",
        "prompt too long", "input is too long", "request_too_large", "maximum model length",
        "maximum prompt length", "input token count", "`inputs` tokens + `max_new_tokens`",
        "reduce the length of the messages", "model token limit", "range of input length",
        "prompt exceeds max length", "prompt 超长"),
    /* No wait cures these, though they come as 429, or from llama.cpp as 500. */
    [MEANS_HOPELESS] = FIELDS("insufficient_quota", "billing_hard_limit", "billing_not_active",
                              "billing_error", "request too large", "image input is not supported"),
    /* For an error that has no status of its own. */
    [MEANS_CLIENT_FAULT] = FIELDS("invalid_request", "invalid_api_key", "invalid_prompt",
                                  "invalid_image", "image_too_", "authentication", "permission",
                                  "not_found", "badrequest", "unsupported"),
    [MEANS_REFUSAL] = FIELDS("content_filter", "content filter", "content_policy", "contentpolicy",
                             "content management policy", "policy_violation", "bio_policy",
                             "cyber_policy", "violating our usage polic", "data_inspection_failed",
                             "content exists risk", "input was flagged", "prohibited_content"),
    /* The request was sound, and the server could not use what its model wrote. */
    [MEANS_BAD_SAMPLE] =
        FIELDS("tool_use_failed", "failed_generation", "output_parse_failed",
               "json_validate_failed", "failed to call a function", "tool call validation failed",
               "error parsing tool call", "failed to parse tool call",
               "failed to parse input at pos", "malformed_function_call", "model produced invalid"),
    [MEANS_REJECTION] =
        FIELDS("unsupported", "not support", "unrecognized", "unknown", "unexpected", "not allowed",
               "not permitted", "deprecated", "extra_forbidden", "may only be set"),
    [MEANS_NO_TOOLS] =
        FIELDS("support tool", "support function", "tool choice requires", "tools param requires",
               "function calling is not", "tool calling is not", "tool use is not"),
    [MEANS_SCHEMA] = FIELDS("response_format", "json_schema", "output_config.format", "text.format",
                            "output format", "structured output"),
    /* The model takes schemas, but not this one. */
    [MEANS_BAD_SCHEMA] = FIELDS("invalid schema", "format.schema"),
    [MEANS_OTHER_API] = FIELDS("v1/responses", "responses api", "not a chat model",
                               "chatcompletion operation does not work"),
    [MEANS_STALE_ECHO] = FIELDS(
        "invalid `signature`", "invalid signature in thinking", "a different conversation",
        "`redacted_thinking` block", "cannot be `thinking`", "invalid_encrypted_content",
        "encrypted content for item", "required following item", "required 'reasoning' item",
        "items are not persisted", "corrupted thought signature", "thought signature is not valid"),
    [MEANS_MISSING_THINKING] = FIELDS("expected `thinking`", "must start with a thinking block"),
    [MEANS_REPLY_LIMIT] =
        FIELDS("max_tokens", "maximum tokens you requested", "output tokens", "in the completion"),
    [MEANS_STRICT_TURNS] = FIELDS("with a length of 9", "role 'user' after role 'tool'"),
};

/* By how the word starts, since Gemini adds the cause to it. */
static const struct {
    const char *const *words;
    const char *finish_reason;
    enum fault verdict;
    bool promises_more;
} endings[] = {
    {FIELDS("stop", "end_turn", "completed"), "stop"},
    {FIELDS("length", "max_tokens", "max_output_tokens", "reasoning_deadline"), "length"},
    {FIELDS("model_context_window_exceeded", "model_length"), "length", FAULT_OVERFLOW},
    {FIELDS("refusal", "content_filter", "safety", "recitation", "prohibited_content", "blocklist",
            "spii", "sensitive", "guardrail_intervened", "language", "image_safety",
            "image_prohibited_content", "image_recitation"),
     "other", FAULT_REFUSAL},
    {FIELDS("schema_enforcement_failed", "malformed_function_call", "function_call_filter",
            "unexpected_tool_call"),
     "other", FAULT_BAD_SAMPLE},
    {FIELDS("error", "abort", "failed", "cancelled", "network_error",
            "insufficient_system_resource"),
     "other", FAULT_TRANSIENT},
    {FIELDS("tool_call", "tool_use", "function_call", "pause_turn"), "stop", .promises_more = true},
};

static bool mentions(const char *text, const char *const *any)
{
    for (; *any; any++)
        if (strcasestr(text, *any))
            return true;
    return false;
}

bool wording_means(const char *text, enum meaning meaning)
{
    return mentions(text, phrases[meaning]);
}

bool wording_suggests_overflow(const char *message)
{
    /* These have limits of their own, which a shorter conversation does not help to meet. */
    if (mentions(message, FIELDS("tools[", "tools.", "tool_call", "call_id", "function", "schema",
                                 "image", "rate limit", "quota")) ||
        (mentions(message, FIELDS("max_tokens", "max_output", "max_completion", "output token",
                                  "completion token", "maximum tokens you requested")) &&
         !mentions(message, FIELDS("context", "prompt", "input tokens"))))
        return false;
    bool conversation =
        mentions(message, FIELDS("prompt", "input", "messages", "conversation", "context"));
    if (mentions(message, FIELDS("too many tokens")) ||
        (conversation && mentions(message, FIELDS("too long", "too large", "overflow"))))
        return true;
    return (conversation ? mentions(message, FIELDS("token", "length", "context"))
                         : mentions(message, FIELDS("tokens", "token limit", "token count",
                                                    "sequence length"))) &&
           mentions(message, FIELDS("exceed", "longer than", "greater than", "larger than",
                                    "more than", "at most", "maximum", "limit", "not fit"));
}

void wording_read_ending(struct json reason, struct answer *answer)
{
    char said[64];

    if (!*json_copy(reason, said, sizeof(said)))
        return;
    answer->finish_reason = "other";
    for (size_t i = 0; i < countof(endings); i++)
        for (const char *const *word = endings[i].words; *word; word++) {
            if (strncasecmp(said, *word, strlen(*word)) != 0)
                continue;
            answer->finish_reason = endings[i].finish_reason;
            answer->promises_more |= endings[i].promises_more;
            if (endings[i].verdict == FAULT_REFUSAL || (endings[i].verdict && !answer->verdict)) {
                answer->verdict = endings[i].verdict;
                memcpy(answer->ending, said, sizeof(answer->ending));
            }
            return;
        }
}
