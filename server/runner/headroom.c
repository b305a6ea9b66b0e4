#include "server/runner/headroom.h"

#include "base/file.h"
#include "base/json/fields.h"
#include "base/mem.h"
#include "server/sandbox/bubblewrap/cgroup.h"

#include <dirent.h>
#include <limits.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

/* What an ordinary run takes while its sandbox starts, and what is left for the server itself. */
#define RUN_DESCRIPTORS 12
#define SPARE_DESCRIPTORS 32
#define RUN_PROCESSES 8
#define RUN_BYTES ((int64_t)(16 * MIB))
#define SPARE_BYTES ((int64_t)(64 * MIB))

struct headroom {
    bool local;
    char *unified, *memory, *pids; /* The server's cgroups, in version 2 or 1. Each may be NULL. */
};

struct headroom *headroom_new(bool local)
{
    struct headroom *headroom = xalloc(sizeof(*headroom));
    scoped_buf struct buf own = {0};
    scoped_buf struct buf mounts = {0};
    struct error ignored;

    file_read("/proc/self/cgroup", MIB, &own, &ignored);
    file_read("/proc/self/mountinfo", 16 * MIB, &mounts, &ignored);
    *headroom = (struct headroom){local, cgroup_locate(buf_str(&own), buf_str(&mounts), ""),
                                  cgroup_locate(buf_str(&own), buf_str(&mounts), "memory"),
                                  cgroup_locate(buf_str(&own), buf_str(&mounts), "pids")};
    return headroom;
}

void headroom_free(struct headroom *headroom)
{
    free(headroom->unified);
    free(headroom->memory);
    free(headroom->pids);
    free(headroom);
}

long open_descriptors(void)
{
    struct stat listing;
    long count = 0;

    /* From Linux 6.2 on, the size is the count. */
    if (stat("/proc/self/fd", &listing) == 0 && listing.st_size > 0)
        return listing.st_size;
    DIR *directory = opendir("/proc/self/fd");
    /* With no descriptor to spare, all are in use. */
    if (!directory)
        return sysconf(_SC_OPEN_MAX);
    for (const struct dirent *entry; (entry = readdir(directory));)
        count += entry->d_name[0] != '.';
    closedir(directory);
    return count - 1;
}

/* The number that follows `label` in the file, or -1. */
static int64_t read_number(const char *directory, const char *file, const char *label)
{
    scoped_free char *path = xprintf("%s/%s", directory, file);
    scoped_buf struct buf text = {0};
    struct error ignored;
    char *end;

    file_read(path, MIB, &text, &ignored);
    const char *at = strstr(buf_str(&text), label);
    if (!at)
        return -1;
    int64_t number = strtoll(at + strlen(label), &end, 10);
    return end == at + strlen(label) ? -1 : number;
}

/* What the tightest limit leaves, of a cgroup's and its ancestors'. The lines of memory.stat that
 * `cache` names count what the kernel can take back. */
static int64_t left_in_cgroup(const char *cgroup, const char *limit, const char *used,
                              const char *const *cache)
{
    scoped_free char *directory = xstrdup(cgroup ? cgroup : "");
    int64_t least = INT64_MAX;

    for (char *slash; (slash = strrchr(directory, '/')); *slash = '\0') {
        int64_t left = read_number(directory, limit, "");
        if (left < 0 || left > INT64_MAX / 2)
            continue;
        left -= read_number(directory, used, "");
        for (const char *const *line = cache; line && *line; line++)
            left += read_number(directory, "memory.stat", *line);
        least = MIN(least, left);
    }
    return least;
}

static int64_t free_memory(const struct headroom *headroom)
{
    int64_t machine = read_number("/proc", "meminfo", "MemAvailable:");
    int64_t unified = left_in_cgroup(headroom->unified, "memory.max", "memory.current",
                                     FIELDS("\nactive_file ", "\ninactive_file "));
    int64_t old = left_in_cgroup(headroom->memory, "memory.limit_in_bytes", "memory.usage_in_bytes",
                                 FIELDS("\ntotal_active_file ", "\ntotal_inactive_file "));

    return MIN(machine < 0 ? INT64_MAX : machine * (int64_t)KIB, MIN(unified, old));
}

int headroom_measure(const struct headroom *headroom, int running, const char **cause)
{
    static const char *const causes[] = {
        "the server is short of file descriptors; raise its limit (ulimit -n)",
        "the server is short of memory",
        "the server is short of processes; raise its limit (pids.max)",
    };
    int64_t room[] = {(sysconf(_SC_OPEN_MAX) - open_descriptors() - SPARE_DESCRIPTORS - running) /
                          RUN_DESCRIPTORS,
                      INT_MAX, INT_MAX};
    size_t least = 0;

    if (headroom->local) {
        const char *pids = headroom->pids ? headroom->pids : headroom->unified;
        room[1] = (free_memory(headroom) - SPARE_BYTES) / RUN_BYTES;
        room[2] = left_in_cgroup(pids, "pids.max", "pids.current", NULL) / RUN_PROCESSES - 1;
    }
    for (size_t i = 1; i < countof(room); i++)
        least = room[i] < room[least] ? i : least;
    *cause = causes[least];
    return (int)MAX(0, MIN(room[least], INT_MAX / 2));
}
