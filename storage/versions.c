#include "storage/versions.h"

#include "base/log.h"
#include "server/journal/format.h"
#include "storage/db.h"
#include "storage/drivers/postgres/schema.h"

#include <sys/param.h>

int64_t versions_register(struct db *db, const char *node, struct error *err)
{
    /* The format is read as it was before the server joined, and can since only have risen. */
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT register_server(?, ?, ?), (SELECT in_use FROM formats)", "sii",
                 node, (int64_t)pg_schema_version(), (int64_t)NEWEST_FORMAT);

    if (db_step(db, stmt, err) < 0)
        return -1;
    format_use(db_int(stmt, 1));
    return db_int64(stmt, 0);
}

int versions_refresh(struct db *db, struct error *err)
{
    if (format_in_use() == NEWEST_FORMAT)
        return 0;
    scoped_stmt struct stmt *stmt = db_query(db, err, "SELECT raise_format()", "");
    if (db_step(db, stmt, err) < 0)
        return -1;
    /* It can be higher only if this server has been deposed. */
    int format = MIN(db_int(stmt, 0), NEWEST_FORMAT);
    if (format > format_in_use()) {
        format_use(format);
        log_info(NULL, "every server reads format %d, so it is now written", format);
    }
    return 0;
}
