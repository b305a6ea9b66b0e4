/* A finished run as OpenTelemetry spans, worked out from its journal; see
 * docs/operations/telemetry.md. */
#pragma once

#include "server/notify/otlp_settings.h"

struct db;

/* Appends the run's spans to `spans`, with commas between; none if its trace is not
 * sampled. `models` is from models_describe(). Call in a store_read() job. */
int spans_write(struct db *db, const char *run, struct json models, struct sampler sampler,
                struct buf *spans, struct error *err);
/* Replaces what spans_write() wrote with the body of an OTLP request that holds it, in JSON.
 * `resource` is an object of strings. */
void spans_wrap(struct buf *spans, struct json resource);
