/* The form of a callback URL. Its token is the right to send a signal, and stands wherever code has
 * put it, so it has a prefix by which it is found and hidden. */
#pragma once

#include "base/buf.h"

#define CALLBACK_PATH "/v1/callbacks/"
#define CALLBACK_PREFIX "cbtoken_" /* Its first letter does not come again. */
#define CALLBACK_DIGITS 40
#define MAX_CALLBACK_BODY ((size_t)1 << 20)

/* Overwrites the digits of each token. For text that comes in pieces, `matched` carries how much of
 * a token the last one ended in; it starts as 0. */
void callback_tokens_hide(struct buf *text, size_t *matched);
