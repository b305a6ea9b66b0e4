#include "storage/tables/outbox.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "storage/db.h"

#include <string.h>

#define IS_OURS HELD("split_part(name, ' ', 1)")
#define COLUMNS "id, run, webhook, url, body, failures, due_at, receiver"
#define ROW_KEY DIALECT("rowid", "id")
#define ITS_ROW                                \
    DIALECT("outbox ON outbox.rowid = oldest", \
            "LATERAL (SELECT * FROM outbox WHERE id = oldest OFFSET 0) AS outbox")

int outbox_add(struct db *db, const struct outbox_row *row, struct error *err)
{
    return db_run(db, err, "INSERT INTO outbox (" COLUMNS ") VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                  "sssssiis", row->id, row->run, row->webhook, row->url, row->body, row->failures,
                  row->due_at, row->receiver);
}

int outbox_receivers(struct db *db, int64_t now, struct buf *names, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "WITH RECURSIVE every (name) AS (SELECT min(receiver) FROM outbox UNION ALL "
                 "SELECT (SELECT min(receiver) FROM outbox WHERE receiver > name) FROM every "
                 "WHERE name IS NOT NULL) SELECT name FROM every "
                 "WHERE EXISTS (SELECT 1 FROM outbox WHERE receiver = name AND due_at <= ?) "
                 "AND " IS_OURS " ORDER BY random()",
                 "i", now);
    int more;

    while ((more = db_step(db, stmt, err)) > 0)
        buf_add(names, db_text(stmt, 0), strlen(db_text(stmt, 0)) + 1);
    return more;
}

int outbox_next(struct db *db, const char *receiver, int64_t now, struct json except,
                outbox_visitor *visit, void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "SELECT " COLUMNS " FROM (SELECT " ROW_KEY " AS oldest FROM outbox WHERE receiver = ?1 AND "
        "due_at <= ?2 ORDER BY due_at, rowid LIMIT 256) AS due CROSS JOIN " ITS_ROW
        " WHERE id NOT IN (SELECT value FROM json_each(?3)) "
        "AND url NOT IN (SELECT value FROM json_each(?3)) LIMIT 1",
        "sij", receiver, now, except);
    int found = db_step(db, stmt, err);

    if (found > 0)
        visit(arg, &(struct outbox_row){db_text(stmt, 0), db_text(stmt, 1), db_text(stmt, 2),
                                        db_text(stmt, 3), db_text(stmt, 4), db_int64(stmt, 5),
                                        db_int64(stmt, 6), receiver});
    return found;
}

int outbox_postpone(struct db *db, const char *id, int64_t due_at, struct error *err)
{
    return db_run(db, err, "UPDATE outbox SET failures = failures + 1, due_at = ? WHERE id = ?",
                  "is", due_at, id);
}

int outbox_remove(struct db *db, const char *id, struct error *err)
{
    return db_run(db, err, "DELETE FROM outbox WHERE id = ?", "s", id);
}

int outbox_remove_orphans(struct db *db, struct json webhooks, int64_t before, struct error *err)
{
    scoped_buf struct buf names = {0};

    json_open(&names, NULL, '[');
    json_each_member (key, webhook, webhooks) {
        scoped_free char *name = json_strdup(key);
        json_put_str(&names, NULL, name);
    }
    json_close(&names, ']');
    return db_run(
        db, err,
        "DELETE FROM outbox WHERE due_at < ? AND webhook NOT IN (SELECT value FROM json_each(?))",
        "ij", before, json_of(&names));
}

int outbox_count(struct db *db, int64_t *count, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(db, err, "SELECT count(*) FROM outbox", "");

    if (db_step(db, stmt, err) <= 0)
        return -1;
    *count = db_int64(stmt, 0);
    return 0;
}
