#include "server/model/openai/openai_error.h"

#include "base/json/fields.h"
#include "base/mem.h"
#include "server/model/retry.h"
#include "server/model/wording.h"

#include <ctype.h>
#include <string.h>

#define WORDS_MAX (64 * KIB)

static struct json nested_error(struct json document)
{
    struct json error = json_get(document, "error");
    bool says_something = json_type(error) == JSON_STRING ? error.len > 2 : json_count(error) > 0;

    return says_something ? error : (struct json){0};
}

bool openai_is_error(struct json document)
{
    if (json_type(document) == JSON_ARRAY)
        document = json_at(document, 0);
    if (nested_error(document).text)
        return true;
    return !json_get(document, "choices").text &&
           (json_is(json_get(document, "object"), "error") ||
            json_is(json_get(document, "type"), "error") ||
            json_type(json_get(document, "message")) == JSON_STRING ||
            json_present(json_get(document, "detail")));
}

static void read_words(struct json error, const char *text, struct buf *words)
{
    struct json message = json_type(error) == JSON_STRING ? error : json_get(error, "message");
    /* OpenRouter's own message is only "Provider returned error". */
    struct json upstream = json_get(json_get(error, "metadata"), "raw");

    if (!json_present(message))
        message = json_get(error, "detail");
    json_decode(message, words);
    if (words->len == 0) {
        buf_puts(words, text);
    } else if (json_type(upstream) == JSON_STRING) {
        buf_puts(words, ": ");
        json_decode(upstream, words);
    }
    buf_truncate(words, WORDS_MAX);
}

static int status_within(struct json error, const char *signs)
{
    char digits[8];

    for (const char *const *key = FIELDS("code", "status", "status_code"); *key; key++) {
        struct json value = json_get(error, *key);
        int64_t code = json_int(value, strtol(json_copy(value, digits, sizeof(digits)), NULL, 10));
        if (code >= 400 && code <= 599)
            return (int)code;
    }
    bool ours = wording_means(signs, MEANS_CLIENT_FAULT) || wording_means(signs, MEANS_REFUSAL);
    return ours ? 400 : 500;
}

static bool is_word_byte(char byte)
{
    return isalnum((unsigned char)byte) || byte == '_';
}

static const char *find_word(const char *text, const char *word)
{
    for (const char *at = text; *word && (at = strstr(at, word)); at++)
        if ((at == text || !is_word_byte(at[-1])) && !is_word_byte(at[strlen(word)]))
            return at;
    return NULL;
}

/* The parameter of ours that `text` names first; a later one is often the suggested remedy. */
static char *first_parameter(const struct model *model, const char *text)
{
    const char *earliest = NULL;
    struct json found = {0};

    json_each_member (key, value, json_of(&model->parameters)) {
        scoped_free char *name = json_strdup(key);
        const char *at = find_word(text, name);
        if (at && (!earliest || at < earliest)) {
            earliest = at;
            found = key;
        }
    }
    return json_strdup(found);
}

/* `signs` is the error's code, its type and its `words`. */
static enum fault classify(int status, const char *signs, const char *words)
{
    bool about_request = status == 400 || status == 422;

    if (wording_means(signs, MEANS_BAD_SAMPLE))
        return FAULT_BAD_SAMPLE;
    if (status == 413)
        return FAULT_OVERFLOW;
    if (wording_means(signs, MEANS_HOPELESS))
        return FAULT_PERMANENT;
    if (status != 429 && wording_means(signs, MEANS_OVERFLOW))
        return FAULT_OVERFLOW;
    if (status != 429 && status < 500 && wording_means(signs, MEANS_REFUSAL))
        return FAULT_REFUSAL;
    if (about_request && wording_suggests_overflow(words))
        return FAULT_OVERFLOW;
    if (status == 408 || status == 409 || status == 429 || status >= 500)
        return FAULT_TRANSIENT;
    return FAULT_PERMANENT;
}

static enum complaint find_complaint(const char *signs, bool names_parameter)
{
    if (wording_means(signs, MEANS_MISSING_THINKING))
        return COMPLAINT_MISSING_THINKING;
    if (wording_means(signs, MEANS_STALE_ECHO))
        return COMPLAINT_STALE_ECHO;
    if (wording_means(signs, MEANS_STRICT_TURNS))
        return COMPLAINT_STRICT_TURNS;
    return !names_parameter && wording_means(signs, MEANS_REPLY_LIMIT) ? COMPLAINT_REPLY_LIMIT
                                                                       : COMPLAINT_NONE;
}

void openai_read_error(const struct model *model, int status, struct json document,
                       const char *text, struct answer *answer)
{
    char code[64], type[64], param[128];

    if (json_type(document) == JSON_ARRAY)
        document = json_at(document, 0);
    struct json error = nested_error(document).text ? nested_error(document) : document;
    read_words(error, text, &answer->words);
    const char *words = buf_str(&answer->words);
    scoped_free char *signs =
        xprintf("%s %s %s", json_copy(json_get(error, "code"), code, sizeof(code)),
                json_copy(json_get(error, "type"), type, sizeof(type)), words);
    if (status / 100 == 2)
        status = status_within(error, signs);
    answer->fault = json_get(error, "failed_generation").text ? FAULT_BAD_SAMPLE
                                                              : classify(status, signs, words);
    answer->wait_ms = retry_stated_ms(text);

    /* A server's own trouble, such as "unexpected end of stream", must not change our requests. */
    bool about_request =
        status == 400 || status == 422 || (status == 500 && strcasestr(words, "unsupported param"));
    json_copy(json_get(error, "param"), param, sizeof(param));
    if (answer->fault == FAULT_OVERFLOW && wording_means(words, MEANS_REPLY_LIMIT))
        answer->complaint = COMPLAINT_REPLY_LIMIT;
    if (answer->fault != FAULT_PERMANENT && answer->fault != FAULT_TRANSIENT)
        return;
    const char *subject = *param ? param : words;
    bool rejection = about_request && wording_means(signs, MEANS_REJECTION);
    if (rejection)
        answer->rejected = first_parameter(model, subject);
    if (about_request || status == 404)
        answer->complaint =
            model->provider == &openai_provider && wording_means(words, MEANS_OTHER_API)
                ? COMPLAINT_OTHER_API
                : find_complaint(signs, answer->rejected);
    /* "tools[0]…" or "tools.0…" is about one tool's definition. */
    const char *tools = find_word(subject, "tools");
    answer->blames_tools = wording_means(words, MEANS_NO_TOOLS) ||
                           (rejection && !answer->rejected && tools && tools[5] != '[' &&
                            !(tools[5] == '.' && isdigit((unsigned char)tools[6])));
    if ((about_request || status == 404 || status == 500) &&
        (wording_means(words, MEANS_SCHEMA) || wording_means(param, MEANS_SCHEMA) ||
         (rejection && !answer->rejected && find_word(words, "output_config")))) {
        answer->blames_this_schema = true;
        answer->blames_schemas = !wording_means(words, MEANS_BAD_SCHEMA);
    }
}
