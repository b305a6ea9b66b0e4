/*
 * Tokens by name, which a run's calls may carry and which no reply may hold. A set never changes,
 * so any thread may hold one. NULL is the empty set, and every function here accepts it.
 */
#pragma once

#include "base/json/json.h"
#include "server/policy/tool_outcome.h"

struct credentials;
struct endpoint;

struct credential {
    const char *name; /* NULL for a value that is only scrubbed, as one that has been renewed is. */
    const char *value;    /* With "", the set has none of that name, whatever a later item says. */
    const char *supplier; /* The name of the key that gave it, or "". */
};

/* Copies the items. Of those with one name, the first counts, and the rest are only scrubbed. */
struct credentials *credentials_new(const struct credential *items, size_t count);
/* One more holder, which calls credentials_free() too. */
struct credentials *credentials_hold(const struct credentials *set);
void credentials_free(struct credentials *set);
#define scoped_credentials __attribute__((cleanup(credentials_free_indirect)))
void credentials_free_indirect(struct credentials **set);

/* Appends a request's body, on one line and without its "credentials". */
void credentials_strip(struct buf *rest, struct json body);
/* Reads that member. No error repeats a value. */
int credentials_read(struct json body, const char *supplier, struct credentials **given,
                     struct error *err);

/* All of both, where `first` wins. */
struct credentials *credentials_join(const struct credentials *first,
                                     const struct credentials *second);
/* The same, but it forgets the oldest values once there are many. */
struct credentials *credentials_renew(const struct credentials *given,
                                      const struct credentials *earlier);
/* What a run that `key` derives from another has: those that other keys gave are only scrubbed.
 * With NULL, all are. */
struct credentials *credentials_inherit(const struct credentials *source, const char *key);
/* Whether a key other than this one gave any that can be sent. */
bool credentials_are_anothers(const struct credentials *set, const char *key);
/* NULL if the set has none of that name. */
const char *credentials_value(const struct credentials *set, const char *name);

/* Those that one request needs. Starts as `{0}`. */
struct credential_use {
    struct credential_names sent, missing;
};

/* As credentials_value(), and takes note of it. A request that misses one must not be sent. */
const char *credentials_lend(const struct credentials *set, const char *name,
                             struct credential_use *use);
/* Sets those of the service's headers that take credentials. Returns whether none is missing. */
bool credentials_add_headers(const struct credentials *set, const struct endpoint *service,
                             struct endpoint *request, struct credential_use *use);
/* Names in the request's outcome those that it missed, or that the service rejected. */
void credential_use_judge(const struct credential_use *use, struct tool_outcome *outcome);

/* Puts "[secret]" for each value, in every spelling that scrubber.h knows. */
void credentials_scrub(const struct credentials *set, struct buf *text);
/* The same for a reply that stays valid JSON if it was. */
void credentials_scrub_reply(const struct credentials *set, struct buf *reply);

/* The object from the set's masks to their pieces (masks.h), or absent. */
struct json credentials_masks(const struct credentials *set);
/* Adds to `*given` the masks of a request, which may be absent, with those that the run has `held`.
 * Fails if those are another key's, or if there are too many. */
int credentials_add_masks(struct credentials **given, const struct credentials *held,
                          struct json masks, const char *supplier, struct error *err);
void credentials_unmask(const struct credentials *set, struct buf *text);

/* Appends the set as text that only `key` opens, and only for the same `owner`. */
void credentials_encrypt(const struct credentials *set, const char *key, const char *owner,
                         struct buf *out);
/* NULL if the text is another key's or owner's, or has been changed. */
struct credentials *credentials_decrypt(const struct buf *text, const char *key, const char *owner);
