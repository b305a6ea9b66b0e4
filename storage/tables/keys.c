#include "storage/tables/keys.h"

#include "storage/db.h"

#include <stdio.h>
#include <string.h>

#define COLUMNS "project, name, digest, scopes, author, at, revoked_by, revoked_at"

static int next_row(struct db *db, struct stmt *stmt, struct key_row *row, struct error *err)
{
    int found = db_step(db, stmt, err);

    if (found <= 0)
        return found;
    snprintf(row->project, sizeof(row->project), "%s", db_text(stmt, 0));
    snprintf(row->name, sizeof(row->name), "%s", db_text(stmt, 1));
    snprintf(row->digest, sizeof(row->digest), "%s", db_text(stmt, 2));
    row->scopes = (unsigned)db_int(stmt, 3);
    snprintf(row->author, sizeof(row->author), "%s", db_text(stmt, 4));
    row->at = db_int64(stmt, 5);
    snprintf(row->revoked_by, sizeof(row->revoked_by), "%s", db_text(stmt, 6));
    row->revoked_at = db_int64(stmt, 7);
    return 1;
}

static int find_named(struct db *db, struct key_row *row, struct error *err)
{
    const struct key_row wanted = *row;
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT " COLUMNS " FROM keys WHERE project = ? AND name = ?", "ss",
                 wanted.project, wanted.name);

    return next_row(db, stmt, row, err);
}

/* Inserts first, since another server may be adding the same name. */
int keys_add(struct db *db, const struct key_row *row, struct error *err)
{
    struct key_row stored = *row;

    if (db_run(db, err,
               "INSERT INTO keys (" COLUMNS ") VALUES (?, ?, ?, ?, ?, ?, NULL, NULL) "
               "ON CONFLICT (project, name) DO NOTHING",
               "sssisi", row->project, row->name, row->digest, (int64_t)row->scopes, row->author,
               row->at) < 0 ||
        find_named(db, &stored, err) < 0)
        return -1;
    if (strcmp(stored.digest, row->digest) == 0)
        return 0;
    return error_set(err, ERR_CONFLICT, "key_exists",
                     "the project %s %s a key called %s; a name is never used again, since "
                     "records of decisions hold it",
                     row->project, stored.revoked_at ? "had" : "has", row->name);
}

static int visit_rows(struct db *db, struct stmt *stmt, key_visitor *visit, void *arg,
                      struct error *err)
{
    struct key_row row;
    int more;

    while ((more = next_row(db, stmt, &row, err)) > 0)
        if (visit(arg, &row))
            return 0;
    return more;
}

int keys_all(struct db *db, key_visitor *visit, void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_scan(db, err, "SELECT " COLUMNS " FROM keys", "");

    return visit_rows(db, stmt, visit, arg, err);
}

int64_t keys_version(struct db *db, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT count(*) + count(revoked_at) FROM keys", "");

    return db_step(db, stmt, err) < 0 ? -1 : db_int64(stmt, 0);
}

int keys_list(struct db *db, const char *project, const char *after, key_visitor *visit, void *arg,
              struct error *err)
{
    scoped_stmt struct stmt *stmt = db_scan(
        db, err, "SELECT " COLUMNS " FROM keys WHERE project = ? AND name > ? ORDER BY name", "ss",
        project, after ? after : "");

    return visit_rows(db, stmt, visit, arg, err);
}

int keys_revoke(struct db *db, struct key_row *row, struct error *err)
{
    if (db_run(db, err,
               "UPDATE keys SET revoked_by = ?, revoked_at = ? "
               "WHERE project = ? AND name = ? AND revoked_at IS NULL",
               "siss", row->revoked_by, row->revoked_at, row->project, row->name) < 0)
        return -1;
    int found = find_named(db, row, err);
    if (found == 0)
        return error_set(err, ERR_NOT_FOUND, "not_found", "the project %s has no key called %s",
                         row->project, row->name);
    return found < 0 ? -1 : 0;
}
