#include "storage/directory/signing_key.h"

#include "base/file.h"
#include "base/mem.h"
#include "storage/db.h"
#include "storage/directory/key_file.h"
#include "storage/directory/meta.h"
#include "storage/tables/journal.h"

#include <stdio.h>
#include <string.h>

#define WAY_ON                                                                                 \
    "Nothing was changed. Put it back, or copy it from a backup. If it is lost, run `reprise " \
    "key replace signing`"

struct seal_key *signing_key_open(const char *directory, struct error *err)
{
    scoped_free char *path = xprintf("%s/" SIGNING_KEY_FILE, directory);
    scoped_buf struct buf pem = {0};

    if (file_read(path, KEY_FILE_MAX_BYTES, &pem, err) < 0 && err->kind != ERR_TOO_LARGE)
        return NULL;
    struct seal_key *key = seal_key_parse(&pem);
    if (!key)
        directory_fault(err, "%s %s. " WAY_ON, path,
                        pem.len ? "is cut short, or is not an Ed25519 private key in PEM"
                                : "is empty");
    return key;
}

static int read_public_key(const char *directory, char public_key[DIGEST_SIZE], struct error *err)
{
    struct seal_key *key = signing_key_open(directory, err);

    snprintf(public_key, DIGEST_SIZE, "%s", key ? seal_public_key(key) : "");
    seal_key_free(key);
    return *public_key ? 0 : -1;
}

int signing_key_expected(const struct directory *directory, char public_key[DIGEST_SIZE],
                         struct error *err)
{
    struct db *db = directory->db;
    char at_hand[DIGEST_SIZE];
    int found = meta_get(db, META_SIGNING_KEY, public_key, err);

    if (found || db_is_shared(db))
        return found < 0 ? -1 : 0;
    /* With no record, the seals tell: the key at hand if it made any, or else the last one's. */
    read_public_key(directory->path, at_hand, IGNORE_ERROR);
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT s.public_key FROM seals s LEFT JOIN imports i USING (run) "
                 "WHERE s.public_key = ?1 OR s.public_key IS NOT i.public_key "
                 "ORDER BY s.public_key = ?1 DESC, i.run IS NULL DESC, run DESC LIMIT 1",
                 "s", at_hand);
    found = db_step(db, stmt, err);
    snprintf(public_key, DIGEST_SIZE, "%s", found > 0 ? db_text(stmt, 0) : "");
    return found < 0 ? -1 : 0;
}

int signing_key_check(const struct directory *directory, struct error *err)
{
    char expected[DIGEST_SIZE], found[DIGEST_SIZE];

    if (signing_key_expected(directory, expected, err) < 0)
        return -1;
    if (read_public_key(directory->path, found, err) < 0 && err->kind != ERR_NOT_FOUND)
        return -1;
    if (!*expected || strcmp(expected, found) == 0)
        return 0;
    return directory_fault(err, "%s/" SIGNING_KEY_FILE " %s. " WAY_ON, directory->path,
                           *found ? "is not the key of this directory's database" : "is missing");
}

int signing_key_adopt(struct db *db, const char *directory, struct error *err)
{
    scoped_free char *path = xprintf("%s/" SIGNING_KEY_FILE, directory);
    scoped_buf struct buf pem = {0};
    char public_key[DIGEST_SIZE];
    int found = meta_get(db, META_SIGNING_KEY, public_key, err);

    if (found)
        return found < 0 ? -1 : 0;
    if (read_public_key(directory, public_key, err) < 0 &&
        (err->kind != ERR_NOT_FOUND || seal_key_generate(&pem, err) < 0 ||
         file_publish(path, pem.data, pem.len, err) < 0 ||
         read_public_key(directory, public_key, err) < 0))
        return -1;
    /* An earlier start may have failed between writing the file and making its name durable. */
    if (file_sync(directory, err) < 0 || meta_set(db, META_SIGNING_KEY, public_key, err) < 0)
        return -1;
    return 1;
}

struct new_key {
    struct seal_key *key;
    struct resealing *done;
};

static int reseal(struct db *db, void *arg, struct error *err)
{
    const struct new_key *new = arg;
    struct resealing *done = new->done;
    scoped_stmt struct stmt *stmt =
        db_scan(db, err,
                "SELECT run, signature, "
                "(SELECT hash FROM events WHERE run = seals.run ORDER BY seq DESC LIMIT 1) "
                "FROM seals WHERE public_key = ?",
                "s", done->former);
    int found;

    while ((found = db_step(db, stmt, err)) > 0) {
        scoped_free char *run = xstrdup(db_text(stmt, 0));
        struct seal seal;
        memcpy(seal.public_key, done->former, sizeof(seal.public_key));
        snprintf(seal.signature, sizeof(seal.signature), "%s", db_text(stmt, 1));
        if (!seal_valid(&seal, run, db_text(stmt, 2))) {
            done->skipped++;
            continue;
        }
        seal_sign(new->key, run, db_text(stmt, 2), &seal);
        if (journal_add_seal(db, run, &seal, err) < 0)
            return -1;
        done->sealed++;
    }
    return found < 0 ? -1 : meta_set(db, META_SIGNING_KEY, done->current, err);
}

static int make_key(struct buf *pem, struct new_key *new, struct error *err)
{
    if (seal_key_generate(pem, err) < 0)
        return -1;
    new->key = seal_key_parse(pem);
    if (!new->key)
        return error_set(err, ERR_INTERNAL, "system_error", "OpenSSL cannot read its own key");
    snprintf(new->done->current, sizeof(new->done->current), "%s", seal_public_key(new->key));
    return 0;
}

int signing_key_reseal(struct db *db, struct buf *pem, struct resealing *done, struct error *err)
{
    struct new_key new = {.done = done};
    int status = make_key(pem, &new, err) < 0 ? -1 : reseal(db, &new, err);

    seal_key_free(new.key);
    return status;
}

int signing_key_replace(struct directory *directory, struct resealing *done, struct error *err)
{
    scoped_buf struct buf pem = {0};
    struct new_key new = {.done = done};

    *done = (struct resealing){0};
    if (signing_key_expected(directory, done->former, err) < 0 || make_key(&pem, &new, err) < 0)
        return -1;
    int status = key_file_replace(directory, SIGNING_KEY_FILE, &pem, reseal, &new, err);
    seal_key_free(new.key);
    return status;
}
