/* Real requests to a model, and what they show. Each function prints its findings, and returns
 * false if one is a failure. `name` is a configured model's. */
#pragma once

#include "server/model/model.h"

/* One tiny request. */
bool model_check_reply(struct event_base *base, struct models *models, const char *name);
/* That, and then streaming, stop sequences, tools, images and the size of the context. */
bool model_check_abilities(struct event_base *base, struct models *models, const char *name);
