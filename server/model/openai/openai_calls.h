/* Tool calls in a chat completion, and what must be sent back with them. */
#pragma once

#include "server/model/provider.h"

/* Reads the calls and signed reasoning of a whole message, or else of one delta. */
void openai_read_calls(struct json message, bool whole, struct answer *answer);
bool openai_write_echo(const struct answer *answer, struct buf *echo);
