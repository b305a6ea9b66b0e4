/*
 * A conversation is stored once. A follow-up's run.created names the turn before it, and its record
 * begins with that turn's finished steps and their calls, marked `from_journal`. No I/O.
 */
#pragma once

#include "server/journal/record.h"

/* A new record for the run `id`, whose run.created must name `earlier` as its `earlier_turn`. Takes
 * the caller's hold on `earlier`, and copies its steps and calls only if it has another holder.
 * With NULL it is record_new(). Fails with `journal_damaged` unless turn_can_be_followed(). */
struct record *turn_after(struct record *earlier, const char *id, struct error *err);
/* It has ended, and has a finished step that it does not refer to. */
bool turn_can_be_followed(const struct record *record);
/* The id of the turn that lies `back` before the record: from 1 to `earlier.count`. */
const char *turn_before(const struct record *record, int back);
/* Makes `err`, which is about an earlier turn of `run`, a `journal_damaged` that says so, unless it
 * is the server's own fault. Returns -1. */
int turn_damaged(const char *run, struct error *err);
/* Fails likewise unless `head`, the last hash of `turn` or else "", is the one `named`. */
int turn_check_head(const char *run, const char *turn, const char *head, const char *named,
                    struct error *err);

/* The data of a run's events, which lasts as long as its record or a later turn's. For record.c. */
struct turn_texts *turn_texts_new(const char *id);
void turn_texts_take(struct turn_texts *texts, char *data);
void turn_texts_release(struct turn_texts *texts);
