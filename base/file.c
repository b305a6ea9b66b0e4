#include "base/file.h"

#include "base/mem.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

int file_read(const char *path, size_t limit, struct buf *out, struct error *err)
{
    scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC);
    char chunk[16 * KIB];
    size_t total = 0;
    ssize_t got;

    if (fd < 0 && errno == ENOENT)
        return error_set(err, ERR_NOT_FOUND, "not_found", "%s does not exist", path);
    if (fd < 0)
        return error_errno(err, "cannot open %s", path);
    while ((got = TEMP_FAILURE_RETRY(read(fd, chunk, sizeof(chunk)))) > 0) {
        total += (size_t)got;
        if (total > limit)
            return error_set(err, ERR_TOO_LARGE, "too_large", "%s is larger than %zu bytes", path,
                             limit);
        buf_add(out, chunk, (size_t)got);
    }
    return got < 0 ? error_errno(err, "cannot read %s", path) : 0;
}

int file_write_all(int fd, const void *bytes, size_t len)
{
    for (size_t done = 0; done < len;) {
        ssize_t wrote = TEMP_FAILURE_RETRY(write(fd, (const char *)bytes + done, len - done));
        if (wrote < 0)
            return -1;
        done += (size_t)wrote;
    }
    return 0;
}

bool file_writable(int fd, int ms)
{
    return TEMP_FAILURE_RETRY(poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, ms)) > 0;
}

int file_sync(const char *path, struct error *err)
{
    scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC);

    return fd < 0 || fsync(fd) < 0 ? error_errno(err, "cannot sync %s", path) : 0;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *at)
{
    remove(path);
    return 0;
}

void file_remove_tree(const char *path)
{
    nftw(path, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

int file_sync_parent(const char *path, struct error *err)
{
    scoped_free char *copy = xstrdup(path);
    scoped_fd int fd = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    return fd < 0 || fsync(fd) < 0 ? error_errno(err, "cannot sync the directory of %s", path) : 0;
}

int file_publish(const char *path, const void *bytes, size_t len, struct error *err)
{
    scoped_free char *draft = xprintf("%s.XXXXXX", path);
    scoped_fd int fd = mkostemp(draft, O_CLOEXEC);

    if (fd < 0)
        return error_errno(err, "cannot create %s", path);
    if (file_write_all(fd, bytes, len) < 0 || fsync(fd) < 0 || rename(draft, path) < 0) {
        error_errno(err, "cannot write %s", path);
        unlink(draft);
        return -1;
    }
    return file_sync_parent(path, err);
}

int file_make_directory(const char *path, struct error *err)
{
    scoped_free char *partial = xprintf("%s/", path);

    for (char *slash = partial; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        bool is_new = mkdir(partial, 0700) == 0;
        if (!is_new && errno != EEXIST)
            return error_errno(err, "cannot create the directory %s", partial);
        if (is_new && file_sync_parent(partial, err) < 0) {
            rmdir(partial); /* Or the next try would take it for durable. */
            return -1;
        }
        *slash = '/';
    }
    return 0;
}

int file_read_part(int fd, const char *path, size_t size, struct buf *part, struct error *err)
{
    char chunk[64 * KIB];
    ssize_t got = 1;

    buf_truncate(part, 0);
    while (part->len < size && (got = TEMP_FAILURE_RETRY(read(fd, chunk, sizeof(chunk)))) > 0)
        buf_add(part, chunk, (size_t)got);
    return got < 0 ? error_errno(err, "cannot read %s", path) : 0;
}
