#include "storage/directory/snapshot.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/mem.h"
#include "storage/directory/meta.h"
#include "storage/drivers/sqlite/connection.h"
#include "storage/schema.h"
#include "storage/tables/files.h"

int snapshot_begin(const struct directory *directory, struct error *err)
{
    if (db_is_shared(directory->db))
        return db_run(directory->db, err, "BEGIN", "") < 0
                   ? -1
                   : db_run(directory->db, err,
                            "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY", "");
    return db_script(directory->db, "BEGIN; SELECT 1 FROM meta", err);
}

void snapshot_end(const struct directory *directory)
{
    db_run(directory->db, IGNORE_ERROR, "ROLLBACK", "");
}

static int has_table(struct db *db, const char *name, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(db, err,
                                             DIALECT("SELECT 1 FROM sqlite_schema WHERE name = ?",
                                                     "SELECT 1 WHERE to_regclass(?) IS NOT NULL"),
                                             "s", name);

    return db_step(db, stmt, err);
}

static int copy_failed(const char *to, struct error *err)
{
    if (err->kind == ERR_DISK_FULL)
        return error_set(err, err->kind, err->code, "the disk that holds %s is full", to);
    return error_set(err, err->kind, err->code, "cannot copy the database: %s", err->message);
}

int snapshot_copy(const struct directory *directory, const char *to, struct error *err)
{
    scoped_free char *copy = xprintf("%s/" DATABASE_FILE, to);

    /* Made here, for its mode. */
    if (file_publish(copy, "", 0, err) < 0 ||
        db_run(directory->db, err, "VACUUM INTO ?", "s", copy) < 0)
        return copy_failed(to, err);
    return 0;
}

/* Not in `restored_runs`: the copy keeps its version, so that the server before an upgrade can
 * still open it. */
static int mark_copy(struct db *db, const char *fingerprint, struct error *err)
{
    int has_released = has_table(db, "released_blobs", err);

    /* Those blobs were not copied. */
    if (has_released < 0 || (has_released && db_run(db, err, "DELETE FROM released_blobs", "") < 0))
        return -1;
    int has_credentials = has_table(db, "credentials", err);
    /* A backup outlasts their retention, and a configured key would still open them. */
    if (has_credentials < 0 ||
        (has_credentials &&
         db_script(db, "PRAGMA secure_delete = ON; DELETE FROM credentials", err) < 0))
        return -1;
    return meta_set(db, META_BACKUP, fingerprint, err);
}

int snapshot_finish_copy(const char *to, const char *fingerprint, struct error *err)
{
    scoped_free char *copy = xprintf("%s/" DATABASE_FILE, to);
    struct db *db = db_open(copy, true, err);
    int status = db ? mark_copy(db, fingerprint, err) : -1;

    db_close(db);
    return status < 0 ? copy_failed(to, err) : file_sync(copy, err);
}

int snapshot_check(struct db *db, struct error *err)
{
    return db_is_shared(db) ? 0 : db_check(db, true, err);
}

int snapshot_is_indexed(struct db *db, struct error *err)
{
    int version = schema_inspect(db, err);

    if (version < 0 || (!db_is_shared(db) && version != schema_version()))
        return version < 0 ? -1 : 0;
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT 1 FROM unindexed WHERE problem IS NULL LIMIT 1", "");
    int pending = db_step(db, stmt, err);
    return pending < 0 ? -1 : !pending;
}

int snapshot_each_blob(struct db *db, snapshot_blob_visitor *visit, void *arg, struct error *err)
{
    int has_parts = has_table(db, "checkpoint_parts", err), found;
    int has_schedules = has_table(db, "schedule_files", err);

    if (has_parts < 0 || has_schedules < 0)
        return -1;
    /* Merged from indexes, so it needs no temporary file. */
    scoped_free char *sql = xprintf(
        "SELECT digest, EXISTS (SELECT 1 FROM run_blobs WHERE digest = named.digest), "
        "EXISTS (SELECT 1 FROM files WHERE digest = named.digest AND at > ?) %s "
        "FROM (SELECT digest FROM run_blobs UNION SELECT digest FROM files %s ORDER BY 1) named",
        has_schedules ? "OR named.digest IN (SELECT digest FROM schedule_files)" : "",
        has_parts ? "UNION SELECT digest FROM checkpoint_parts" : "");
    scoped_stmt struct stmt *stmt =
        db_scan(db, err, sql, "i", clock_unix_ms() - UPLOAD_GRACE_SECONDS * 1000);
    while ((found = db_step(db, stmt, err)) > 0) {
        enum blob_need need = db_int(stmt, 1)   ? NEEDED_BY_RUN
                              : db_int(stmt, 2) ? NEEDED_BY_UPLOAD
                                                : NEEDED_BY_NOBODY;
        if (visit(arg, db_text(stmt, 0), need, err) < 0)
            return -1;
    }
    return found;
}

int snapshot_each_run(struct db *db, snapshot_run_visitor *visit, void *arg, struct error *err)
{
    /* Damage may have taken a run's row, or all its events. */
    scoped_stmt struct stmt *stmt =
        db_scan(db, err,
                "SELECT id, NOT EXISTS (SELECT 1 FROM runs WHERE runs.id = known.id AND "
                "status IN ('queued', 'running', 'waiting')) "
                "FROM (SELECT id FROM runs UNION SELECT run FROM events ORDER BY 1) known",
                "");
    int found;

    while ((found = db_step(db, stmt, err)) > 0)
        if (visit(arg, db_text(stmt, 0), db_int(stmt, 1), err) < 0)
            return -1;
    return found;
}
