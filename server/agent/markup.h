/*
 * The marks that models put around code, reasoning and made-up output. Private to this library.
 * Text here ends with a NUL, holds no other, and has no carriage return.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define FENCE_MIN 3

enum language {
    LANGUAGE_NONE,
    LANGUAGE_PYTHON,
    LANGUAGE_OUTPUT,    /* Claims to be what some code printed. */
    LANGUAGE_MARKDOWN,  /* May hold fences of its own. */
    LANGUAGE_REASONING, /* Likewise. */
    LANGUAGE_OTHER,
};

struct fence {
    char mark; /* '`' or '~'. */
    size_t width;
    enum language language;
    const char *body; /* After the label and its attributes. */
    bool alone;       /* Nothing but these is on the rest of the line. */
};

const char *skip_blanks(const char *at);
const char *skip_space(const char *at);
/* Whether only blanks are left on the line. */
bool ends_line(const char *at);
/* How many times the byte at `at`, which is not NUL, stands in a row. */
size_t run_length(const char *at);

bool markup_fence(const char *at, struct fence *fence);
/* Each of these gives the end of the tag that starts at `at`, or NULL. Case does not matter. */
const char *markup_opening_tag(const char *at, const char *name);
const char *markup_closing_tag(const char *at, const char *name);
const char *markup_reasoning_opener(const char *at);
const char *markup_reasoning_closer(const char *at);

/* If the line starts by announcing what code printed, the end of that heading; otherwise NULL. */
const char *markup_observation(const char *line);
