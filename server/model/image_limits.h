/* Keeping a conversation within Claude's limits: 100 images, or 20 if one is over 2,000 pixels. */
#pragma once

#include "base/json/json.h"

/* `messages`, or a copy in `room` that has a note in place of older images. The task's first
 * images and the newest ones stay. */
struct json image_limits_apply(struct json messages, struct buf *room);
