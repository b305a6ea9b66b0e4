/* Reading events without their large values, and those values a piece at a time. See
 * server/journal/outline.h. What is read fails with `journal_damaged` unless it is sound. */
#pragma once

#include "server/journal/outline.h"

struct db;

/* SQL: each event as `e`, with its outline as `o` if it has one. */
#define EVENTS_AND_OUTLINES                                                     \
    DIALECT("events e LEFT JOIN outlines o ON o.run = e.run AND o.seq = e.seq", \
            "events e LEFT JOIN LATERAL "                                       \
            "(SELECT * FROM outlines WHERE run = e.run AND seq = e.seq OFFSET 0) o ON true")

/* Stores the event's outline, if it needs one. */
int outlines_add(struct db *db, const struct stored_event *event, struct error *err);
/* Whether just that is stored; or -1. */
int outlines_agree(struct db *db, const struct stored_event *event, struct error *err);

/* `event` has an object for its data: its outline, if it has one. `size` is the whole data's.
 * Returns 0 to go on, 1 to stop, or -1 to fail. */
typedef int outline_visitor(void *arg, const struct stored_event *event, size_t size,
                            struct error *err);
/* Visits the events above `after`, in order, and returns what the last visit did. If `checked`,
 * each must have its number and its hash. */
int outlines_read(struct db *db, const char *run, int64_t after, bool checked,
                  outline_visitor *visit, void *arg, struct error *err);
/* Copies an event to the journal_event `arg`, whose data the caller frees, and stops. */
outline_visitor outlines_take;
/* Reads one event, checked. The caller frees its data. */
int outlines_get(struct db *db, const char *run, int64_t seq, struct journal_event *event,
                 struct error *err);

/* A text with placeholders, on its way out. `{0}` is an empty one. */
struct expansion {
    struct buf text; /* May be added to between reads. Always keeps its last byte. */
    size_t at;       /* How much of it has been given. */
    size_t value_at; /* Likewise, of the value that comes next. */
    struct sha256 *hash;
};

#define EXPANSION_PIECE (256 * KIB)

/* Appends the text with its values, until `piece` holds about EXPANSION_PIECE, or 1 MiB deep in a
 * large event; from PostgreSQL, a 32nd of the value if more. Returns whether any is left; or -1,
 * before the end of a value that has changed. */
int expansion_read(struct db *db, const char *run, struct expansion *expansion, struct buf *piece,
                   struct error *err);
void expansion_free(struct expansion *expansion);
/* Puts in place at once each value of a JSON object that has at most `limit` bytes. */
int outlines_expand(struct db *db, const char *run, struct buf *text, size_t limit,
                    struct error *err);
