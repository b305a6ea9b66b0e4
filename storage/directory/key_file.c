#include "storage/directory/key_file.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/mem.h"
#include "storage/db.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

static int commit(const char *directory, store_job *record, void *arg, struct error *err)
{
    scoped_free char *file = xprintf("%s/" DATABASE_FILE, directory);
    struct db *db = db_open(file, true, err);
    bool done = db && db_script(db, "PRAGMA synchronous = EXTRA; BEGIN IMMEDIATE", err) == 0 &&
                record(db, arg, err) == 0 && db_script(db, "COMMIT", err) == 0;

    db_close(db);
    return done ? 0 : -1;
}

int key_file_replace(struct directory *directory, const char *name, const struct buf *text,
                     store_job *record, void *arg, struct error *err)
{
    scoped_free char *file = xprintf("%s/%s", directory->path, name);
    scoped_free char *draft = xprintf("%s.new", file);
    scoped_free char *former = xprintf("%s.replaced-%" PRId64, file, clock_unix_ms());

    directory_close_database(directory);
    /* First, so that a full disk stops this before the database expects the key. */
    if (file_publish(draft, text->data, text->len, err) < 0)
        return -1;
    if (commit(directory->path, record, arg, err) < 0) {
        unlink(draft);
        return -1;
    }
    if ((rename(file, former) < 0 && errno != ENOENT) || rename(draft, file) < 0)
        return error_errno(err, "cannot put %s in place; run this again", draft);
    return file_sync(directory->path, err);
}
