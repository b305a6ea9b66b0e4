/* Tokens are hidden wherever the text is cut in two, and nothing else is. */
#include "server/policy/callback_token.h"
#include "tests/unit/check.h"

#include <string.h>

#define DIGITS "0123456789abcdef0123456789abcdef01234567"
#define HIDDEN "xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx"
#define TEXT(token) "ccbtoken_" token "ab cbtoken " DIGITS "cbtocbtoken_" token

int main(void)
{
    const char *text = TEXT(DIGITS);

    for (size_t cut = 1; cut < strlen(text); cut++) {
        scoped_buf struct buf head = {0}, tail = {0};
        size_t matched = 0;
        buf_add(&head, text, cut);
        buf_puts(&tail, text + cut);
        callback_tokens_hide(&head, &matched);
        callback_tokens_hide(&tail, &matched);
        buf_puts(&head, tail.data);
        CHECK(strcmp(head.data, TEXT(HIDDEN)) == 0);
    }
    return 0;
}
