/* What a reply cost. */
#pragma once

#include "server/model/provider.h"
#include "server/policy/model_reply.h"

/* Reads the member "price" of a model's configuration. */
int price_read(struct price *price, struct json config, const char *path, struct error *err);
/* A guess at the request's tokens. */
int64_t cost_estimate_input(const struct prompt *prompt);
/* Adds what one request has cost so far, which is nothing unless a reply has begun. Counts that the
 * provider has not given are estimated, from `input_estimate` and the reply's bytes. */
void cost_add(struct model_spending *total, const struct model *model, int64_t input_estimate,
              const struct answer *answer);
