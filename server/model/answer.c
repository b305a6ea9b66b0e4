/* Putting a reply together, whichever provider sends it. */
#include "server/model/provider.h"

#include "base/json_write.h"
#include "base/mem.h"
#include "base/text.h"

#include <string.h>

#define ESCAPE_LEN 6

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

void answer_fail(struct answer *answer, enum fault fault, const char *words)
{
    if (answer->fault)
        return;
    answer->fault = fault;
    buf_puts(&answer->words, words);
}

void answer_reset(struct answer *answer)
{
    buf_free(&answer->text.text);
    buf_free(&answer->reasoning.text);
    buf_free(&answer->words);
    free(answer->rejected);
    *answer = (struct answer){.input_tokens = -1, .output_tokens = -1};
}
