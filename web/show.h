/* Small pieces that many pages show. A `limit` is in bytes: a longer text keeps its head and tail,
 * and the functions that take one return whether they showed everything. */
#pragma once

#include "base/mem.h"
#include "server/journal/outline.h"
#include "web/html.h"

/* For each text among many, and for one that must be read in full. */
#define SHOW_BRIEF OUTLINE_EXCERPT
#define SHOW_FULL MIB
/* A larger value is not read to be shown in full, and stays as brief as its outline has it. */
#define SHOW_MAX_READ (6 * SHOW_FULL)

bool show_prose(struct html *out, struct json text, size_t limit);
/* These put a caption, unless it is NULL, over a block. They show nothing for null or "". */
bool show_text(struct html *out, const char *caption, struct json text, size_t limit);
/* With line numbers. */
bool show_code(struct html *out, const char *caption, struct json code, size_t limit);
/* The same, marking the lines that `other` does not have. */
void show_code_against(struct html *out, struct json code, struct json other, size_t limit);
bool show_diff(struct html *out, const char *caption, struct json diff, size_t limit);
/* As JSON, laid out over lines if it is long. */
bool show_value(struct html *out, const char *caption, struct json value, size_t limit);

/* Whether a string has characters that a field could not show. */
bool show_hides_something(struct json text);

/* The start of a text or a value, on one line. */
void show_excerpt(struct html *out, struct json value, size_t limit);
/* An array of strings, each as a chip. */
void show_chips(struct html *out, struct json names);
/* A word such as "failed", coloured for what it means. */
void show_status(struct html *out, struct json status);
void show_run_link(struct html *out, struct json id);
/* A run's task, or what stands for it. */
void show_run_title(struct html *out, struct json run, size_t limit);

/* Says that a queued run waits for its start_at, or for which run. Returns whether it does. */
bool show_holdup(struct html *out, struct json run);

/* How long ago or from now, with the exact time on hover. */
void show_time(struct html *out, struct json time);
void show_duration(struct html *out, int64_t ms);
void show_size(struct html *out, int64_t bytes);
/* "1 step", "2 steps". */
void show_count(struct html *out, int64_t count, const char *noun);
