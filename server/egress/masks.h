/*
 * Masks stand in a journal for values that its sandbox must see, such as an API key in the
 * environment. What they stand for is kept with the run's credentials. The worker takes them off
 * the environment, and puts them on what it reports; see server/worker/masks.py.
 *
 * A mask covers a piece of a value: a short run of characters that JSON never escapes. So it can
 * be exchanged in text that has been encoded any number of times, which grows only a few fold.
 */
#pragma once

#include "base/crypto.h"
#include "base/json/json.h"
#include "base/map.h"

/* Of the object from masks to their pieces that one run has. */
#define MASKS_MAX_KIB 256

/* The masks of one request. */
struct masking {
    char salt[DIGEST_SIZE]; /* A secret, so that a mask cannot confirm a guess. */
    struct buf masks;       /* An object from each to its piece; or empty. */
};

/* Writes an object of strings, or an absent one, with each value masked. Once for each `masking`.
 */
void masks_put(struct buf *out, const char *key, struct json variables, struct masking *masking);
/* Whether masks come off a request's header of that name as it is sent. Rules and reviewers must
 * see the rest of a call as it is. */
bool masks_cover_header(const char *name);
bool masks_are_in(struct json text);
/* Takes off those that `pieces` has. */
void masks_remove(const struct map *pieces, struct buf *text);
