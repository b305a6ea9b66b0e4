/* Finding the tool calls that a model wrote in its text, in any family's spelling. No I/O. */
#pragma once

#include "base/json/json.h"

/* The name of a call that could not be read, whose `arguments` are the text that was written. */
#define UNREADABLE_CALL "unreadable"

struct call_search {
    const char *text; /* A reply's words, without its reasoning. */
    struct json tools, answer_schema;
    int step;       /* Ids are made from it. */
    bool cut_short; /* The reply hit its token limit. */
};

/* Writes an array of calls, as calling.h describes them. It ends at one that is unreadable, and
 * before any that follows a result that the model made up. Gives the length of the words before
 * the first. Takes linear time. */
size_t text_calls_find(struct buf *out, const struct call_search *search);
