#include "server/policy/callback_token.h"

#include <ctype.h>
#include <string.h>

void callback_tokens_hide(struct buf *text, size_t *matched)
{
    const size_t prefix = strlen(CALLBACK_PREFIX);

    for (size_t at = 0; at < text->len; at++) {
        if (!*matched && text->len - at > prefix) {
            const char *found = memmem(text->data + at, text->len - at, CALLBACK_PREFIX, prefix);
            at = found ? (size_t)(found - text->data) : text->len - prefix;
        }
        char *byte = &text->data[at];
        if (*matched < prefix && *byte == CALLBACK_PREFIX[*matched]) {
            ++*matched;
        } else if (*matched >= prefix && isxdigit((unsigned char)*byte)) {
            *byte = 'x';
            *matched = (*matched + 1) % (prefix + CALLBACK_DIGITS);
        } else {
            *matched = *byte == *CALLBACK_PREFIX;
        }
    }
}
