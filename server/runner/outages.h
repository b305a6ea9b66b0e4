/*
 * Which runs try a model again after it has failed. While it is down, one at a time does, as the
 * probe for all. Each reply then lets two more go, so that they return gradually. `{0}` is empty.
 * Times are monotonic.
 */
#pragma once

#include "base/map.h"

#include <stdbool.h>
#include <stdint.h>

/* At most this many of a model's runs are let go at once. */
#define OUTAGE_BATCH 64

struct outages {
    struct map by_name;
};

void outages_free(struct outages *outages);

/* A request begins. `endpoint` stands for where it goes: what was learnt of another is forgotten.
 */
void outages_note_request(struct outages *outages, const char *model, const char *endpoint);
/* Whether no request has gone elsewhere since. If one has, how this one ends says nothing. */
bool outages_is_current(struct outages *outages, const char *model, const char *endpoint);

/* A refusal is a reply too. */
void outages_note_reply(struct outages *outages, const char *model);
/* A request has ended and shown nothing, so the next probe need not wait for it. */
void outages_note_no_news(struct outages *outages, const char *model, int64_t now);
/* Its retries have run out. Returns whether the model is known to work: it has replied from
 * this endpoint, or a run has been seen to wait for it. */
bool outages_note_failure(struct outages *outages, const char *model, int64_t now);
/* For a run that waits for the model, and may try from `retry_at` on: whether it is to now. */
bool outages_admit(struct outages *outages, const char *model, int64_t retry_at, int64_t now);
