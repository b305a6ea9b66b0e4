/*
 * Reads steps' code before it runs, with Python's own parser, in one shared sandbox that is never
 * given code to run. Requests are answered in order. All on the event loop.
 */
#pragma once

#include "base/json/json.h"
#include "server/sandbox/sandbox.h"

struct scan;
struct scanner;

/* `report` is the worker's `scanned` frame, or absent if `failure` says why there is none.
 * The scan is freed when this returns. */
typedef void scan_done(void *arg, struct json report, const char *failure);

/* As `delayed` of sandbox_handlers. It may cancel its own scan. */
typedef void scan_delayed(void *arg, const char *cause);

/* Its sandbox starts when it is first needed. */
struct scanner *scanner_new(struct event_base *base, struct sandbox_pool *pool,
                            const struct sandbox_spec *spec);
/* Every scan must be done or cancelled. */
void scanner_free(struct scanner *scanner);

/* `request` is a `scan` frame, which is copied. `done` runs once, and never before this returns. */
struct scan *scanner_submit(struct scanner *scanner, struct json request, scan_done *done,
                            scan_delayed *delayed, void *arg);
/* No callback follows. */
void scan_cancel(struct scan *scan);
