/* Writing a request to Anthropic's Messages API. */
#pragma once

#include "server/model/provider.h"

void anthropic_write_request(const struct model *model, const struct prompt *prompt,
                             struct buf *body);
