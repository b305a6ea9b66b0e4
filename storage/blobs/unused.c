#include "storage/blobs/unused.h"

#include "storage/db.h"
#include "storage/directory/trash.h"
#include "storage/tables/files.h"

#include <stdio.h>

#define SECOND ((int64_t)1000000)

#define COMMITTING_SERVERS                                  \
    "(SELECT epoch FROM servers JOIN fences USING (epoch) " \
    "WHERE NOT closed AND state NOT IN ('deposed', 'stopped'))"

#define LAST_DOOMED "(SELECT max(doomed_at) FROM blobs)"

/* Of the row `b` of blobs. */
#define IS_NAMED                                                        \
    "(EXISTS (SELECT FROM run_blobs WHERE digest = b.digest) OR "       \
    "EXISTS (SELECT FROM schedule_files WHERE digest = b.digest) OR "   \
    "EXISTS (SELECT FROM checkpoint_parts WHERE digest = b.digest) OR " \
    "EXISTS (SELECT FROM corpus_blobs WHERE digest = b.digest))"
#define IS_UPLOAD "EXISTS (SELECT FROM files WHERE digest = b.digest)"
#define IS_RELEASED "EXISTS (SELECT FROM released_blobs WHERE digest = b.digest)"
#define IS_UNUSED "(NOT " IS_NAMED " AND NOT " IS_UPLOAD ")"
#define IN_BATCH "b.digest > ?1 AND b.digest <= ?2"
/* A row that is locked is being stored, or another server's sweep has it. */
#define UNLESS_BUSY " FOR UPDATE OF b SKIP LOCKED"

#define BATCH "256"
#define BATCH_BYTES ((int64_t)(32 * MIB))

int unused_outlook(struct db *db, struct blob_outlook *outlook, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "SELECT to_microseconds(now()), "
        "NOT EXISTS (SELECT FROM blob_horizons WHERE epoch = own_epoch() AND "
        "made_before > greatest(now() - interval '1 minute', " LAST_DOOMED ")), "
        "min(coalesce(to_microseconds(made_before), 0)), "
        "min(coalesce(to_microseconds(stored_before), 0)), to_microseconds(" LAST_DOOMED ") "
        "FROM " COMMITTING_SERVERS " s LEFT JOIN blob_horizons USING (epoch)",
        "");

    if (db_step(db, stmt, err) < 0)
        return -1;
    *outlook = (struct blob_outlook){db_int64(stmt, 0),
                                     db_int64(stmt, 4),
                                     db_int(stmt, 1),
                                     {db_int64(stmt, 2), db_int64(stmt, 3)}};
    return 0;
}

int unused_set_horizon(struct db *db, const struct blob_horizon *horizon,
                       struct json corpus_digests, struct error *err)
{
    if (db_run(db, err,
               "INSERT INTO blob_horizons VALUES (own_epoch(), from_microseconds(?1), "
               "from_microseconds(?2)) "
               "ON CONFLICT (epoch) DO UPDATE "
               "SET made_before = excluded.made_before, stored_before = excluded.stored_before",
               "ii", horizon->made_before, horizon->stored_before) < 0)
        return -1;
    if (!json_present(corpus_digests))
        return 0;
    return db_run(db, err,
                  "INSERT INTO corpus_blobs SELECT json_array_elements_text(CAST(? AS json)), "
                  "own_epoch() ON CONFLICT DO NOTHING",
                  "j", corpus_digests);
}

/* Steps a query for the last digest of a batch. Returns whether there is one; or -1. */
static int find_last(struct db *db, struct stmt *query, char last[DIGEST_SIZE], struct error *err)
{
    scoped_stmt struct stmt *stmt = query;

    if (db_step(db, stmt, err) < 0)
        return -1;
    snprintf(last, DIGEST_SIZE, "%s", db_text(stmt, 0));
    return *last != '\0';
}

/* After a while, so that a server which restarts finds its corpora still there. */
static int forget_servers(struct db *db, struct error *err)
{
    return db_run(db, err,
                  "DELETE FROM blob_horizons WHERE made_before < now() - interval '1 hour' AND "
                  "epoch NOT IN " COMMITTING_SERVERS,
                  "");
}

/* The lock makes an upload of the same bytes either call this off, or add its row afterwards. */
static int forget_uploads(struct db *db, const char *after, const char *last, int64_t before,
                          struct error *err)
{
    return db_run(db, err,
                  "DELETE FROM files WHERE digest IN (SELECT digest FROM blobs b WHERE " IN_BATCH
                  " AND stored_at < from_microseconds(?3) AND " IS_UPLOAD
                  " AND NOT " IS_NAMED UNLESS_BUSY ")",
                  "ssi", after, last, before);
}

/* A statement of its own, so that the time is after the commit that forgot an upload. */
static int doom(struct db *db, const char *after, const char *last, int64_t before,
                struct error *err)
{
    return db_run(db, err,
                  "UPDATE blobs SET doomed_at = clock_timestamp() WHERE digest IN "
                  "(SELECT digest FROM blobs b WHERE " IN_BATCH " AND doomed_at IS NULL AND "
                  "stored_at < from_microseconds(?3) AND " IS_UNUSED UNLESS_BUSY ")",
                  "ssi", after, last, before);
}

int unused_doom(struct db *db, const struct blob_horizon *slowest, char cursor[DIGEST_SIZE],
                struct error *err)
{
    int64_t settled = slowest->stored_before;
    char last[DIGEST_SIZE];

    if (!*cursor && forget_servers(db, err) < 0)
        return -1;
    int found = find_last(db,
                          db_query(db, err,
                                   "SELECT max(digest) FROM (SELECT digest FROM blobs "
                                   "WHERE digest > ? ORDER BY digest LIMIT " BATCH ") batch",
                                   "s", cursor),
                          last, err);
    if (found <= 0)
        return found;
    if (forget_uploads(db, cursor, last, settled - UPLOAD_GRACE_SECONDS * SECOND, err) < 0 ||
        doom(db, cursor, last, settled - BLOB_GRACE_SECONDS * SECOND, err) < 0)
        return -1;
    snprintf(cursor, DIGEST_SIZE, "%s", last);
    return 1;
}

static int pardon(struct db *db, const char *after, const char *last, struct error *err)
{
    return db_run(db, err,
                  "UPDATE blobs SET doomed_at = NULL WHERE digest IN (SELECT digest FROM blobs b "
                  "WHERE " IN_BATCH " AND doomed_at IS NOT NULL AND NOT " IS_UNUSED UNLESS_BUSY ")",
                  "ss", after, last);
}

static int remove_doomed(struct db *db, const char *after, const char *last, int64_t before,
                         struct error *err)
{
    return db_run(db, err,
                  "WITH removed AS (DELETE FROM blobs WHERE digest IN (SELECT digest FROM blobs b "
                  "WHERE " IN_BATCH " AND doomed_at < from_microseconds(?3) AND " IS_UNUSED " AND "
                  "(NOT whole OR " IS_RELEASED " OR doomed_at < from_microseconds(?4))" UNLESS_BUSY
                  ") RETURNING digest) "
                  "DELETE FROM released_blobs WHERE digest IN (SELECT digest FROM removed)",
                  "ssii", after, last, before, before - SECOND * TRASH_DAYS * 24 * 3600);
}

int unused_remove(struct db *db, const struct blob_horizon *slowest, char cursor[DIGEST_SIZE],
                  struct error *err)
{
    char last[DIGEST_SIZE];
    int found = find_last(
        db,
        db_query(db, err,
                 "SELECT max(digest) FROM (SELECT digest, sum(size) OVER (ORDER BY digest) - size "
                 "AS earlier FROM (SELECT digest, size FROM blobs WHERE doomed_at IS NOT NULL AND "
                 "digest > ? ORDER BY digest LIMIT " BATCH ") doomed) batch WHERE earlier < ?",
                 "si", cursor, BATCH_BYTES),
        last, err);

    if (found <= 0)
        return found;
    if (pardon(db, cursor, last, err) < 0 ||
        remove_doomed(db, cursor, last, slowest->made_before, err) < 0)
        return -1;
    snprintf(cursor, DIGEST_SIZE, "%s", last);
    return 1;
}
