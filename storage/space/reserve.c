#include "storage/space/reserve.h"

#include "base/log.h"
#include "base/mem.h"
#include "storage/space/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#define MIN_BYTES ((int64_t)MIB)
#define MAX_BYTES ((int64_t)(128 * MIB))
#define SHARE_OF_DATABASE 8
#define BLOCK_BYTES 4096

struct reserve {
    char *directory, *path;
    _Atomic int64_t size;
    atomic_bool full;

    pthread_mutex_t mutex; /* Guards the file, and is held while that is lent. */
    int64_t held;          /* What the file is known to hold. */
};

struct reserve *reserve_new(const char *directory)
{
    return xnew(struct reserve, .directory = xstrdup(directory),
                .path = xprintf("%s/reserve", directory), .size = MIN_BYTES,
                .mutex = PTHREAD_MUTEX_INITIALIZER);
}

void reserve_free(struct reserve *reserve)
{
    if (!reserve)
        return;
    free(reserve->directory);
    free(reserve->path);
    free(reserve);
}

int64_t reserve_size_for(int64_t database_bytes)
{
    return MIN(MAX(database_bytes / SHARE_OF_DATABASE / MIN_BYTES, 1) * MIN_BYTES, MAX_BYTES);
}

void reserve_resize(struct reserve *reserve, int64_t database_bytes)
{
    reserve->size = reserve_size_for(database_bytes);
}

/* A disk that cannot be measured is left to refuse for itself. */
static int64_t free_bytes(const char *directory)
{
    struct disk disk;

    return disk_measure(directory, &disk, IGNORE_ERROR) < 0 ? INT64_MAX : disk.free;
}

static bool is_lack_of_space(int cause)
{
    return cause == ENOSPC || cause == EDQUOT;
}

static int64_t smaller_step(int64_t step, int64_t room)
{
    return MAX(MIN(step / 2, room), BLOCK_BYTES);
}

/* Takes what it can get. Returns false if space is lacking; other trouble stops no work. */
static bool fill(struct reserve *reserve)
{
    int64_t size = reserve->size;
    struct stat status;

    if (reserve->held == size)
        return true;
    scoped_fd int fd = open(reserve->path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (fd < 0 || fstat(fd, &status) < 0 || (status.st_size > size && ftruncate(fd, size) < 0))
        return !is_lack_of_space(errno);
    reserve->held = MIN(reserve->held, MIN(status.st_size, size));
    for (int64_t step = size; reserve->held < size;) {
        step = MIN(step, size - reserve->held);
        int cause = posix_fallocate(fd, reserve->held, step);
        if (!cause)
            reserve->held += step;
        else if (!is_lack_of_space(cause))
            return true;
        else if (step <= BLOCK_BYTES)
            return false;
        else
            step = smaller_step(step, free_bytes(reserve->directory));
    }
    return true;
}

void reserve_note_full(struct reserve *reserve)
{
    struct error full;

    if (atomic_exchange(&reserve->full, true))
        return;
    disk_full(reserve->directory, &full);
    log_error(NULL, "work is paused: %s", full.message);
}

bool reserve_disk_is_full(const struct reserve *reserve)
{
    return reserve->full;
}

static bool admits(struct reserve *reserve)
{
    pthread_mutex_lock(&reserve->mutex);
    if (!fill(reserve)) {
        reserve_note_full(reserve);
    } else if (reserve->full && free_bytes(reserve->directory) >= reserve->size) {
        reserve->full = false;
        log_info(NULL, "the disk that holds %s has room again", reserve->directory);
    }
    bool admitted = !reserve->full;
    pthread_mutex_unlock(&reserve->mutex);
    return admitted;
}

int64_t reserve_room(struct reserve *reserve)
{
    return admits(reserve) ? free_bytes(reserve->directory) : -1;
}

int reserve_admit(struct reserve *reserve, int64_t bytes, struct error *err)
{
    return admits(reserve) && (!bytes || bytes <= free_bytes(reserve->directory))
               ? 0
               : disk_full(reserve->directory, err);
}

bool reserve_lend(struct reserve *reserve)
{
    if (!reserve->full && free_bytes(reserve->directory) >= reserve->size)
        return false;
    pthread_mutex_lock(&reserve->mutex);
    reserve_note_full(reserve);
    /* By its name, which takes no descriptor. */
    if (unlink(reserve->path) < 0 && errno != ENOENT)
        log_warn(NULL, "cannot free %s: %s", reserve->path, strerror(errno));
    reserve->held = 0;
    return true;
}

void reserve_recall(struct reserve *reserve)
{
    fill(reserve);
    pthread_mutex_unlock(&reserve->mutex);
}
