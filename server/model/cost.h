/* What a reply cost. */
#pragma once

#include "server/model/provider.h"

/* Reads the member "price" of a model's configuration. */
int price_read(struct price *price, struct json config, const char *path, struct error *err);
/* In dollars. Counts that the provider did not give are estimated from the bytes. */
double cost_of(const struct price *price, const struct prompt *prompt, const struct answer *answer);
