/* The values of a model's "provider": an API, where it usually is, and how it takes a key. */
#pragma once

#include "server/model/provider.h"

/* Sets the model's provider, its defaults and its endpoint. `model->id` must be set first. */
int preset_apply(struct model *model, struct json config, const char *path, struct error *err);
