#include "server/sandbox/bubblewrap/cgroup.h"

#include "base/file.h"
#include "base/log.h"
#include "base/mem.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REMOVE_ATTEMPTS 1000
#define REMOVE_PAUSE_US 2000

static int open_file(const char *directory, const char *file, int flags, struct error *err)
{
    scoped_free char *path = xprintf("%s/%s", directory, file);
    int fd = open(path, flags | O_CLOEXEC);

    return fd < 0 ? error_errno(err, "cannot open %s", path) : fd;
}

int cgroup_write(const char *directory, const char *file, const char *text, struct error *err)
{
    scoped_fd int fd = open_file(directory, file, O_WRONLY, err);

    if (fd < 0)
        return -1;
    if (file_write_all(fd, text, strlen(text)) < 0)
        return error_errno(err, "cannot write %s to %s/%s", text, directory, file);
    return 0;
}

/* The number after `label` in a file, or -1. */
static int64_t read_number(const char *directory, const char *file, const char *label)
{
    scoped_free char *path = xprintf("%s/%s", directory, file);
    scoped_buf struct buf text = {0};

    if (file_read(path, 16 * KIB, &text, IGNORE_ERROR) < 0)
        return -1;
    const char *at = strstr(buf_str(&text), label);
    return at ? strtoll(at + strlen(label), NULL, 10) : -1;
}

static int limit_memory(const struct cgroup *cgroup, int64_t bytes, struct error *err)
{
    scoped_free char *limit = xprintf("%" PRId64, bytes);
    const char *path = cgroup->paths[CGROUP_MEMORY];
    struct error ignored; /* The files for swap exist only if the kernel accounts for it. */

    if (cgroup->unified) {
        cgroup_write(path, "memory.swap.max", "0", &ignored);
        if (cgroup_write(path, "memory.oom.group", "1", err) < 0)
            return -1;
        return cgroup_write(path, "memory.max", limit, err);
    }
    if (cgroup_write(path, "memory.limit_in_bytes", limit, err) < 0)
        return -1;
    if (cgroup_write(path, "memory.memsw.limit_in_bytes", limit, &ignored) < 0)
        cgroup_write(path, "memory.swappiness", "0", &ignored);
    /* A parent may have turned the killer off, and a full sandbox would then hang. */
    return cgroup_write(path, "memory.oom_control", "0", err);
}

int cgroup_create(const struct cgroup_home *home, uint64_t number, int64_t memory_bytes,
                  int64_t tasks, struct cgroup *cgroup, struct error *err)
{
    scoped_free char *max_tasks = xprintf("%" PRId64, tasks);

    cgroup->unified = home->unified;
    for (int i = 0; i < CGROUP_CONTROLLERS; i++) {
        cgroup->paths[i] =
            xprintf("%s/%s%d-%" PRIu64, home->parents[i], home->prefix, getpid(), number);
        /* Controllers may share a tree. */
        if (mkdir(cgroup->paths[i], 0755) < 0 && errno != EEXIST) {
            errno = errno == ENOSPC ? ENOMEM : errno; /* The kernel's table is full, not a disk. */
            return error_errno(err, "cannot create the cgroup %s", cgroup->paths[i]);
        }
    }
    if (limit_memory(cgroup, memory_bytes, err) < 0)
        return -1;
    return cgroup_write(cgroup->paths[CGROUP_PIDS], "pids.max", max_tasks, err);
}

static void remove_directory(const char *path)
{
    struct error why;

    for (int attempt = 0; attempt < REMOVE_ATTEMPTS; attempt++) {
        if (rmdir(path) == 0 || errno != EBUSY)
            return;
        usleep(REMOVE_PAUSE_US);
    }
    errno = EBUSY;
    error_errno(&why, "cannot remove the cgroup %s", path);
    log_warn(NULL, "%s", why.message);
}

void cgroup_remove(struct cgroup *cgroup)
{
    for (int i = 0; i < CGROUP_CONTROLLERS; i++) {
        if (cgroup->paths[i])
            remove_directory(cgroup->paths[i]);
        free(cgroup->paths[i]);
    }
    *cgroup = (struct cgroup){0};
}

int cgroup_open_entries(const struct cgroup *cgroup, int fds[CGROUP_CONTROLLERS], struct error *err)
{
    /* Moving one's own thread through `tasks` skips a lock that costs milliseconds. */
    const char *file = cgroup->unified ? "cgroup.procs" : "tasks";
    int count = cgroup->unified ? 1 : CGROUP_CONTROLLERS;

    for (int i = 0; i < count; i++) {
        fds[i] = open_file(cgroup->paths[i], file, O_WRONLY, err);
        if (fds[i] < 0)
            return -1;
    }
    return count;
}

double cgroup_cpu_seconds(const struct cgroup *cgroup)
{
    const char *path = cgroup->paths[CGROUP_CPU];

    if (cgroup->unified)
        return (double)read_number(path, "cpu.stat", "usage_usec ") / 1e6;
    return (double)read_number(path, "cpuacct.usage", "") / 1e9;
}

bool cgroup_ran_out_of_memory(const struct cgroup *cgroup)
{
    const char *file = cgroup->unified ? "memory.events" : "memory.oom_control";

    return read_number(cgroup->paths[CGROUP_MEMORY], file, "\noom_kill ") > 0;
}

bool cgroup_reached_memory_limit(const struct cgroup *cgroup)
{
    const char *path = cgroup->paths[CGROUP_MEMORY];

    if (cgroup->unified)
        return read_number(path, "memory.events", "\noom ") != 0;
    /* The peak can stay a little under the limit, and version 1 does not count every refusal. */
    int64_t near = read_number(path, "memory.limit_in_bytes", "") / 10 * 9;
    return read_number(path, "memory.max_usage_in_bytes", "") >= near ||
           read_number(path, "memory.memsw.max_usage_in_bytes", "") >= near;
}

int cgroup_watch_memory(const struct cgroup *cgroup, int alarm, struct error *err)
{
    const char *path = cgroup->paths[CGROUP_MEMORY];
    scoped_fd int control = open_file(path, "memory.oom_control", O_RDONLY, err);

    if (control < 0)
        return -1;
    scoped_free char *request = xprintf("%d %d", alarm, control);
    return cgroup_write(path, "cgroup.event_control", request, err);
}
