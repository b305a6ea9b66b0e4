#include "server/sandbox/docker/tar.h"

#include "base/buf.h"
#include "base/mem.h"

#include <archive.h>
#include <archive_entry.h>
#include <dlfcn.h>
#include <errno.h>
#include <stdbool.h>
#include <string.h>
#include <sys/param.h>

/* libarchive brings libxml2, ICU and libstdc++ with it. Linked, they would slow every command's
 * start and add to every server's memory, so it is loaded only when an image is built. */
#define LIBRARY "libarchive.so.13"
#define ARCHIVE(name) ((__typeof__(&archive_##name))dlsym(tar->library, "archive_" #name))

struct tar {
    void *library;
    const char *packages;
    struct archive *disk, *writer;
    struct archive_entry *entry;
    bool in_file, ended, failed;
    struct buf unread;
    struct error failure;
};

static la_ssize_t keep(struct archive *writer, void *arg, const void *bytes, size_t len)
{
    struct tar *tar = arg;

    if (!tar->failed)
        buf_add(&tar->unread, bytes, len);
    return (la_ssize_t)len;
}

static void check(struct tar *tar, struct archive *archive, la_ssize_t status)
{
    if (status >= 0 || tar->failed)
        return;
    tar->failed = true;
    errno = MAX(ARCHIVE(errno)(archive), 0) ?: EIO;
    error_errno(&tar->failure, "cannot archive %s: %s", tar->packages ?: "the Dockerfile",
                ARCHIVE(error_string)(archive) ?: "libarchive failed");
}

/* Times are kept, since Python trusts a compiled file only if its source has the time it had. */
static void write_header(struct tar *tar, const char *name)
{
    bool executable = ARCHIVE(entry_mode)(tar->entry) & S_IXUSR;

    ARCHIVE(entry_copy_pathname)(tar->entry, name);
    ARCHIVE(entry_set_perm)(tar->entry, executable ? 0755 : 0644);
    ARCHIVE(entry_set_uid)(tar->entry, 0);
    ARCHIVE(entry_set_gid)(tar->entry, 0);
    check(tar, tar->writer, ARCHIVE(write_header)(tar->writer, tar->entry));
}

/* Writes the next piece of the current file, or the next header, or the archive's end. */
static void write_more(struct tar *tar)
{
    char piece[16 * KIB];

    if (tar->in_file) {
        la_ssize_t got = ARCHIVE(read_data)(tar->disk, piece, sizeof(piece));
        check(tar, tar->disk, got);
        if ((tar->in_file = got > 0))
            check(tar, tar->writer, ARCHIVE(write_data)(tar->writer, piece, (size_t)got));
        return;
    }
    int status = tar->packages ? ARCHIVE(read_next_header2)(tar->disk, tar->entry) : ARCHIVE_EOF;
    check(tar, tar->disk, status);
    if ((tar->ended = status != ARCHIVE_OK)) {
        check(tar, tar->writer, ARCHIVE(write_close)(tar->writer));
        return;
    }
    scoped_free char *name =
        xprintf("packages%s", ARCHIVE(entry_pathname)(tar->entry) + strlen(tar->packages));
    tar->in_file = ARCHIVE(entry_filetype)(tar->entry) == AE_IFREG;
    check(tar, tar->disk, ARCHIVE(read_disk_descend)(tar->disk));
    write_header(tar, name);
}

struct tar *tar_open(const char *dockerfile, const char *packages, struct error *err)
{
    void *library = dlopen(LIBRARY, RTLD_NOW);

    if (!library) {
        error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable", "cannot load libarchive: %s",
                  dlerror());
        return NULL;
    }
    struct tar *tar = xnew(struct tar, library, packages);
    tar->disk = ARCHIVE(read_disk_new)();
    tar->writer = ARCHIVE(write_new)();
    tar->entry = ARCHIVE(entry_new)();
    ARCHIVE(write_set_format_gnutar)(tar->writer);
    check(tar, tar->writer, ARCHIVE(write_open)(tar->writer, tar, NULL, keep, NULL));
    ARCHIVE(entry_set_filetype)(tar->entry, AE_IFREG);
    ARCHIVE(entry_set_size)(tar->entry, (la_int64_t)strlen(dockerfile));
    write_header(tar, "Dockerfile");
    check(tar, tar->writer, ARCHIVE(write_data)(tar->writer, dockerfile, strlen(dockerfile)));
    ARCHIVE(read_disk_set_behavior)(tar->disk, ARCHIVE_READDISK_NO_XATTR | ARCHIVE_READDISK_NO_ACL);
    if (packages)
        check(tar, tar->disk, ARCHIVE(read_disk_open)(tar->disk, packages));
    return tar;
}

ssize_t tar_read(void *handle, char *bytes, size_t size)
{
    struct tar *tar = handle;

    while (tar->unread.len < size && !tar->ended && !tar->failed)
        write_more(tar);
    size = MIN(size, tar->unread.len);
    memcpy(bytes, buf_str(&tar->unread), size);
    buf_drop(&tar->unread, size);
    return tar->failed ? -1 : (ssize_t)size;
}

int tar_close(struct tar *tar, struct error *err)
{
    bool failed = tar->failed;

    if (failed)
        *err = tar->failure;
    tar->failed = true; /* Or keep() would be given padding for all the rest of a file. */
    ARCHIVE(write_free)(tar->writer);
    ARCHIVE(read_free)(tar->disk);
    ARCHIVE(entry_free)(tar->entry);
    buf_free(&tar->unread);
    free(tar);
    return failed ? -1 : 0;
}
