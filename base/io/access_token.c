#include "base/io/access_token.h"

#include "base/clock.h"
#include "base/mem.h"

#include <ctype.h>
#include <string.h>
#include <sys/param.h>

#define LONGEST_LIFE_SECONDS 3600
#define RENEW_AT_PERCENT 90

bool access_token_is_due(const struct access_token *token)
{
    return clock_unix_ms() >= token->due_at;
}

void access_token_discard(struct access_token *token)
{
    token->due_at = 0;
}

static bool is_printable(const char *text)
{
    while (isprint((unsigned char)*text))
        text++;
    return !*text;
}

/* Some providers send the number as a string. */
static int64_t life_seconds(struct json expires_in)
{
    scoped_free char *text = json_strdup(expires_in);
    int64_t seconds = text ? strtoll(text, NULL, 10) : json_int(expires_in, LONGEST_LIFE_SECONDS);

    return MIN(MAX(seconds, 0), LONGEST_LIFE_SECONDS);
}

bool access_token_read(struct access_token *token, int status, const struct buf *body)
{
    struct json reply;

    if (status != 200 || json_parse(buf_str(body), body->len, &reply, IGNORE_ERROR) < 0)
        return false;
    scoped_free char *fresh = json_strdup(json_get(reply, "access_token"));
    if (!fresh || !*fresh || !is_printable(fresh))
        return false;
    /* Of requests that found it due together, the first answer serves them all. */
    if (!access_token_is_due(token))
        return true;
    token->due_at =
        clock_unix_ms() + life_seconds(json_get(reply, "expires_in")) * 10 * RENEW_AT_PERCENT;
    if (!token->values)
        token->values = xalloc(ACCESS_TOKENS_KEPT * sizeof(*token->values));
    else if (strcmp(token->values[0], fresh) == 0)
        return true;
    if (token->count == ACCESS_TOKENS_KEPT)
        free(token->values[--token->count]);
    memmove(token->values + 1, token->values, token->count++ * sizeof(*token->values));
    token->values[0] = xstrdup(fresh);
    return true;
}

void access_token_free(struct access_token *token)
{
    for (size_t i = 0; i < token->count; i++)
        free(token->values[i]);
    free(token->values);
    *token = (struct access_token){0};
}
