/* Putting a reply together, whichever provider sends it. */
#include "server/model/provider.h"

#include "base/id.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "base/text.h"

#include <string.h>

#define ESCAPE_LEN 6
#define PARTS_MAX 1024

bool json_has_text(struct json value)
{
    return json_type(value) == JSON_STRING && value.len > 2;
}

static bool ends_in_high_surrogate(const struct buf *string)
{
    if (string->len <= ESCAPE_LEN)
        return false;
    const char *escape = string->data + string->len - ESCAPE_LEN;
    size_t backslashes = 0;
    while (*(escape - backslashes) == '\\')
        backslashes++;
    return backslashes % 2 == 1 && strncasecmp(escape + 1, "ud", 2) == 0 &&
           strchr("89abAB", escape[3]);
}

void joined_add(struct joined_text *joined, struct json string)
{
    scoped_buf struct buf whole = {0};

    if (json_type(string) != JSON_STRING)
        return;
    buf_putc(&whole, '"');
    buf_puts(&whole, joined->held);
    buf_add(&whole, string.text + 1, string.len - 2);
    joined->held[0] = '\0';
    if (ends_in_high_surrogate(&whole)) {
        memcpy(joined->held, whole.data + whole.len - ESCAPE_LEN, ESCAPE_LEN + 1);
        buf_truncate(&whole, whole.len - ESCAPE_LEN);
    }
    buf_putc(&whole, '"');
    json_decode(json_of(&whole), &joined->text);
}

void joined_clear(struct joined_text *joined)
{
    buf_free(&joined->text);
    joined->held[0] = '\0';
}

void joined_finish(struct joined_text *joined)
{
    scoped_buf struct buf string = {0};

    if (joined->held[0])
        utf8_encode(&joined->text, UNICODE_REPLACEMENT);
    joined->held[0] = '\0';
    buf_puts(&joined->text, "");
    if (utf8_valid(joined->text.data, joined->text.len))
        return;
    json_put_buf(&string, NULL, &joined->text);
    buf_truncate(&joined->text, 0);
    json_decode(json_of(&string), &joined->text);
}

bool answer_parse(const char *text, size_t len, struct json *out)
{
    struct error err;

    if (json_parse(text, len, out, &err) == 0)
        return true;
    /* Checks the syntax on a copy in ASCII, in which everything stands at the same place. */
    scoped_free char *ascii = xmemdup(text, len);
    for (size_t i = 0; i < len; i++)
        if (ascii[i] & 0x80)
            ascii[i] = '?';
    struct json checked;
    bool valid = json_parse(ascii, len, &checked, &err) == 0;
    *out = valid ? (struct json){text + (checked.text - ascii), checked.len} : (struct json){0};
    return valid;
}

struct part *answer_add_part(struct answer *answer, enum part_kind kind, int64_t index)
{
    if (answer->part_count == PARTS_MAX) {
        answer_fail(answer, FAULT_PERMANENT, "the reply has more than 1024 calls and blocks");
        return NULL;
    }
    struct part *part = array_push(answer->parts, answer->part_count);
    part->kind = kind;
    part->index = index;
    return part;
}

size_t answer_size(const struct answer *answer)
{
    return answer->text.text.len + answer->reasoning.text.len + answer->refusal.text.len +
           answer->part_bytes;
}

void answer_read_count(struct json usage, const char *key, int64_t *count)
{
    int64_t value = json_int(json_get(usage, key), -1);

    if (value >= 0 && value <= INT32_MAX)
        *count = value;
}

void answer_read_cache(struct json details, struct answer *answer)
{
    answer_read_count(details, "cached_tokens", &answer->cached_tokens);
    answer_read_count(details, "cache_write_tokens", &answer->cache_write_tokens);
    answer_read_count(json_get(details, "cache_write_tokens_details"), "ttl_12h_tokens",
                      &answer->long_write_tokens);
}

void answer_add_refusal(struct answer *answer, struct json words)
{
    if (!json_has_text(words))
        return;
    answer->verdict = FAULT_REFUSAL;
    joined_add(&answer->refusal, words);
}

void answer_judge(struct answer *answer)
{
    static const char *const findings[] = {
        [FAULT_TRANSIENT] = "the provider broke off its reply",
        [FAULT_OVERFLOW] = "the context filled up before the reply was complete",
        [FAULT_REFUSAL] = "the request was refused, or the reply was filtered",
        [FAULT_BAD_SAMPLE] = "the reply did not fit its schema",
    };

    /* A refusal stays one, whatever then becomes of the stream. */
    if (!answer->verdict || (answer->fault && answer->verdict != FAULT_REFUSAL))
        return;
    answer->fault = answer->verdict;
    buf_truncate(&answer->words, 0);
    buf_puts(&answer->words, findings[answer->verdict]);
    if (*answer->ending)
        buf_printf(&answer->words, " (%s)", answer->ending);
    joined_finish(&answer->refusal);
    if (answer->refusal.text.len)
        buf_printf(&answer->words, ": %s", answer->refusal.text.data);
}

static void put_call(struct buf *calls, const struct part *call, struct map *ids)
{
    const char *id = buf_str(&call->id);
    char fresh[ID_SIZE];

    if (!*id || !utf8_valid(id, call->id.len) || map_count_up(ids, id) > 1) {
        id_new("call", fresh);
        id = fresh;
    }
    if (!calls->len)
        json_open(calls, NULL, '[');
    json_open(calls, NULL, '{');
    json_put_str(calls, "id", id);
    json_put_buf(calls, "name", &call->name);
    json_put_buf(calls, "arguments", &call->text.text);
    json_close(calls, '}');
}

void answer_finish(struct answer *answer, struct buf *calls)
{
    scoped_map struct map ids = {0};

    joined_finish(&answer->text);
    joined_finish(&answer->reasoning);
    for (size_t i = 0; i < answer->part_count; i++) {
        struct part *part = &answer->parts[i];
        joined_finish(&part->text);
        if (!utf8_valid(buf_str(&part->extra), part->extra.len))
            buf_free(&part->extra);
        if (part->kind == PART_CALL && (part->name.len || part->text.text.len))
            put_call(calls, part, &ids);
    }
    if (calls->len)
        json_close(calls, ']');
}

void answer_fail(struct answer *answer, enum fault fault, const char *words)
{
    if (answer->fault)
        return;
    answer->fault = fault;
    buf_puts(&answer->words, words);
}

void answer_fail_unread(struct answer *answer, const struct model *model, const char *expected,
                        const struct buf *body)
{
    scoped_free char *excerpt = secrets_excerpt(&model->endpoint.secrets, body);
    scoped_free char *words =
        xprintf("the response is not %s: %s", expected, *excerpt ? excerpt : "it is empty");

    answer_fail(answer, FAULT_TRANSIENT, words);
}

void answer_reset(struct answer *answer)
{
    buf_free(&answer->text.text);
    buf_free(&answer->reasoning.text);
    buf_free(&answer->refusal.text);
    for (size_t i = 0; i < answer->part_count; i++) {
        buf_free(&answer->parts[i].id);
        buf_free(&answer->parts[i].name);
        buf_free(&answer->parts[i].text.text);
        buf_free(&answer->parts[i].extra);
    }
    free(answer->parts);
    buf_free(&answer->words);
    free(answer->rejected);
    *answer = (struct answer){.input_tokens = -1, .output_tokens = -1, .long_write_tokens = -1};
}
