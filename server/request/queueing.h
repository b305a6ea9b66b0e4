/* A request's `priority`, `start_at` and `concurrency_key`, and what it inherits of them. */
#pragma once

#include "server/journal/record.h"

#define QUEUEING_FIELDS "priority", "start_at", "concurrency_key"

int queueing_check_priority(struct json body, struct error *err);
/* Adds them to the data of run.created, which it frees if it fails. What `body` leaves out comes
 * from `inherited`, the data of another run.created, which may be absent. A `start_at` is never
 * inherited. */
int queueing_put(struct buf *data, struct json body, struct json inherited, struct error *err);
