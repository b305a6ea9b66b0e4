#include "base/json/scan.h"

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
        while (value.text[end] != '"')
            end += value.text[end] == '\\' ? 2 : 1;
        end++;
    } else {
        while (end < value.len && !is_punctuation(value.text[end]))
            end++;
    }
    *token = (struct json){value.text + at, end - at};
    return true;
}
