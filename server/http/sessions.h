/*
 * Browsers that have signed in, and links that let one sign in once. Each stands for a key, which
 * auth.h looks up anew on every request. Kept in memory, by digest; cluster/access.h shares them
 * between servers. For one thread at a time.
 */
#pragma once

#include "base/crypto.h"

#include <stdint.h>

#define SESSION_SECONDS (12 * 3600)
#define LINK_SECONDS (15 * 60)
/* Of each kind. Past it, the oldest ends. */
#define MAX_TICKETS 4096
/* A link is this, then its token. */
#define LINK_PATH "/sign-in?token="

enum ticket_kind {
    TICKET_SESSION,
    TICKET_LINK,
};

struct sessions;

/* `instance` goes into the cookie's name, as the servers of one host share their cookies. */
struct sessions *sessions_new(const char *instance);
/* Accepts NULL. */
void sessions_free(struct sessions *sessions);
/* Makes form tokens that other servers with the same secret take too. */
void sessions_set_secret(struct sessions *sessions, const char *secret);
void sessions_swap_tickets(struct sessions *one, struct sessions *other);
const char *sessions_cookie_name(const struct sessions *sessions);
/* Finds our token in the value of a Cookie header, which may be NULL. Gives "" if there is none. */
void sessions_read_cookie(const struct sessions *sessions, const char *header,
                          char token[DIGEST_SIZE]);

/* `key` is a key's digest, and `now` is in Unix milliseconds. Returns when the ticket expires. */
int64_t ticket_issue(struct sessions *sessions, enum ticket_kind kind, const char *key, int64_t now,
                     char token[DIGEST_SIZE]);
int64_t ticket_expiry(enum ticket_kind kind, int64_t now);
/* One that was issued elsewhere, by the digest of its token. */
void ticket_add(struct sessions *sessions, enum ticket_kind kind, const char *digest,
                const char *key, int64_t expires_at);
/* The digest of the ticket's key, or NULL if it is unknown or has expired. */
const char *ticket_key(const struct sessions *sessions, enum ticket_kind kind, const char *token,
                       int64_t now);
void ticket_end(struct sessions *sessions, enum ticket_kind kind, const char *token);

/* What a form must carry to show that it came from a page served for `credential`. */
void sessions_form_token(const struct sessions *sessions, const char *credential,
                         char token[DIGEST_SIZE]);
