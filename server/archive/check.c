#include "server/archive/check.h"

#include "base/file.h"
#include "storage/blobs.h"
#include "storage/blobs/pieces.h"
#include "storage/directory/blob_files.h"
#include "storage/directory/trash.h"

#include <string.h>
#include <sys/file.h>
#include <unistd.h>

struct examination {
    const struct check_order *order;
    int64_t mended;
    struct db *snapshot, *mender; /* Of a shared store. */
};

static int examine(void *arg, const char *digest, struct error *err)
{
    struct examination *examination = arg;
    const struct check_order *order = examination->order;
    scoped_free char *own = xprintf("%s/" BLOBS_FOLDER, order->directory);
    int state = blob_file_verify(own, digest, NULL, err);

    if (state < 0 || state == BLOB_SOUND || !order->mend_from)
        return state;
    scoped_free char *backup = xprintf("%s/" BLOBS_FOLDER, order->mend_from);
    scoped_free char *trash = xprintf("%s/" TRASH_FOLDER, order->directory);
    int copy = blob_file_verify(backup, digest, order->directory, err);
    if (copy > BLOB_SOUND)
        copy = blob_file_verify(trash, digest, order->directory, err);
    if (copy != BLOB_SOUND)
        return copy < 0 ? -1 : state;
    examination->mended++;
    return BLOB_SOUND;
}

static int examine_shared(void *arg, const char *digest, struct error *err)
{
    struct examination *examination = arg;
    int state = blob_pieces_verify(examination->snapshot, digest, err);

    if (state < 0 || state == BLOB_SOUND || !examination->mender)
        return state;
    scoped_free char *backup = xprintf("%s/" BLOBS_FOLDER, examination->order->mend_from);
    int copy = blob_pieces_store_file(examination->mender, backup, digest, err);
    if (copy != BLOB_SOUND)
        return copy < 0 ? -1 : state;
    examination->mended++;
    return BLOB_SOUND;
}

static int require_backup(const struct check_order *order, struct error *err)
{
    scoped_free char *backup =
        xprintf("%s/" BLOBS_FOLDER, order->mend_from ? order->mend_from : "");

    if (order->mend_from && access(backup, R_OK | X_OK) < 0)
        return error_errno(err, "cannot read %s", backup);
    return 0;
}

static void ignore_problem(const char *run, const char *problem)
{
}

/* In a snapshot of its own, since one would not show what is mended after it began. */
static int mend_shared(const struct directory *database, struct examination *examination,
                       struct error *err)
{
    scoped_directory struct directory mender = {0};
    scoped_damage_report struct damage_report unread = {ignore_problem};

    if (require_backup(examination->order, err) < 0 ||
        directory_connect(&mender, examination->order->url, err) < 0 ||
        snapshot_begin(database, err) < 0)
        return -1;
    examination->mender = mender.db;
    int status = damage_check_files(database, examine_shared, examination, &unread, err);
    examination->mender = NULL;
    snapshot_end(database);
    return status;
}

/* The snapshot holds the blobs too, so it needs no lock against the sweep. */
static int64_t check_shared(const struct check_order *order, struct damage_report *report,
                            struct error *err)
{
    scoped_directory struct directory database = {0};

    if (directory_connect(&database, order->url, err) < 0)
        return -1;
    struct examination examination = {order, .snapshot = database.db};
    if ((order->mend_from && mend_shared(&database, &examination, err) < 0) ||
        snapshot_begin(&database, err) < 0 ||
        (order->secrets && damage_check_shared_keys(&database, order->secrets, report, err) < 0) ||
        damage_check_files(&database, examine_shared, &examination, report, err) < 0 ||
        damage_check_runs(&database, report, err) < 0)
        return -1;
    snapshot_end(&database);
    return examination.mended;
}

static int prepare_to_write(const struct directory *directory, const struct check_order *order,
                            struct error *err)
{
    scoped_free char *own = xprintf("%s/" BLOBS_FOLDER, directory->path);
    char owner[DIGEST_SIZE];

    if (require_backup(order, err) < 0 || directory_require_owner(directory, err) < 0 ||
        blob_files_owner(directory->path, directory->instance, owner, err) < 0)
        return -1;
    if (*owner && strcmp(owner, directory->instance) != 0)
        return directory_fault(err, "%s belongs to another database; move it away first", own);
    if (order->accepts_loss)
        return blob_files_claim(directory->path, directory->instance, err);
    return file_make_directory(own, err) < 0 ? -1 : file_sync(directory->path, err);
}

/* The identity comes last, since mending the files may settle it. */
int64_t check_directory(const struct check_order *order, struct damage_report *report,
                        struct error *err)
{
    scoped_directory struct directory directory = {0};
    struct examination examination = {order};
    const struct identity_waivers none = {0};

    if (order->url)
        return check_shared(order, report, err);
    if (directory_open(&directory, order->directory, DIRECTORY_SHARED, err) < 0 ||
        ((order->mend_from || order->accepts_loss) && prepare_to_write(&directory, order, err) < 0))
        return -1;
    /* Before the snapshot, so that no blob that it names can be removed. */
    scoped_fd int lock = blobs_lock(directory.path, LOCK_SH, err);
    if ((lock < 0 && err->kind != ERR_NOT_FOUND) || snapshot_begin(&directory, err) < 0 ||
        damage_check_files(&directory, examine, &examination, report, err) < 0 ||
        (examination.mended && blob_files_sync(directory.path, err) < 0) ||
        damage_check_runs(&directory, report, err) < 0)
        return -1;
    snapshot_end(&directory);
    return damage_check_identity(&directory, none, report, err) < 0 ? -1 : examination.mended;
}
