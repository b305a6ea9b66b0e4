/* Google's access tokens, which last an hour, from a service account's key or a user's login. */
#pragma once

#include "server/model/provider.h"

/* Reads a credentials file, and adds its secrets to the endpoint, which it borrows. */
struct google_token *google_token_new(const char *file, struct endpoint *endpoint,
                                      struct error *err);
void google_token_free(struct google_token *token);
/* The project that the file names, for the caller to free; or NULL. */
char *google_token_project(const struct google_token *token);

/* Whether one must be fetched before the next request. */
bool google_token_is_due(const struct google_token *token);
/* Writes the form that fetches one, and returns the URL to post it to. */
const char *google_token_request(const struct google_token *token, struct buf *form);
/* Reads the response to that, and sets the endpoint's header or else the answer's fault. */
void google_token_read(struct google_token *token, int status, const struct buf *body,
                       struct answer *answer);
/* The provider has rejected it. */
void google_token_discard(struct google_token *token);
