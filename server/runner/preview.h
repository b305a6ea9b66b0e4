/*
 * Reads steps' code before it runs, with Python's own parser, in one shared sandbox that is never
 * given code to run. Projects take turns. All on the event loop.
 */
#pragma once

#include "base/json/json.h"
#include "server/sandbox/sandbox.h"

struct preview;
struct previewer;

/* `report` is the worker's `scanned` frame, or absent if `failure` says why there is none.
 * The preview is freed when this returns. */
typedef void preview_done(void *arg, struct json report, const char *failure);

/* As `delayed` of sandbox_handlers. */
typedef void preview_delayed(void *arg, const char *cause);

/* Its sandbox starts when it is first needed. */
struct previewer *previewer_new(struct event_base *base, struct sandbox_pool *pool,
                                const struct sandbox_spec *spec);
/* Every preview must be done or cancelled. */
void previewer_free(struct previewer *previewer);

/* `request` is a `scan` frame, which is copied. `done` runs once, and never before this returns. */
struct preview *previewer_submit(struct previewer *previewer, const char *project,
                                 struct json request, preview_done *done, preview_delayed *delayed,
                                 void *arg);
/* No callback follows. */
void preview_cancel(struct preview *preview);
