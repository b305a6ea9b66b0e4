/* A record in the shapes of docs/reference/api/http.md. No I/O. */
#pragma once

#include "server/journal/record.h"
#include "storage/artifacts.h"

/* The run is the members of these two objects together: those that never change, and the rest. */
void render_head(struct buf *out, const struct record *record);
void render_state(struct buf *out, const struct record *record);

/* A step is these two, around each of its calls. `used` holds at least the first call with each
 * target and status, and `artifacts` is an array. */
void render_step_start(struct buf *out, const struct step *step, const struct call *used,
                       int used_count);
void render_step_end(struct buf *out, const struct step *step, struct json artifacts);
void render_artifact(struct buf *out, const struct artifact *artifact);
void render_call(struct buf *out, const struct call *call);
/* What the model said before its code: the nearest thing to the outcome that it expects. */
void render_intent(struct buf *out, const char *key, const struct step *step);
