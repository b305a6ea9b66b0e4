#include "storage/shared_keys.h"

#include "base/file.h"
#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "storage/credentials/key.h"
#include "storage/db.h"
#include "storage/directory/key_file.h"
#include "storage/directory/meta.h"

#include <string.h>

#define CONTEXT "reprise shared keys 1"
#define SHORT_SECRET 16
#define GUESSABLE                                                                                  \
    " has fewer than 16 characters, so whoever has a copy of the database may guess it, and then " \
    "sign journals and read credentials. Use what `openssl rand -hex 32` prints"

/* A server that starts on a dead one's data directory is about to depose it. */
#define OTHER_SERVERS                                                                     \
    "key_users JOIN servers USING (epoch) WHERE state NOT IN ('deposed', 'stopped') AND " \
    "node != (SELECT node FROM servers WHERE epoch = own_epoch())"

/* What a search for an envelope found. */
struct opening {
    int64_t envelopes;
    bool secret_fits; /* Whatever the administrator's key. The keys are then read. */
    int64_t id;       /* Of the envelope that both fit, or 0. */
};

void key_secrets_free(struct key_secrets *secrets)
{
    free(secrets->admin_key);
    free(secrets->secret);
    free(secrets->previous_admin_key);
    free(secrets->previous_secret);
}

void shared_keys_free(struct shared_keys *keys)
{
    buf_free(&keys->signing);
    buf_free(&keys->credentials);
}

/* Servers that start at once take turns, and each sees what the last one stored. */
static int lock(struct db *db, struct error *err)
{
    return db_run(db, err, "LOCK TABLE key_envelopes IN SHARE ROW EXCLUSIVE MODE", "");
}

static int open_envelope(struct db *db, const char *secret, const char *admin_key,
                         struct shared_keys *keys, struct opening *found, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err, "SELECT id, salt, encrypted FROM key_envelopes ORDER BY superseded, id DESC", "");
    char admin_digest[DIGEST_SIZE], wrapping_key[DIGEST_SIZE];
    int more = 0;

    *found = (struct opening){0};
    sha256_hex(admin_key, strlen(admin_key), admin_digest);
    while (!found->id && (more = db_step(db, stmt, err)) > 0) {
        scoped_buf struct buf encrypted = {0}, plain = {0};
        found->envelopes++;
        buf_add(&encrypted, db_bytes(stmt, 2), db_size(stmt, 2));
        key_from_password(secret, db_text(stmt, 1), wrapping_key);
        if (!aead_decrypt(wrapping_key, CONTEXT, &encrypted, &plain))
            continue;
        found->secret_fits = true;
        shared_keys_free(keys);
        json_decode(json_get(json_of(&plain), "signing"), &keys->signing);
        json_decode(json_get(json_of(&plain), "credentials"), &keys->credentials);
        if (json_is(json_get(json_of(&plain), "admin"), admin_digest))
            found->id = db_int64(stmt, 0);
    }
    return more < 0 ? -1 : 0;
}

static const char *secret_of(const struct key_secrets *secrets)
{
    return secrets->secret ?: secrets->admin_key;
}

const char *key_secrets_weakness(const struct key_secrets *secrets)
{
    if (strlen(secret_of(secrets)) >= SHORT_SECRET)
        return NULL;
    return secrets->secret ? SECRET_VARIABLE GUESSABLE : "the administrator's key" GUESSABLE;
}

/* Returns its id, or -1. */
static int64_t add_envelope(struct db *db, const struct key_secrets *secrets,
                            const struct shared_keys *keys, struct error *err)
{
    char admin_digest[DIGEST_SIZE], salt[DIGEST_SIZE], wrapping_key[DIGEST_SIZE];
    scoped_buf struct buf plain = {0}, encrypted = {0};

    sha256_hex(secrets->admin_key, strlen(secrets->admin_key), admin_digest);
    json_open(&plain, NULL, '{');
    json_put_str(&plain, "admin", admin_digest);
    json_put_str(&plain, "signing", buf_str(&keys->signing));
    json_put_str(&plain, "credentials", buf_str(&keys->credentials));
    json_close(&plain, '}');
    random_hex(salt);
    key_from_password(secret_of(secrets), salt, wrapping_key);
    aead_encrypt(wrapping_key, CONTEXT, &plain, &encrypted);
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "INSERT INTO key_envelopes (salt, encrypted) VALUES (?, ?) RETURNING id",
                 "sb", salt, encrypted.data, encrypted.len);
    return db_step(db, stmt, err) < 0 ? -1 : db_int64(stmt, 0);
}

static bool is_changing(const struct key_secrets *secrets)
{
    return secrets->previous_admin_key || secrets->previous_secret;
}

static int refuse(const struct key_secrets *secrets, bool secret_fits, struct error *err)
{
    const char *advice = is_changing(secrets)
                             ? "Nor do the previous ones that were given fit. Nothing was changed"
                             : "Nothing was changed";

    if (secret_fits)
        return error_set(
            err, ERR_CONFLICT, "wrong_secret",
            "the administrator's key is not that of this database's servers. %s. "
            "Set REPRISE_API_KEY to theirs. To change it, also set " PREVIOUS_KEY_VARIABLE
            " to the old one; if that is lost, run `reprise key "
            "replace admin`",
            advice);
    return error_set(err, ERR_CONFLICT, "wrong_secret",
                     "%s does not open the keys in this database. %s. Give every server the same "
                     "REPRISE_API_KEY, and the same " SECRET_VARIABLE " if any has one. To change "
                     "either, also set " PREVIOUS_KEY_VARIABLE " or " PREVIOUS_SECRET_VARIABLE
                     " to the old one. If it is lost, run `reprise key replace signing "
                     "--accept-loss`",
                     secrets->secret ? SECRET_VARIABLE : "the administrator's key", advice);
}

static int public_key_of(const struct shared_keys *keys, char out[DIGEST_SIZE], struct error *err)
{
    struct seal_key *key = seal_key_parse(&keys->signing);

    if (!key)
        return directory_fault(err, "the signing key is not an Ed25519 private key in PEM");
    memcpy(out, seal_public_key(key), DIGEST_SIZE);
    seal_key_free(key);
    return 0;
}

/* Leaves `keys` empty if the database is new. Gives the id 0 if only the previous secrets fit. */
static int open_keys(struct db *db, const struct key_secrets *secrets, struct shared_keys *keys,
                     int64_t *id, struct error *err)
{
    const char *previous_admin_key = secrets->previous_admin_key ?: secrets->admin_key;
    const char *previous_secret = secrets->previous_secret ?: secrets->secret ?: previous_admin_key;
    struct opening found, previous = {0};
    char recorded[DIGEST_SIZE], actual[DIGEST_SIZE];

    if (open_envelope(db, secret_of(secrets), secrets->admin_key, keys, &found, err) < 0 ||
        (!found.id && is_changing(secrets) &&
         open_envelope(db, previous_secret, previous_admin_key, keys, &previous, err) < 0) ||
        meta_get(db, META_SIGNING_KEY, recorded, err) < 0)
        return -1;
    *id = found.id;
    if (!found.envelopes && !*recorded)
        return 0;
    if (!found.envelopes)
        return directory_fault(err, "the database has lost its keys. Nothing was changed. Restore "
                                    "the table key_envelopes, or run `reprise key replace signing "
                                    "--accept-loss`");
    if (!found.id && !previous.id)
        return refuse(secrets, found.secret_fits || previous.secret_fits, err);
    if (public_key_of(keys, actual, err) < 0)
        return -1;
    if (strcmp(recorded, actual) != 0)
        return directory_fault(err,
                               "the database records another public key than that of its signing "
                               "key, %s, so it has been changed. Restore it from a backup",
                               actual);
    return 0;
}

int shared_keys_check(struct db *db, const struct key_secrets *secrets, struct error *err)
{
    scoped_shared_keys struct shared_keys keys = {0};
    int64_t id;

    return open_keys(db, secrets, &keys, &id, err);
}

static void make_credential_key(struct shared_keys *keys)
{
    char fresh[DIGEST_SIZE];

    random_hex(fresh);
    buf_puts(&keys->credentials, fresh);
}

static int record_public_key(struct db *db, const struct shared_keys *keys, struct error *err)
{
    char public_key[DIGEST_SIZE];

    if (public_key_of(keys, public_key, err) < 0)
        return -1;
    return meta_set(db, META_SIGNING_KEY, public_key, err);
}

static int supersede_others(struct db *db, int64_t id, struct error *err)
{
    return db_run(db, err, "UPDATE key_envelopes SET superseded = (id != ?)", "i", id);
}

/* Not while the previous secrets are still given, so that the change can be rolled back. */
static int remove_superseded(struct db *db, int64_t id, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "WITH removed AS (DELETE FROM key_envelopes WHERE superseded AND id != ? AND "
                 "id NOT IN (SELECT envelope FROM " OTHER_SERVERS ") RETURNING id) "
                 "SELECT count(*), (SELECT count(*) FROM key_envelopes) - 1 FROM removed",
                 "i", id);

    if (db_step(db, stmt, err) < 0)
        return -1;
    if (db_int64(stmt, 0) < db_int64(stmt, 1))
        log_warn(NULL, "a change of the administrator's key or the cluster's secret is not "
                       "finished: both the old and the new one open the keys");
    else if (db_int64(stmt, 0))
        log_info(NULL,
                 "the previous administrator's key or cluster's secret opens the keys no more");
    return 0;
}

static int register_user(struct db *db, int64_t id, const struct shared_keys *keys,
                         const char *configured, struct error *err)
{
    char digest[DIGEST_SIZE];

    sha256_hex2(keys->credentials.data, keys->credentials.len, configured, strlen(configured),
                digest);
    scoped_stmt struct stmt *stmt = db_query(
        db, err, "SELECT 1 FROM " OTHER_SERVERS " AND expires_at > now() AND credential_key != ?",
        "s", digest);
    int differs = db_step(db, stmt, err);
    if (differs)
        return differs < 0 ? -1
                           : error_set(err, ERR_CONFLICT, "wrong_secret",
                                       "a running server has another credential_key, so neither "
                                       "could read the credentials that the other stores. Give "
                                       "every server the same, or none. To change it, stop all");
    return db_run(db, err, "INSERT INTO key_users VALUES (own_epoch(), ?, ?)", "is", id, digest);
}

int shared_keys_join(struct db *db, const struct key_secrets *secrets, const char *configured,
                     struct shared_keys *keys, struct error *err)
{
    int64_t id;

    shared_keys_free(keys);
    if (lock(db, err) < 0 || open_keys(db, secrets, keys, &id, err) < 0)
        return -1;
    if (!keys->signing.len) {
        make_credential_key(keys);
        if (seal_key_generate(&keys->signing, err) < 0 || record_public_key(db, keys, err) < 0)
            return -1;
    }
    id = id ?: add_envelope(db, secrets, keys, err);
    /* A plain digest of the administrator's key would be a quick way to test guesses. */
    if (id < 0 || meta_set(db, META_ADMIN_KEY, NULL, err) < 0 ||
        register_user(db, id, keys, configured ?: keys->credentials.data, err) < 0)
        return -1;
    if (configured) {
        buf_truncate(&keys->credentials, 0);
        buf_puts(&keys->credentials, configured);
    }
    return is_changing(secrets) ? supersede_others(db, id, err) : remove_superseded(db, id, err);
}

static int read_directory(const char *directory, struct shared_keys *keys, struct error *err)
{
    scoped_free char *path = xprintf("%s/" SIGNING_KEY_FILE, directory);
    struct credential_key *key = credential_key_open(directory, NULL, err);

    if (!key)
        return -1;
    buf_puts(&keys->credentials, credential_key_text(key));
    credential_key_free(key);
    return file_read(path, KEY_FILE_MAX_BYTES, &keys->signing, err);
}

static int has_envelopes(struct db *db, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(db, err, "SELECT 1 FROM key_envelopes LIMIT 1", "");

    return db_step(db, stmt, err);
}

int shared_keys_import(struct db *db, const char *directory, const struct key_secrets *secrets,
                       struct error *err)
{
    scoped_shared_keys struct shared_keys own = {0}, stored = {0};
    int64_t id;

    if (read_directory(directory, &own, err) < 0 || lock(db, err) < 0 ||
        meta_set(db, META_ADMIN_KEY, NULL, err) < 0)
        return -1;
    int is_repeat = has_envelopes(db, err);
    if (!is_repeat)
        return record_public_key(db, &own, err) < 0 || add_envelope(db, secrets, &own, err) < 0 ? -1
                                                                                                : 0;
    if (is_repeat < 0 || open_keys(db, secrets, &stored, &id, err) < 0)
        return -1;
    if (strcmp(buf_str(&own.signing), buf_str(&stored.signing)) != 0)
        return error_set(err, ERR_CONFLICT, "data_foreign",
                         "the database already has another signing key than that of %s", directory);
    return 0;
}

int shared_keys_replace_admin(struct db *db, const struct key_secrets *secrets, struct error *err)
{
    scoped_shared_keys struct shared_keys keys = {0};
    struct opening found;

    if (db_run(db, err, "BEGIN", "") < 0 || lock(db, err) < 0 ||
        open_envelope(db, secret_of(secrets), secrets->admin_key, &keys, &found, err) < 0)
        return -1;
    if (!found.secret_fits)
        return refuse(secrets, false, err);
    int64_t id = found.id ?: add_envelope(db, secrets, &keys, err);
    return id < 0 || supersede_others(db, id, err) < 0 ? -1 : db_run(db, err, "COMMIT", "");
}

/* One that is only frozen would wake up with the former key, so its fence is closed. */
static int shut_out_servers(struct db *db, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "SELECT 1 FROM servers WHERE state NOT IN ('deposed', 'stopped') AND expires_at > now()",
        "");
    int runs = db_step(db, stmt, err);

    if (runs)
        return runs < 0 ? -1
                        : error_set(err, ERR_CONFLICT, "data_locked",
                                    "a server is using the database; stop them all first");
    return db_run(db, err, "UPDATE fences SET closed = true WHERE NOT closed", "");
}

int shared_keys_replace_signing(struct db *db, const struct key_secrets *secrets, bool accepts_loss,
                                struct resealing *done, struct error *err)
{
    scoped_shared_keys struct shared_keys keys = {0};
    int64_t id;

    *done = (struct resealing){0};
    if (db_run(db, err, "BEGIN", "") < 0 || lock(db, err) < 0 || shut_out_servers(db, err) < 0 ||
        (open_keys(db, secrets, &keys, &id, err) < 0 &&
         !(accepts_loss && err->kind == ERR_CONFLICT)) ||
        meta_get(db, META_SIGNING_KEY, done->former, err) < 0 ||
        (keys.signing.len && public_key_of(&keys, done->former, err) < 0))
        return -1;
    if (!keys.credentials.len)
        make_credential_key(&keys);
    buf_truncate(&keys.signing, 0);
    if (signing_key_reseal(db, &keys.signing, done, err) < 0 ||
        db_run(db, err, "DELETE FROM key_envelopes", "") < 0)
        return -1;
    return add_envelope(db, secrets, &keys, err) < 0 ? -1 : db_run(db, err, "COMMIT", "");
}
