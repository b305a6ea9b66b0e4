/* The server's log: one JSON object a line, on standard error. Safe from any thread. */
#pragma once

#include "base/json/json.h"

enum log_level {
    LOG_LEVEL_INFO,
    LOG_LEVEL_WARN,
    LOG_LEVEL_ERROR,
};

/* Drops lines below `level`. Call before starting threads. */
void log_set_level(enum log_level level);
/* From here on nobody waits for the reader of standard error: a thread writes, and lines for which
 * it has no room are dropped and counted. Call before starting other threads. */
int log_start(struct error *err);
/* Waits until every line is written, or the reader has stalled. Call before exiting. */
void log_flush(void);
int64_t log_dropped(void);

/* A line of plain text, with its newline. */
void log_text(const char *line);
/* `run` is the id of the run concerned, or NULL. */
void log_line(enum log_level level, const char *run, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* A line with the members of `fields`, an object, after its message. */
void log_fields(enum log_level level, const char *message, struct json fields);

#define log_info(...) log_line(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warn(...) log_line(LOG_LEVEL_WARN, __VA_ARGS__)
#define log_error(...) log_line(LOG_LEVEL_ERROR, __VA_ARGS__)
