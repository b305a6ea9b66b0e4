/* Images for a model, which travel as data URLs. No I/O. */
#pragma once

#include "base/json/json.h"

#define MAX_IMAGES 20

/* Checks that `images`, unless absent or null, is an array of PNG, JPEG, GIF or WebP data URLs. */
int images_check(struct json images, struct error *err);
/* Whether `value` is one such data URL. */
bool image_is_valid(struct json value);
