#include "storage/fronts/tickets.h"

#include "storage/db.h"

int tickets_add(struct db *db, const struct ticket_row *row, int64_t now, int64_t limit,
                struct error *err)
{
    if (db_run(db, err,
               "INSERT INTO tickets (digest, is_link, key, expires_at) VALUES (?, ?, ?, ?)", "sisi",
               row->digest, (int64_t)row->is_link, row->key, row->expires_at) < 0)
        return -1;
    /* Rows that another server is removing are left to it, so that neither waits. */
    return db_run(
        db, err,
        "DELETE FROM tickets WHERE digest IN (SELECT digest FROM tickets "
        "WHERE expires_at <= ?1 OR (is_link = ?2 AND number <= (SELECT number FROM tickets "
        "WHERE is_link = ?2 ORDER BY number DESC LIMIT 1 OFFSET ?3)) "
        "FOR UPDATE SKIP LOCKED)",
        "iii", now, (int64_t)row->is_link, limit);
}

int tickets_remove(struct db *db, bool is_link, const char *digest, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "DELETE FROM tickets WHERE digest = ? AND is_link = ? RETURNING 1", "si",
                 digest, (int64_t)is_link);

    return db_step(db, stmt, err);
}

int tickets_all(struct db *db, ticket_visitor *visit, void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err, "SELECT is_link, digest, key, expires_at FROM tickets ORDER BY number", "");
    int more;

    while ((more = db_step(db, stmt, err)) > 0)
        visit(arg, &(struct ticket_row){db_int(stmt, 0), db_text(stmt, 1), db_text(stmt, 2),
                                        db_int64(stmt, 3)});
    return more;
}

int tickets_version(struct db *db, struct tickets_version *version, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT count(*), CAST(sum(number) AS bigint) FROM tickets", "");

    if (db_step(db, stmt, err) < 0)
        return -1;
    *version = (struct tickets_version){db_int64(stmt, 0), db_int64(stmt, 1)};
    return 0;
}
