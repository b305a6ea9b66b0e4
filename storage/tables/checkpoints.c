#include "storage/tables/checkpoints.h"

#include "base/mem.h"
#include "server/journal/files/manifest.h"
#include "storage/db.h"

#include <string.h>

/* A checkpoint that holds no more than this of its own is never pruned. */
#define SMALL_BYTES ((int64_t)64 << 10)
#define NAME_BYTES 32

#define FAMILY "(SELECT family FROM runs WHERE id = ?1)"

static int prune(struct db *db, const char *run, const char *name, const char *newest,
                 struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT CAST(sum(size) AS bigint) FROM checkpoint_parts WHERE family = " FAMILY
                 " AND name = ?2 "
                 "AND digest NOT IN (SELECT digest FROM checkpoint_parts "
                 "WHERE family = " FAMILY " AND name = ?3)",
                 "sss", run, name, newest);

    if (db_step(db, stmt, err) < 0)
        return -1;
    if (db_int64(stmt, 0) <= SMALL_BYTES)
        return 0;
    return db_run(db, err, "DELETE FROM checkpoints WHERE family = " FAMILY " AND name = ?2", "ss",
                  run, name);
}

int checkpoints_store(struct db *db, const char *run, struct json order, struct error *err)
{
    struct json checkpoint = json_get(order, "checkpoint");
    char name[NAME_BYTES], old[NAME_BYTES], hash[DIGEST_SIZE];

    json_copy(json_get(order, "name"), name, sizeof(name));
    sha256_hex(checkpoint.text, checkpoint.len, hash);
    if (db_run(db, err,
               "INSERT INTO checkpoints SELECT family, ?2, ?3, ?4, ?5 FROM runs WHERE id = ?1 "
               "ON CONFLICT DO NOTHING",
               "ssisj", run, name, (int64_t)json_true(json_get(checkpoint, "complete")), hash,
               checkpoint) < 0)
        return -1;
    json_each (part, json_get(checkpoint, "parts")) {
        const struct blob blob = manifest_blob(part);
        if (db_run(db, err,
                   "INSERT INTO checkpoint_parts SELECT family, ?2, ?3, ?4 FROM runs WHERE id = ?1 "
                   "ON CONFLICT DO NOTHING",
                   "sssi", run, name, blob.digest, blob.size) < 0)
            return -1;
    }
    json_each (item, json_get(order, "prunable"))
        if (prune(db, run, json_copy(item, old, sizeof(old)), name, err) < 0)
            return -1;
    return 0;
}

/* Appends the step's checkpoint, if it has one that is sound. */
static int read_checkpoint(struct db *db, const struct record *record, const struct step *step,
                           bool only_complete, struct buf *out, struct error *err)
{
    char name[NAME_BYTES], hash[DIGEST_SIZE];
    struct json data;
    struct error unsound;

    if (!*json_copy(json_get(step->outcome, "checkpoint"), name, sizeof(name)))
        return 0;
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "SELECT data, hash FROM checkpoints WHERE family = ? AND name = ? AND complete >= ?", "ssi",
        record->family, name, (int64_t)only_complete);
    int found = db_step(db, stmt, err);
    if (found <= 0 || db_json(stmt, 0, &data, &unsound) < 0)
        return found < 0 ? -1 : 0;
    sha256_hex(data.text, data.len, hash);
    if (strcmp(hash, db_text(stmt, 1)) == 0 && json_int(json_get(data, "step"), 0) == step->number)
        buf_add(out, data.text, data.len);
    return 0;
}

int checkpoints_find(struct db *db, const struct record *record, struct buf *latest,
                     struct buf *complete, struct error *err)
{
    for (int i = record->step_count - 1; i >= 0 && !complete->len; i--) {
        bool has_latest = latest->len > 0;
        if (step_in_state(record->steps[i]) &&
            read_checkpoint(db, record, record->steps[i], has_latest,
                            has_latest ? complete : latest, err) < 0)
            return -1;
        if (!has_latest && json_true(json_get(json_of(latest), "complete")))
            buf_add(complete, latest->data, latest->len);
    }
    return 0;
}
