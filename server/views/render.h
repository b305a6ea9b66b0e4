/* A record in the shapes of docs/api.md. No I/O. */
#pragma once

#include "server/journal/record.h"

/* The run is the members of these two objects together: those that never change, and the rest. */
void render_head(struct buf *out, const struct record *record);
void render_state(struct buf *out, const struct record *record);

/* `artifacts` is the step's, as artifact_write() gives them. */
void render_step(struct buf *out, const struct record *record, const struct step *step,
                 struct json artifacts);
void render_call(struct buf *out, const struct call *call);
/* What the model said before its code: the nearest thing to the outcome that it expects. */
void render_intent(struct buf *out, const char *key, const struct step *step);
