/*
 * Large sets of tools, which a model searches instead of reading. No I/O.
 * A run pins a `deferred` tool without its docs and schemas, and gets functions of the type "index"
 * that read them from today's catalog. Their answers are journalled like any other read's.
 */
#pragma once

#include "server/policy/catalog.h"

/* Writes the array that a run pins, from the whole definitions that it is `granted`. A model that
 * `calls_tools` can name only those it was sent, so it also gets a function to call the others. */
void tool_index_pin(struct buf *out, struct json granted, const struct toolset *offered,
                    bool calls_tools);

/* Whether a prompt leaves this pinned tool out. */
bool tool_is_deferred(struct json tool);
/* Whether it is the index's function that calls another. */
bool tool_index_calls(struct json tool);

struct tool_index {
    struct json pinned; /* The run's array. */
    struct json bind;   /* The agent's. */
    const struct toolset *today;
};

/* Appends the text that the index's `function` returns for its validated arguments. */
int tool_index_answer(struct buf *out, const struct tool_index *index, struct json function,
                      struct json arguments, struct error *err);
