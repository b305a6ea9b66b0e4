/* What providers' words mean. Each says the same few things in its own way. */
#pragma once

#include "server/model/provider.h"

enum meaning {
    MEANS_OVERFLOW,
    MEANS_HOPELESS,
    MEANS_CLIENT_FAULT,
    MEANS_REFUSAL,
    MEANS_BAD_SAMPLE,
    MEANS_REJECTION,
    MEANS_NO_TOOLS,
    MEANS_SCHEMA,
    MEANS_BAD_SCHEMA,
    MEANS_OTHER_API,
    MEANS_STALE_ECHO,
    MEANS_MISSING_THINKING,
    MEANS_REPLY_LIMIT,
    MEANS_STRICT_TURNS,
};

/* Whether the text of an error has one of the phrases with that meaning. */
bool wording_means(const char *text, enum meaning meaning);
/* Whether a message that no phrase matches says all the same that the conversation is too long. */
bool wording_suggests_overflow(const char *message);
/* Records why a reply ended, from any API's word for it. Does nothing if there is none. */
void wording_read_ending(struct json reason, struct answer *answer);
