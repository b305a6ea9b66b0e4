#include "server/http/spool.h"

#include "base/mem.h"

#include <event2/buffer.h>
#include <fcntl.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#define MAX_IN_MEMORY (32 * MIB)
/* A smaller reply always stays in memory. A file is given back in segments of this size. */
#define SEGMENT (512 * KIB)

static size_t in_memory;

static void free_sent(const void *bytes, size_t len, void *arg)
{
    in_memory -= len;
    free(arg);
}

static void unmap_sent(const void *bytes, size_t len, void *arg)
{
    munmap(arg, len);
}

static char *map_copy(const struct buf *bytes, const char *directory)
{
    scoped_fd int fd = open(directory, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);

    if (fd < 0 || write(fd, bytes->data, bytes->len) != (ssize_t)bytes->len)
        return MAP_FAILED;
    return mmap(NULL, bytes->len, PROT_READ, MAP_SHARED, fd, 0);
}

void spool_add(struct evbuffer *out, struct buf *bytes, const char *directory)
{
    size_t len = bytes->len;
    bool spills = directory && len > SEGMENT && in_memory + len > MAX_IN_MEMORY;
    char *start = spills ? map_copy(bytes, directory) : MAP_FAILED;

    if (start == MAP_FAILED) {
        start = buf_take(bytes);
        in_memory += len;
        evbuffer_add_reference(out, start, len, free_sent, start);
        return;
    }
    for (size_t at = 0; at < len; at += SEGMENT)
        evbuffer_add_reference(out, start + at, MIN(SEGMENT, len - at), unmap_sent, start + at);
    buf_free(bytes);
}
