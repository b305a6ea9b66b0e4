/* Writing a request for a chat completion. */
#pragma once

#include "server/model/provider.h"

void openai_write_request(const struct model *model, const struct prompt *prompt, struct buf *body);
/* Whether the parameter "cache_control" is sent on parts of messages, as Anthropic's API has it. */
bool openai_marks_cache(const struct model *model);
/* Writes the members that describe a schema for the reply. */
void openai_put_reply_schema(struct buf *out, struct json schema);
