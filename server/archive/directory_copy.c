#include "server/archive/directory_copy.h"

#include "base/file.h"
#include "storage/blobs.h"
#include "storage/directory/blob_files.h"

#include <sys/file.h>

struct file_transfer {
    const char *from;
    struct directory_copy *copy;
};

static int copy_from(const char *path, const char *digest, struct directory_copy *copy,
                     struct error *err)
{
    scoped_free char *folder = xprintf("%s/" BLOBS_FOLDER, path);
    int state = blob_file_verify(folder, digest, copy->to, err);

    copy->copied_files += state == BLOB_SOUND;
    return state;
}

static int copy_blob(void *arg, const char *digest, struct error *err)
{
    const struct file_transfer *transfer = arg;
    struct directory_copy *copy = transfer->copy;
    int64_t size = copy->base ? blob_file_size(copy->base, digest) : -1;

    if (size >= 0 && size == blob_file_size(transfer->from, digest) &&
        blob_file_link(copy->base, digest, copy->to))
        return BLOB_SOUND;
    int state = copy_from(transfer->from, digest, copy, err);
    if (state <= BLOB_SOUND || size < 0)
        return state;
    /* The original's damage is still reported, but the good file is kept, to mend it from. */
    return copy_from(copy->base, digest, copy, err) < 0 ? -1 : state;
}

static int copy_key(const char *from, const char *to, const char *name, struct error *err)
{
    scoped_free char *original = xprintf("%s/%s", from, name);
    scoped_free char *copy = xprintf("%s/%s", to, name);
    scoped_buf struct buf key = {0};

    if (file_read(original, MIB, &key, err) < 0)
        return err->kind == ERR_NOT_FOUND ? 0 : -1;
    return file_publish(copy, buf_str(&key), key.len, err);
}

static int copy_parts(const struct directory *source, struct directory_copy *copy,
                      struct directory *made, struct damage_report *report, struct error *err)
{
    struct file_transfer transfer = {source->path, copy};
    /* Before the snapshot, so that no blob that it names can be removed. */
    scoped_fd int lock = blobs_lock(source->path, LOCK_SH, err);

    if ((lock < 0 && err->kind != ERR_NOT_FOUND) || snapshot_copy(source, copy->to, err) < 0 ||
        copy_key(source->path, copy->to, SIGNING_KEY_FILE, err) < 0 ||
        copy_key(source->path, copy->to, ADMIN_KEY_FILE, err) < 0 ||
        blob_files_claim(copy->to, source->instance, err) < 0 ||
        directory_open(made, copy->to, DIRECTORY_ALONE, err) < 0)
        return -1;
    return damage_check_files(made, copy_blob, &transfer, report, err);
}

int directory_copy(const struct directory *source, struct directory_copy *copy,
                   struct damage_report *report, struct error *err)
{
    scoped_directory struct directory made = {0};

    if (damage_check_identity(source, copy->waivers, report, err) < 0)
        return -1;
    bool is_whole = !report->problems;
    /* The copy's keys are checked too, as one may have been replaced meanwhile. */
    if (copy_parts(source, copy, &made, report, err) < 0 ||
        (is_whole && damage_check_identity(&made, copy->waivers, report, err) < 0) ||
        damage_check_runs(&made, report, err) < 0)
        return -1;
    directory_close(&made);
    if (snapshot_finish_copy(copy->to, report->fingerprint, err) < 0 ||
        blob_files_sync(copy->to, err) < 0)
        return -1;
    return file_sync(copy->to, err);
}
