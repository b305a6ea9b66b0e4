#include "server/corpora.h"

#include "base/file.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/log.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/folder.h"
#include "server/journal/files/manifest.h"
#include "storage/blobs.h"

#include <fcntl.h>
#include <string.h>

/* With no `blobs`, only finds the digest. */
static int copy_file(const struct blobs *blobs, const char *path, struct blob *blob,
                     struct error *err)
{
    scoped_fd int fd = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    scoped_buf struct buf part = {0};
    int status;

    if (fd < 0)
        return error_errno(err, "cannot open %s", path);
    struct blob_draft *draft = blob_draft_new(blobs);
    while ((status = file_read_part(fd, path, MIB, &part, err)) == 0 && part.len &&
           (status = blob_draft_add(draft, part.data, part.len, err)) == 0)
        continue;
    if (status == 0)
        status = blob_draft_end(draft, blob, err);
    if (status == 0 && blobs)
        status = blob_draft_publish(draft, err);
    blob_draft_free(draft);
    return status < 0 ? error_set(err, err->kind, err->code, "%s: %s", path, err->message) : 0;
}

static bool is_stored(const struct blobs *blobs, const struct blob *blob)
{
    struct blob_source *source = blob_source_new(blobs, blob);
    scoped_buf struct buf piece = {0};
    int status;

    while ((status = blob_source_read(source, &piece, IGNORE_ERROR)) > 0)
        buf_truncate(&piece, 0);
    blob_source_free(source);
    return status == 0;
}

static int store_file(const struct blobs *blobs, const char *path, struct blob *blob,
                      struct error *err)
{
    /* Another server's sweep may be about to remove it, which storing it again calls off. */
    if (blobs_are_shared(blobs))
        return copy_file(blobs, path, blob, err);
    if (copy_file(NULL, path, blob, err) < 0)
        return -1;
    return is_stored(blobs, blob) ? 0 : copy_file(blobs, path, blob, err);
}

/* The version is the digest of what `sha256sum` prints for the files, in order. */
static int take_folder(const struct blobs *blobs, const char *name, const char *root,
                       struct buf *out, struct error *err)
{
    scoped_folder struct folder folder = {0};
    scoped_buf struct buf listing = {0};
    char version[DIGEST_SIZE];

    if (folder_read(root, &folder, err) < 0)
        return -1;
    json_open(out, name, '{');
    json_open(out, "files", '[');
    for (size_t i = 0; i < folder.count; i++) {
        scoped_free char *path = xprintf("%s/%s", root, folder.files[i]);
        struct blob blob = {0};
        if (store_file(blobs, path, &blob, err) < 0)
            return -1;
        manifest_put(out, folder.files[i], &blob);
        buf_printf(&listing, "%s  %s\n", blob.digest, folder.files[i]);
    }
    json_close(out, ']');
    sha256_hex(buf_str(&listing), listing.len, version);
    json_put_str(out, "version", version);
    json_close(out, '}');
    for (size_t i = 0; i < folder.skipped_count; i++)
        log_warn(NULL, "corpus %s leaves out %s, which is not a regular file", name,
                 folder.skipped[i]);
    log_info(NULL, "corpus %s has %zu files, and the version %s", name, folder.count, version);
    return 0;
}

static int load(const struct blobs *blobs, const char *name, struct json entry, struct buf *out,
                struct error *err)
{
    scoped_free char *field = xprintf("corpora.%s", name);
    scoped_free char *root = NULL;
    const char *fault = manifest_path_fault(name, strlen(name));
    struct error cause;

    if (fault)
        return error_field(err, "invalid_field", "corpora", name, "the name %s", fault);
    if (fields_check(entry, field, FIELDS("path"), err) < 0 ||
        field_require(entry, field, "path", err) < 0 ||
        field_str(entry, field, "path", &root, err) < 0)
        return -1;
    if (take_folder(blobs, name, root, out, &cause) == 0)
        return 0;
    if (cause.kind == ERR_UNAVAILABLE)
        return error_set(err, cause.kind, cause.code, "%s: %s", field, cause.message);
    return error_field(err, "invalid_field", field, "path", "%s", cause.message);
}

int corpora_load(const struct blobs *blobs, struct json config, struct buf *out, struct error *err)
{
    scoped_map struct map names = {0};

    json_open(out, NULL, '{');
    json_each_member (key, entry, config) {
        scoped_free char *name = json_strdup(key);
        if (map_count_up(&names, name) > 1)
            return error_field(err, "duplicate_field", "corpora", name, "is given twice");
        if (load(blobs, name, entry, out, err) < 0)
            return -1;
    }
    json_close(out, '}');
    return 0;
}
