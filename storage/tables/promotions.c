#include "storage/tables/promotions.h"

#include "storage/db.h"

#include <stdio.h>

int promotions_add(struct db *db, const char *run, const char *artifact, const struct blob *blob,
                   const char *author, int64_t at, struct error *err)
{
    return db_run(db, err,
                  "INSERT INTO promotions VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
                  "sssisi", run, artifact, blob->digest, blob->size, author, at);
}

int promotions_get(struct db *db, const char *run, const char *artifact,
                   struct promotion *promotion, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err, "SELECT author, at, digest, size FROM promotions WHERE run = ? AND artifact = ?",
        "ss", run, artifact);
    int found = db_step(db, stmt, err);

    *promotion = (struct promotion){0};
    if (found <= 0)
        return found;
    snprintf(promotion->author, sizeof(promotion->author), "%s", db_text(stmt, 0));
    promotion->at = db_int64(stmt, 1);
    snprintf(promotion->blob.digest, sizeof(promotion->blob.digest), "%s", db_text(stmt, 2));
    promotion->blob.size = db_int64(stmt, 3);
    return 0;
}
