#include "storage/schema.h"

#include "base/embedded.h"
#include "base/mem.h"
#include "storage/db.h"
#include "storage/drivers/postgres/schema.h"

#define APPLICATION_ID 0x52505253 /* "RPRS" */

/* Entry N leads from version N to N + 1. A released entry is never edited. */
static const char *const migrations[] = {
    "storage/migrations/001.sql", "storage/migrations/002.sql", "storage/migrations/003.sql",
    "storage/migrations/004.sql", "storage/migrations/005.sql", "storage/migrations/006.sql",
    "storage/migrations/007.sql", "storage/migrations/008.sql", "storage/migrations/009.sql",
    "storage/migrations/010.sql", "storage/migrations/011.sql", "storage/migrations/012.sql",
    "storage/migrations/013.sql", "storage/migrations/014.sql", "storage/migrations/015.sql",
    "storage/migrations/016.sql", "storage/migrations/017.sql", "storage/migrations/018.sql",
    "storage/migrations/019.sql", "storage/migrations/020.sql",
};

static int read_version(struct db *db, size_t *version, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT user_version, application_id, (SELECT count(*) FROM sqlite_schema) "
                 "FROM pragma_user_version, pragma_application_id",
                 "");

    if (db_step(db, stmt, err) < 0)
        return -1;
    *version = (size_t)db_int64(stmt, 0);
    if (*version > countof(migrations))
        return error_set(err, ERR_CONFLICT, "data_too_new",
                         "the database has version %zu, from a newer Reprise; this one reads up to "
                         "version %zu, and has not changed it. Upgrade Reprise",
                         *version, countof(migrations));
    if (db_int(stmt, 1) != APPLICATION_ID && db_int(stmt, 2) > 0)
        return error_set(err, ERR_CONFLICT, "data_foreign",
                         "the database was not made by Reprise; choose another data directory");
    return 0;
}

int schema_version(void)
{
    return (int)countof(migrations);
}

int schema_inspect(struct db *db, struct error *err)
{
    size_t version = 0;

    if (db_is_shared(db))
        return pg_schema_inspect(db, err);
    return read_version(db, &version, err) < 0 ? -1 : (int)version;
}

int schema_migrate(struct db *db, struct error *err)
{
    scoped_buf struct buf script = {0};
    size_t version = 0;

    if (db_is_shared(db))
        return pg_schema_migrate(db, err);
    if (read_version(db, &version, err) < 0)
        return -1;
    if (version == countof(migrations))
        return 0;
    buf_puts(&script, "BEGIN IMMEDIATE;");
    while (version < countof(migrations))
        buf_puts(&script, embedded_text(migrations[version++]));
    buf_printf(&script, "PRAGMA application_id = %d; PRAGMA user_version = %zu; COMMIT;",
               APPLICATION_ID, version);
    return db_script(db, script.data, err);
}
