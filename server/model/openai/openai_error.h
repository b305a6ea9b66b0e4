/* The many shapes of an OpenAI-compatible server's errors. */
#pragma once

#include "server/model/provider.h"

/* Whether a body or event that came with a status of 2xx is an error all the same. */
bool openai_is_error(struct json document);
/* Sets the answer's fault. `document` is `text` parsed, or absent if that is not JSON. */
void openai_read_error(const struct model *model, int status, struct json document,
                       const char *text, struct answer *answer);
