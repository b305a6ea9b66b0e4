/* Trials: forks that are answered from their original's journal, and send no write. */
#pragma once

#include "server/machine/trial/recording.h"

struct db;

/* Whether a fork's request asks for one. */
bool trial_is_asked(struct json body);
/* Checks what a fork's request says of it. */
int trial_check_request(const struct record *source, struct json body, struct error *err);
/* Add "trial" to run.created: for a fork, and for the sub-agent of a trial's call. */
void trial_put(struct buf *data, const char *original, int from_step);
void trial_put_for_sub_agent(struct buf *data, const struct record *parent,
                             const struct call *call);

/* Adds a run of the family, and its sub-agents at any depth, but for those that are not here. With
 * `lean`, results are left out. Fails with `too_large` past what one trial may hold in memory. */
int trial_load(struct db *db, const char *family, const char *run, int64_t from_step, bool lean,
               struct recording *recording, struct error *err);
/* The same for what a record's "trial" names. */
int trial_load_original(struct db *db, const char *family, struct json trial, bool lean,
                        struct recording *recording, struct error *err);
