#include "storage/directory/identity.h"

#include "base/mem.h"
#include "storage/db.h"
#include "storage/directory/admin_key.h"
#include "storage/directory/blob_files.h"
#include "storage/directory/last_commit.h"
#include "storage/directory/meta.h"
#include "storage/directory/signing_key.h"

#include <inttypes.h>
#include <string.h>

/* Returns whether the database names blobs, and none of them is there; or -1. */
static int lacks_every_blob(const struct directory *directory, struct error *err)
{
    struct db *db = directory->db;
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT digest FROM run_blobs UNION ALL SELECT digest FROM files", "");
    bool names_any = false;
    int found;

    for (; (found = db_step(db, stmt, err)) > 0; names_any = true)
        if (blob_file_size(directory->path, db_text(stmt, 0)) >= 0)
            return 0;
    return found < 0 ? -1 : names_any;
}

static int check_blobs(const struct directory *directory, const struct last_commit *last,
                       struct error *err)
{
    const char *path = directory->path;
    char owner[DIGEST_SIZE];

    if (blob_files_owner(path, directory->instance, owner, err) < 0)
        return -1;
    if (strcmp(owner, directory->instance) == 0)
        return 0;
    if (*owner) {
        bool database_is_odd = strcmp(owner, last->instance) == 0;
        return directory_fault(err,
                               "%s/%s is from another data directory: the database's identity is "
                               "%s, and the files' is %s. Nothing was changed. Put the right one "
                               "back, or use `reprise restore`",
                               path,
                               database_is_odd   ? DATABASE_FILE
                               : *last->instance ? BLOBS_FOLDER
                                                 : DATABASE_FILE " or " BLOBS_FOLDER,
                               directory->instance, owner);
    }
    int lacks = lacks_every_blob(directory, err);
    if (lacks <= 0)
        return lacks;
    return directory_fault(
        err,
        "%s/" BLOBS_FOLDER " is missing, or has none of the files that the "
        "database names. Nothing was changed. Put it back, or run `reprise check "
        "--mend BACKUP`. To go on without them, run `reprise check --accept-loss`",
        path);
}

static int check_progress(const struct directory *directory, const struct last_commit *last,
                          bool may_be_older, struct error *err)
{
    char mark[DIGEST_SIZE];

    if (!*last->instance)
        return 0;
    if (strcmp(last->instance, directory->instance) != 0)
        return directory_fault(err,
                               "%s/" LAST_COMMIT_FILE " or " DATABASE_FILE " is from another data "
                               "directory. Nothing was changed. Put the right one back; or, if the "
                               "database is the right one, delete " LAST_COMMIT_FILE,
                               directory->path);
    int is_backup = meta_get(directory->db, META_BACKUP, mark, err);
    int64_t commits = is_backup < 0 ? -1 : meta_commits(directory->db, err);
    if (commits < 0)
        return -1;
    if (commits >= last->number || is_backup || may_be_older)
        return 0;
    return directory_fault(err,
                           "%s/" DATABASE_FILE " has %" PRId64 " commits, but once had %" PRId64
                           ": it is an older copy, or its log, " DATABASE_LOG ", is missing or cut "
                           "short. Nothing was changed. Put the right file back. To go on without "
                           "the later commits, use `reprise serve --restored`",
                           directory->path, commits, last->number);
}

int identity_check(const struct directory *directory, struct identity_waivers waivers,
                   struct error *err)
{
    struct last_commit last = {0};

    /* Before the database is read, as a server may be adding to both. */
    last_commit_read(directory->path, &last);
    if (check_blobs(directory, &last, err) < 0 ||
        check_progress(directory, &last, waivers.older_database, err) < 0 ||
        (!waivers.signing_key && signing_key_check(directory, err) < 0))
        return -1;
    return waivers.admin_key ? 0 : admin_key_check(directory, err);
}

int identity_establish(struct db *db, const char *path, const char *instance, struct error *err)
{
    int is_new = signing_key_adopt(db, path, err);

    if (is_new < 0 || blob_files_claim(path, instance, err) < 0)
        return -1;
    /* The file then knows its name without the log, so another's log is noticed. */
    return is_new ? db_script(db, "PRAGMA wal_checkpoint(TRUNCATE)", err) : 0;
}
