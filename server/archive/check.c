#include "server/archive/check.h"

#include "base/file.h"
#include "storage/blobs.h"
#include "storage/directory/blob_files.h"
#include "storage/directory/trash.h"

#include <string.h>
#include <sys/file.h>
#include <unistd.h>

struct examination {
    const struct check_order *order;
    int64_t mended;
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

static int prepare_to_write(const struct directory *directory, const struct check_order *order,
                            struct error *err)
{
    scoped_free char *own = xprintf("%s/" BLOBS_FOLDER, directory->path);
    scoped_free char *backup =
        xprintf("%s/" BLOBS_FOLDER, order->mend_from ? order->mend_from : "");
    char owner[DIGEST_SIZE];

    if (order->mend_from && access(backup, R_OK | X_OK) < 0)
        return error_errno(err, "cannot read %s", backup);
    if (directory_require_owner(directory, err) < 0 ||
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
