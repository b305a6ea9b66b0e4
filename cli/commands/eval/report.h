/* What `reprise eval` found, for people and for programs. */
#pragma once

#include "base/json/json.h"

/* Writes {"agent", "cases", "passed", "steps", "input_tokens", "output_tokens", "cost_usd",
 * "seconds", "writes_attempted", "failures", "results"} from an array of one agent's results. */
void eval_summarize(struct buf *out, const char *agent, struct json results);
/* Prints an array of those side by side. */
void eval_print(struct json summaries);
