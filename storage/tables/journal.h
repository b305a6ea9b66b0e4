/* The events of each run, and their seals. */
#pragma once

#include "base/json/json.h"
#include "server/journal/record.h"
#include "server/journal/seal.h"

struct db;

int journal_append(struct db *db, const struct stored_event *event, struct error *err);
/* Visits the run's events whose number is above `after`, in order. */
int journal_read(struct db *db, const char *run, int64_t after, event_visitor *visit, void *arg,
                 struct error *err);

struct turn_name {
    char run[ID_SIZE];
    char head[DIGEST_SIZE]; /* As the turn after it has it; "" for the run itself. */
};

/* The run, and then the turns that it refers to, back to the first. The caller frees `*turns`, even
 * on failure. Fails with `journal_damaged` if one of those is missing, and checks no hash. */
int journal_list_turns(struct db *db, const char *run, struct turn_name **turns, int *count,
                       struct error *err);
/* Reads a run's whole journal, and those of its earlier turns. Fails with `not_found` or
 * `journal_damaged`. */
struct record *journal_load(struct db *db, const char *id, struct error *err);
/* The same, but with record_restore_outline() for large results. Takes `loaded`, the run's
 * record or NULL, and returns that instead if the journal has its last event. */
struct record *journal_load_outlined(struct db *db, const char *id, struct record *loaded,
                                     struct error *err);
/* As journal_load(), but a lean record. */
struct record *journal_load_lean(struct db *db, const char *id, struct error *err);
/* Visits all the run's events, with only their `type` and `at`. */
int journal_read_times(struct db *db, const char *run, event_visitor *visit, void *arg,
                       struct error *err);

int journal_add_seal(struct db *db, const char *run, const struct seal *seal, struct error *err);
/* The caller frees `*seals`, even on failure. */
int journal_read_seals(struct db *db, const char *run, struct seal **seals, size_t *count,
                       struct error *err);

/* Whether the run's own journal has an event of that type; or -1. */
int journal_has_event(struct db *db, const char *run, const char *type, struct error *err);
