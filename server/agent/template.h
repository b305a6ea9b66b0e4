/* Prompt text with slots. */
#pragma once

#include "base/buf.h"
#include "base/embedded.h"

#define PROMPT(name) embedded_text("server/agent/prompts/" name ".txt")
#define SLOTS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Appends `text` with each slot replaced. `slots` alternates "{name}" and its value. Values are
 * not searched for slots. */
void template_fill(struct buf *out, const char *text, const char *const *slots);
