/* The prompts that depend on an agent's style and its own templates. No I/O.
 * `agent` is the resolved agent, as for prompt.h. */
#pragma once

#include "server/agent/prompt.h"

/* `native` says that the model is sent the tools apart from the text. */
void briefing_system(struct buf *out, struct json agent, struct json tools, struct json runtime,
                     bool native);
void briefing_task(struct buf *out, struct json agent, struct json task, struct json variables);
/* Asks for a plan, and then sets the plan before the model. */
void briefing_ask_plan(struct buf *out, struct json agent);
void briefing_plan(struct buf *out, const char *plan);
void briefing_ask_best_effort(struct buf *out, struct json agent);
/* Stands for the steps up to `last`, once they no longer fit. */
void briefing_dropped(struct buf *out, int last);
/* What follows a final answer when the run goes on. `problem` is why it was refused, or NULL. */
void briefing_answer(struct buf *out, const char *problem);
/* The same for one that an unread message holds back. */
void briefing_answer_held(struct buf *out);
/* Passes on a caller's message, which is a string. */
void briefing_message(struct buf *out, struct json text);

/* What a tool-calling agent is told after a step: all of it in `text`, and in `results` as an array
 * with a string for each of `calls`. */
void briefing_results(struct buf *text, struct buf *results, struct json calls,
                      const struct observation *observation);
