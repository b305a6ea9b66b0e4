#include "server/sandbox/docker/tar.h"

#include "base/mem.h"
#include "server/sandbox/docker/api.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <tar.h>
#include <unistd.h>

#define BLOCK ((size_t)512)
#define GNU_LONG_NAME 'L'
#define GNU_LONG_TARGET 'K'

struct header {
    char name[100], mode[8], uid[8], gid[8], size[12], mtime[12], checksum[8];
    char type, target[100], magic[8], rest[247];
};

static const char zeros[2 * BLOCK];

static int put(struct tar *tar, const void *bytes, size_t len, struct error *err)
{
    tar->size += len;
    return tar->fd < 0 ? 0 : client_send(tar->fd, bytes, len, err);
}

static int pad(struct tar *tar, struct error *err)
{
    return put(tar, zeros, -tar->size % BLOCK, err);
}

/* In base 256, which unlike octal holds any size. */
static void write_number(char field[12], uint64_t value)
{
    value = htobe64(value);
    field[0] = (char)0x80;
    memcpy(field + 4, &value, sizeof(value));
}

static int put_header(struct tar *tar, const char *name, char type, const struct stat *info,
                      struct error *err)
{
    struct header header = {.type = type, .magic = "ustar  "};
    unsigned sum = 0;

    memcpy(header.name, name, strnlen(name, sizeof(header.name)));
    memcpy(header.mode, type == DIRTYPE || info->st_mode & S_IXUSR ? "0000755" : "0000644",
           sizeof(header.mode));
    write_number(header.size, type == DIRTYPE || type == SYMTYPE ? 0 : (uint64_t)info->st_size);
    /* Python trusts a compiled file only if its source has the time that it had. */
    write_number(header.mtime, (uint64_t)MAX(info->st_mtime, 0));
    memset(header.checksum, ' ', sizeof(header.checksum));
    for (size_t i = 0; i < sizeof(header); i++)
        sum += ((const unsigned char *)&header)[i];
    snprintf(header.checksum, sizeof(header.checksum), "%06o", sum);
    return put(tar, &header, sizeof(header), err);
}

static int put_text(struct tar *tar, const char *name, char type, const char *text,
                    struct error *err)
{
    struct stat info = {.st_size = (off_t)strlen(text)};

    if (put_header(tar, name, type, &info, err) < 0 || put(tar, text, strlen(text), err) < 0)
        return -1;
    return pad(tar, err);
}

static int put_entry(struct tar *tar, const char *name, char type, const struct stat *info,
                     struct error *err)
{
    if (put_text(tar, "././@LongLink", GNU_LONG_NAME, name, err) < 0)
        return -1;
    return put_header(tar, name, type, info, err);
}

static int put_content(struct tar *tar, const char *path, size_t size, struct error *err)
{
    char chunk[64 * KIB];

    if (tar->fd < 0)
        return put(tar, NULL, roundup(size, BLOCK), err);
    scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
    while (size > 0) {
        ssize_t got = fd < 0 ? -1 : read(fd, chunk, MIN(size, sizeof(chunk)));
        if (got == 0)
            errno = ENODATA;
        if (got <= 0)
            return error_errno(err, "cannot read %s", path);
        if (put(tar, chunk, (size_t)got, err) < 0)
            return -1;
        size -= (size_t)got;
    }
    return pad(tar, err);
}

static int put_node(struct tar *tar, const char *name, const FTSENT *node, struct error *err)
{
    char target[PATH_MAX] = "";

    switch (node->fts_info) {
    case FTS_DP:
        return 0;
    case FTS_D:
        return put_entry(tar, name, DIRTYPE, node->fts_statp, err);
    case FTS_F:
        if (put_entry(tar, name, REGTYPE, node->fts_statp, err) < 0)
            return -1;
        return put_content(tar, node->fts_path, (size_t)node->fts_statp->st_size, err);
    case FTS_SL:
        if (readlink(node->fts_path, target, sizeof(target) - 1) < 0)
            return error_errno(err, "cannot read %s", node->fts_path);
        if (put_text(tar, "././@LongLink", GNU_LONG_TARGET, target, err) < 0)
            return -1;
        return put_entry(tar, name, SYMTYPE, node->fts_statp, err);
    default:
        errno = node->fts_errno ? node->fts_errno : EINVAL;
        return error_errno(err, "cannot read %s", node->fts_path);
    }
}

int tar_add_text(struct tar *tar, const char *name, const char *text, struct error *err)
{
    return put_text(tar, name, REGTYPE, text, err);
}

int tar_add_tree(struct tar *tar, const char *name, const char *directory, struct error *err)
{
    scoped_free char *root = xstrdup(directory);
    FTS *walk = fts_open((char *const[]){root, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
    int status = 0;

    if (!walk)
        return error_errno(err, "cannot read %s", directory);
    for (const FTSENT *node; status == 0 && (node = fts_read(walk));) {
        scoped_free char *inner = xprintf("%s%s", name, node->fts_path + strlen(root));
        status = put_node(tar, inner, node, err);
    }
    fts_close(walk);
    return status;
}

int tar_end(struct tar *tar, struct error *err)
{
    return put(tar, zeros, sizeof(zeros), err);
}
