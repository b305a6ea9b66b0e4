/* Checkpoints: what a worker saved after a step, under the name that its step.finished gives. They
 * are no part of the journal, and a run does without one that is missing or damaged. */
#pragma once

#include "server/journal/record.h"

struct db;

/* `order` is {"name", "checkpoint", "prunable"}. Deletes each of the last, a list of names, that
 * holds much which the new one does not. Does nothing if the run has been deleted. */
int checkpoints_store(struct db *db, const char *run, struct json order, struct error *err);
/* Appends the latest sound checkpoint of the record's steps, and the latest that is complete. */
int checkpoints_find(struct db *db, const struct record *record, struct buf *latest,
                     struct buf *complete, struct error *err);
