/* A finished run as OpenTelemetry spans, worked out from its journal; see docs/telemetry.md. */
#pragma once

#include "base/json/json.h"

struct db;

/* Whether it is a W3C traceparent header that a run can continue. */
bool traceparent_valid(const char *header);

/* Adds the run's spans to the JSON array that `out` has open; none if its caller's trace is not
 * sampled. `models` is from models_describe(). Call in a store_read() job. */
int spans_write(struct db *db, const char *run, struct json models, struct buf *out,
                struct error *err);
/* Adds an item to an array of attributes. */
void spans_put_attribute(struct buf *out, const char *key, const char *value);
