#include "storage/transfer/target.h"

#include "server/journal/format.h"
#include "storage/db.h"
#include "storage/directory/meta.h"
#include "storage/schema.h"
#include "storage/shared_keys.h"

#include <string.h>

#define OWN_TABLES \
    "pg_class WHERE relkind = 'r' AND relnamespace = quote_ident(current_schema())::regnamespace"
#define refuse(err, ...) error_set(err, ERR_CONFLICT, "data_foreign", __VA_ARGS__)

/* Runs each statement that the query gives. */
static int run_each(struct db *db, const char *query, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(db, err, query, "");
    int more;

    while ((more = db_step(db, stmt, err)) > 0)
        if (db_script(db, db_text(stmt, 0), err) < 0)
            return -1;
    return more;
}

#define SET_TRIGGERS(verb)                                                                    \
    "SELECT format('ALTER TABLE %I " verb " TRIGGER USER', relname) FROM " OWN_TABLES " AND " \
    "relhastriggers"

/* Returns TARGET_NEW if there has been none. */
static int find_earlier_try(struct db *db, const struct directory *source, const char *fingerprint,
                            struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT instance, fingerprint, finished FROM transfer", "");
    int found = db_step(db, stmt, err);

    if (found <= 0)
        return found < 0 ? -1 : TARGET_NEW;
    bool finished = db_int(stmt, 2);
    if (strcmp(db_text(stmt, 0), source->instance) != 0)
        return refuse(err, "the database holds %s another data directory. Use a new, empty one",
                      finished ? "the runs of" : "a part of");
    if (strcmp(db_text(stmt, 1), fingerprint) == 0)
        return finished ? TARGET_FINISHED : TARGET_BEGUN;
    if (finished)
        return refuse(err,
                      "%s has changed since it was migrated to this database. If both have been "
                      "served, their waiting runs may have written twice",
                      source->path);
    return refuse(err,
                  "%s, or the version of Reprise, has changed since this migration began. Drop the "
                  "database, and start again with an empty one",
                  source->path);
}

static int require_empty(struct db *db, struct error *err)
{
    scoped_stmt struct stmt *tables =
        db_query(db, err,
                 "SELECT relname, format('SELECT 1 FROM %I LIMIT 1', relname) FROM " OWN_TABLES
                 " AND relname NOT IN ('reprise_schema', 'formats', 'meta') ORDER BY 1",
                 "");
    int more;

    while ((more = db_step(db, tables, err)) > 0) {
        scoped_stmt struct stmt *stmt = db_query(db, err, db_text(tables, 1), "");
        int found = db_step(db, stmt, err);
        if (found)
            return found < 0 ? -1
                             : refuse(err,
                                      "the database has been used: its table %s has rows. Nothing "
                                      "was changed. Use a new, empty one",
                                      db_text(tables, 0));
    }
    return more;
}

/* The counts of commits and revisions are SQLite's own, and the keys record themselves. */
static int copy_meta(struct db *from, struct db *to, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(from, err,
                 "SELECT name, value FROM meta WHERE name NOT IN ('commits', 'revisions', "
                 "'" META_SIGNING_KEY "', '" META_ADMIN_KEY "')",
                 "");
    int more;

    while ((more = db_step(from, stmt, err)) > 0)
        if (meta_set(to, db_text(stmt, 0), db_text(stmt, 1), err) < 0)
            return -1;
    return more;
}

static int claim(struct db *db, const struct directory *source, const char *fingerprint,
                 struct error *err)
{
    if (require_empty(db, err) < 0 || run_each(db, SET_TRIGGERS("DISABLE"), err) < 0 ||
        copy_meta(source->db, db, err) < 0 ||
        db_run(db, err, "UPDATE formats SET in_use = ?", "i", (int64_t)NEWEST_FORMAT) < 0)
        return -1;
    return db_run(db, err, "INSERT INTO transfer VALUES (?, ?)", "ss", source->instance,
                  fingerprint);
}

int target_begin(struct db *target, const struct directory *source, const char *fingerprint,
                 const struct key_secrets *secrets, struct error *err)
{
    if (db_run(target, err, "BEGIN", "") < 0 || schema_migrate(target, err) < 0 ||
        db_run(target, err, "SELECT lock_versions()", "") < 0)
        return -1;
    int state = find_earlier_try(target, source, fingerprint, err);
    if (state == TARGET_FINISHED)
        return db_run(target, err, "ROLLBACK", "") < 0 ? -1 : state;
    if (state < 0 || (state == TARGET_NEW && claim(target, source, fingerprint, err) < 0) ||
        shared_keys_import(target, source->path, secrets, err) < 0)
        return -1;
    return db_run(target, err, "COMMIT", "") < 0 ? -1 : state;
}

int target_finish(struct db *target, struct error *err)
{
    if (db_run(target, err, "BEGIN", "") < 0 ||
        run_each(
            target,
            "SELECT format('SELECT setval(%L, max(%I)) FROM %I HAVING max(%I) > 0', "
            "pg_get_serial_sequence(quote_ident(relname), attname), attname, relname, attname) "
            "FROM pg_attribute, " OWN_TABLES " AND attrelid = oid AND attidentity != ''",
            err) < 0 ||
        run_each(target, SET_TRIGGERS("ENABLE"), err) < 0 ||
        db_script(target, "UPDATE transfer SET finished = true; DELETE FROM transfer_progress",
                  err) < 0)
        return -1;
    return db_run(target, err, "COMMIT", "");
}
