/* Echoes: signed or encrypted reasoning, which a provider wants back with the message that it came
 * with, and refuses anywhere else. */
#pragma once

#include "base/crypto.h"
#include "server/model/provider.h"

/* Goes through a conversation, and says which echoes may be sent. */
struct echo_walk {
    const struct model *model;
    size_t at, first;         /* The messages seen, and the first whose echo counts. */
    char digest[DIGEST_SIZE]; /* Of all that is sent up to here, if the model binds its thinking. */
};

struct echo_walk echo_walk_begin(const struct model *model, const struct prompt *prompt);
/* The message's echo, or absent. To be called for every message, in order. */
struct json echo_walk_next(struct echo_walk *walk, struct json message);
/* Writes the echo of the finished answer to `prompt`, or nothing if it needs none. */
void echo_write(const struct model *model, const struct provider *provider,
                const struct prompt *prompt, const struct answer *answer, struct buf *echo);
