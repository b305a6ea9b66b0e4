/* Writing a request to OpenAI's Responses API. */
#pragma once

#include "server/model/provider.h"

void responses_write_request(const struct model *model, const struct prompt *prompt,
                             struct buf *body);
