/* Writing a request for a chat completion. */
#pragma once

#include "server/model/provider.h"

void openai_write_request(const struct model *model, const struct prompt *prompt, struct buf *body);
