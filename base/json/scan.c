#include "base/json/scan.h"

#include <string.h>

/* Where escaped quotes are closer than this, stepping is quicker than searching. */
#define NEAR 16

const char *json_string_end(const char *at, const char *end)
{
    for (at++; at < end && (at = memchr(at, '"', (size_t)(end - at)));) {
        size_t backslashes = 0;
        while (*(at - 1 - backslashes) == '\\')
            backslashes++;
        at++;
        if (backslashes % 2 == 0)
            return at;
        for (const char *quote = at; end - at > 1 && at - quote < NEAR && *at != '"';) {
            if (*at++ == '\\' && *at++ == '"')
                quote = at;
        }
    }
    return end;
}

static bool is_punctuation(char byte)
{
    return (unsigned char)byte <= ' ' || byte == ',' || byte == ':' || byte == '[' || byte == ']' ||
           byte == '{' || byte == '}';
}

bool json_next_scalar(struct json value, struct json *token)
{
    size_t at = token->text ? (size_t)(token->text - value.text) + token->len : 0;

    while (at < value.len && is_punctuation(value.text[at]))
        at++;
    if (at == value.len)
        return false;
    size_t end = at + 1;
    if (value.text[at] == '"') {
        end = (size_t)(json_string_end(value.text + at, value.text + value.len) - value.text);
    } else {
        while (end < value.len && !is_punctuation(value.text[end]))
            end++;
    }
    *token = (struct json){value.text + at, end - at};
    return true;
}
