/*
 * The record checks that events can follow one another, and trusts what is in them, since the
 * runner made them. This checks what is in an event from outside, so that views, replays and forks
 * find what they rely on. No I/O.
 */
#pragma once

#include "server/journal/record.h"

/* Checks the record's last event. Fails with `journal_damaged`. */
int event_schema_check_last(const struct record *record, struct error *err);
