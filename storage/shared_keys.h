/*
 * The signing key and the key for credentials of servers that share a database. They are kept
 * there, encrypted under a secret that the database never sees, so whoever has only the database
 * can neither sign nor read credentials. All of it blocks, for a few tenths of a second. Unless it
 * says otherwise, call each inside a transaction.
 *
 * An envelope is one encrypted copy. It also names the administrator's key, so that all servers
 * have the same. While either is being changed there are two envelopes.
 */
#pragma once

#include "base/buf.h"
#include "storage/directory/signing_key.h"

#define SECRET_VARIABLE "REPRISE_CLUSTER_SECRET"
#define PREVIOUS_SECRET_VARIABLE "REPRISE_PREVIOUS_CLUSTER_SECRET"
#define PREVIOUS_KEY_VARIABLE "REPRISE_PREVIOUS_API_KEY"

struct db;

/* All but the first may be NULL. With no secret, the administrator's key stands for it. */
struct key_secrets {
    char *admin_key, *secret;
    char *previous_admin_key, *previous_secret;
};

#define scoped_key_secrets __attribute__((cleanup(key_secrets_free)))
void key_secrets_free(struct key_secrets *secrets);
/* A warning if the one that encrypts the keys is short enough to guess; or NULL. */
const char *key_secrets_weakness(const struct key_secrets *secrets);

struct shared_keys {
    struct buf signing;     /* In PEM. */
    struct buf credentials; /* As a configured `credential_key`. */
};

#define scoped_shared_keys __attribute__((cleanup(shared_keys_free)))
void shared_keys_free(struct shared_keys *keys);

/* For a server's start. Gives the keys, which it makes if the database is new; the key for
 * credentials is `configured` unless that is NULL. Fails with `wrong_secret` if the secrets do not
 * open them, or if a running server has another key for credentials. */
int shared_keys_join(struct db *db, const struct key_secrets *secrets, const char *configured,
                     struct shared_keys *keys, struct error *err);
/* Only reads. Fails as a start would; a new database passes. */
int shared_keys_check(struct db *db, const struct key_secrets *secrets, struct error *err);
/* Stores a data directory's keys, and records their public key. May be repeated. */
int shared_keys_import(struct db *db, const char *directory, const struct key_secrets *secrets,
                       struct error *err);

/* The rest are transactions of their own. After a failure, close the connection. */

/* Makes the given administrator's key the cluster's. It needs only the cluster's secret. */
int shared_keys_replace_admin(struct db *db, const struct key_secrets *secrets, struct error *err);
/* As signing_key_replace(). Fails with `data_locked` while a server runs. If `accepts_loss`, the
 * secrets need not be the right ones; they then become so, with a new key for credentials. */
int shared_keys_replace_signing(struct db *db, const struct key_secrets *secrets, bool accepts_loss,
                                struct resealing *done, struct error *err);
