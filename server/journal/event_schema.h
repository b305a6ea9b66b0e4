/*
 * Checks an imported event against event_table.h, and for what no one field's type can say, so that
 * views, replays and forks find what they rely on. No I/O.
 */
#pragma once

#include "server/journal/record.h"

/* Checks the record's last event. Fails with `journal_damaged`. */
int event_schema_check_last(const struct record *record, struct error *err);
