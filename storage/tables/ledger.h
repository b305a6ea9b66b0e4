/* The ledger of writes. server/journal/ledger.h says what its rows mean. */
#pragma once

#include "server/journal/ledger.h"

struct db;
struct ledger_rows;

/* What the events numbered above `after` change. Borrows from the record. No I/O. */
struct ledger_rows *ledger_rows_new(const struct record *record, int64_t after);
/* Once the run has its own row. */
int ledger_rows_store(struct db *db, const struct ledger_rows *rows, struct error *err);
/* Whether the ledger has every write of a whole run, and knows the done ones for done; or -1. */
int ledger_rows_agree(struct db *db, const struct ledger_rows *rows, struct error *err);
void ledger_rows_free(struct ledger_rows *rows);

/* Fills a zeroed answer, which the caller frees even on failure. A write that has been in flight
 * since before `started_at` was cut off by a crash. */
int ledger_ask(struct db *db, const char *project, const struct ledger_question *question,
               int64_t started_at, struct ledger_answer *answer, struct error *err);

/* Visits the family's writes that were not refused, oldest first, with their `request`. That is
 * empty if the run that sent one is not here. */
int ledger_list(struct db *db, const char *family,
                void (*visit)(void *arg, const struct recorded_write *write), void *arg,
                struct error *err);
/* The last server that was deposed while sending the write, and is not known to have stopped; 0 if
 * there is none; or -1. */
int64_t ledger_deposed_sender(struct db *db, const char *family, const char *id, struct error *err);
/* Visits the runs that wait on a doubt which has ended, each with the id of its wait. */
int ledger_find_resolved(struct db *db, void (*visit)(void *arg, const char *run, const char *wait),
                         void *arg, struct error *err);
