/*
 * Keys, sessions and sign-in links where servers share a database. Each server answers from its own
 * copy, and catches up with the database each second and when asked. All who ask meanwhile share
 * one read, and reads are spaced, so unknown keys cannot load the database. All on the event loop.
 */
#pragma once

#include "server/http/auth.h"
#include "server/http/sessions.h"
#include "storage/store.h"

struct access;

/* Keeps the keys and sessions of `auth` up to date. `secret` is the same on every server. */
struct access *access_new(struct event_base *base, struct auth *auth, const char *secret);
/* Fails all who wait, and reads no more. */
void access_close(struct access *access);
/* After the store has closed. Accepts NULL. */
void access_free(struct access *access);

/* Asks for a read that sees all that is committed by now, and gives its number. */
int64_t access_ask(struct access *access);
/* Whether that read, or a later one, has succeeded. */
bool access_has(const struct access *access, int64_t number);
/* Whether the copy is much younger than a lease lasts. It is not in a server that has just woken,
 * and has yet to learn that another holds its projects, and may have revoked keys. */
bool access_is_recent(const struct access *access);
/* Asks, and calls `done` after that read; before this returns only if it is closed. */
void access_await(struct access *access, store_done *done, void *arg);

struct new_ticket {
    char token[DIGEST_SIZE];
    int64_t expires_at;
};

/* As ticket_issue() and ticket_end(), but for every server. Where `auth` has no `access`, they
 * change only its memory, and call `done` before they return. `done` may be NULL. */
void access_issue_ticket(const struct auth *auth, enum ticket_kind kind, const char *key,
                         struct new_ticket *ticket, store_done *done, void *arg);
/* Fails with ERR_NOT_FOUND for all but the one caller that has ended it. */
void access_end_ticket(const struct auth *auth, enum ticket_kind kind, const char *token,
                       store_done *done, void *arg);
