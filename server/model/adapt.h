/* Changing a request that a provider has rejected, and remembering what holds for the model. */
#pragma once

#include "server/model/provider.h"

/* A rejection, and what it was a rejection of. */
struct rejection {
    struct model *model;
    struct prompt *prompt;
    const struct answer *answer;
    int revision; /* The model's, when the request was written. */
    int status;
};

/* NULL if nothing would help. Otherwise the request can be sent again, and this says how it has
 * changed, for the caller to free; "" if another call has changed it. Succeeds only a bounded
 * number of times. */
char *adapt_request(const struct rejection *rejection);
/* Drops the parameter, or renames the reply's limit if that has not been tried. */
bool adapt_parameter(struct model *model, const char *rejected);
