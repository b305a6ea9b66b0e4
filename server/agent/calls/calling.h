/*
 * Agents that call tools instead of writing code. Their calls are turned into a step of Python, so
 * that they are previewed, approved, journalled and replayed like any other. No I/O.
 * A call is {"id", "name", "arguments"}, where `arguments` is a string, as the model wrote it.
 */
#pragma once

#include "base/json/json.h"

#define FINAL_ANSWER "final_answer"

/* Writes the array of {"name", "description", "parameters"} that the model may call, with
 * final_answer last. `answer_schema` may be absent. */
void calling_put_tools(struct buf *out, const char *key, struct json tools,
                       struct json answer_schema);

/* Writes the calls in the order of their results: as given, but with a final answer last. */
void calling_put_ordered(struct buf *out, struct json calls);
/* Appends the calls as the text protocol spells them. */
void calling_as_text(struct buf *out, struct json calls);
/* Appends Python whose value is a list with each of the ordered calls' results, as text. */
void calling_as_python(struct buf *out, struct json calls, struct json tools,
                       struct json answer_schema);
/* For a step that was stopped before it had that list. Writes one from `made`, its recorded calls:
 * an array of {"target", "arguments", "result" or "error"}. A call with no record has null. */
void calling_put_results(struct buf *out, struct json calls, struct json tools, struct json made);

/* Writes to an empty `out` a reply that is itself the answer: its text, which ends with a NUL, or
 * with a schema the value that it spells. */
void calling_put_plain_answer(struct buf *out, const char *text, size_t len,
                              struct json answer_schema);
/* Writes the answer of the first call to final_answer that gives one, or nothing. */
void calling_put_final_answer(struct buf *out, struct json calls, struct json answer_schema);
void calling_answer_as_python(struct buf *out, struct json answer);
/* The JSON value that is all of `text`, or of its only code fence, which need not be closed; or
 * absent. */
struct json calling_whole_json(const char *text, size_t len);
