/* An OAuth access token, and when to fetch the next. */
#pragma once

#include "base/json/json.h"

/* `{0}` has none yet. */
struct access_token {
    char **values; /* Newest first. A service may still echo the earlier ones. */
    size_t count;
    int64_t due_at; /* Unix milliseconds, which go on while the machine sleeps. */
};

#define ACCESS_TOKENS_KEPT 16

/* Whether one must be fetched before the next request. */
bool access_token_is_due(const struct access_token *token);
/* The service has rejected it. */
void access_token_discard(struct access_token *token);
/* Takes a token endpoint's response. Returns false if that holds no token fit for a header. */
bool access_token_read(struct access_token *token, int status, const struct buf *body);
void access_token_free(struct access_token *token);
