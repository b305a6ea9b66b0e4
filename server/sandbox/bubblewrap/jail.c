#include "server/sandbox/bubblewrap/jail.h"

#include "base/mem.h"
#include "server/sandbox/bubblewrap/bwrap_args.h"
#include "server/sandbox/bubblewrap/forking.h"
#include "server/sandbox/runtime.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#define INFO_PATIENCE_MS 30000
/* A template is also charged for what its sandboxes take before they move to their own cgroups. */
#define TEMPLATE_MEMORY_MB 4096
#define TEMPLATE_TASKS 1024

static void close_all(const int *fds, size_t count)
{
    for (size_t i = 0; i < count; i++)
        close_indirect(&fds[i]);
}

static int open_pipe(int *ours, int *theirs, struct error *err)
{
    int ends[2];

    if (pipe2(ends, O_CLOEXEC) < 0)
        return error_errno(err, "cannot make a pipe");
    *ours = ends[0];
    *theirs = ends[1];
    return fcntl(*ours, F_SETFL, O_NONBLOCK) < 0 ? error_errno(err, "cannot set up a pipe") : 0;
}

static int open_stream(int *ours, int *theirs, struct error *err)
{
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return error_errno(err, "cannot make a socket pair");
    *ours = ends[0];
    *theirs = ends[1];
    if (fcntl(*ours, F_SETFL, O_NONBLOCK) < 0)
        return error_errno(err, "cannot set up a socket pair");
    return 0;
}

static int duplicate(int fd, int *copy, struct error *err)
{
    *copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    return *copy < 0 ? error_errno(err, "cannot set up a socket pair") : 0;
}

/* If memory runs out, only the template itself is to be killed, and not its jail. */
static int create_template_cgroup(struct cgroup *cgroup, const struct host *host, uint64_t number,
                                  struct error *err)
{
    if (cgroup_create(&host->cgroups, number, TEMPLATE_MEMORY_MB * (int64_t)MIB, TEMPLATE_TASKS,
                      cgroup, err) < 0)
        return -1;
    return cgroup->unified
               ? cgroup_write(cgroup->paths[CGROUP_MEMORY], "memory.oom.group", "0", err)
               : 0;
}

static int create_cgroup(struct jail *jail, const struct host *host,
                         const struct sandbox_spec *spec, uint64_t number, struct error *err)
{
    int64_t monitors = jail->kind == JAIL_FORKED ? 0 : 1;
    int64_t tasks = spec->max_processes + HELPERS_INSIDE(jail->kind) + monitors;

    if (jail->kind == JAIL_TEMPLATE)
        return create_template_cgroup(&jail->cgroup, host, number, err);
    if (cgroup_create(&host->cgroups, number, spec->memory_mb * (int64_t)MIB, tasks, &jail->cgroup,
                      err) < 0)
        return -1;
    if (jail->cgroup.unified)
        return 0;
    if (jail->memory_alarm >= 0)
        return cgroup_watch_memory(&jail->cgroup, jail->memory_alarm, err);
    errno = EMFILE;
    return error_errno(err, "cannot make an eventfd");
}

static int spawn_monitor(struct jail *jail, const struct host *host,
                         const struct sandbox_spec *spec, pid_t group,
                         const int fds[BWRAP_FD_COUNT], struct error *err)
{
    int entries[CGROUP_CONTROLLERS] = {-1, -1, -1};
    int entry_count = host->has_cgroups ? cgroup_open_entries(&jail->cgroup, entries, err) : 0;
    struct bwrap_args args = {0};
    struct process_limit limits[MAX_RLIMITS];
    int status = -1;

    if (entry_count >= 0) {
        bwrap_args_build(&args, host, spec, jail->kind);
        struct process_options options = {
            .argv = args.argv,
            .fds = fds,
            .fd_count = BWRAP_FD_COUNT,
            .cgroup_fds = entries,
            .cgroup_count = (size_t)entry_count,
            .limits = limits,
            .limit_count = bwrap_args_rlimits(host, spec, jail->kind, limits),
            .group = group,
            .uid = host->uid,
            .gid = host->gid,
            .bind_source = spec->runtime && host->stages_runtimes ? spec->runtime->directory : NULL,
            .bind_target = RUNTIME_STAGE,
        };
        status = process_spawn(&options, &jail->monitor, err);
    }
    bwrap_args_free(&args);
    close_all(entries, countof(entries));
    return status;
}

static int find_init(struct jail *jail, int info_fd, struct error *err)
{
    struct pollfd readable = {.fd = info_fd, .events = POLLIN};
    char text[KIB];
    size_t len = 0;
    struct json info;

    for (ssize_t got = 1; got > 0 && len < sizeof(text);) {
        if (poll(&readable, 1, INFO_PATIENCE_MS) <= 0)
            return error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable", "bwrap does not respond");
        got = read(info_fd, text + len, sizeof(text) - len);
        len += got > 0 ? (size_t)got : 0;
    }
    /* If bwrap or its child has given up already, standard error will tell why. */
    if (json_parse(text, len, &info, IGNORE_ERROR) < 0)
        return 0;
    pid_t pid = (pid_t)json_int(json_get(info, "child-pid"), -1);
    if (process_open(pid, &jail->monitor, &jail->init, err) == 0)
        return 0;
    /* Killing the monitor this early could strand init. The worker ends when its input does. */
    shutdown(jail->stream, SHUT_RDWR);
    process_wait(&jail->monitor);
    return -1;
}

int jail_create(struct jail *jail, const struct host *host, const struct sandbox_spec *spec,
                uint64_t number, pid_t group, struct error *err)
{
    scoped_fd int info = -1;
    int fds[BWRAP_FD_COUNT];

    for (size_t i = 0; i < countof(fds); i++)
        fds[i] = -1;
    bool failed = (host->has_cgroups && create_cgroup(jail, host, spec, number, err) < 0) ||
                  open_stream(&jail->stream, &fds[BWRAP_FD_INPUT], err) < 0 ||
                  duplicate(fds[BWRAP_FD_INPUT], &fds[BWRAP_FD_OUTPUT], err) < 0 ||
                  open_pipe(&jail->errors, &fds[BWRAP_FD_ERRORS], err) < 0 ||
                  open_pipe(&info, &fds[BWRAP_FD_INFO], err) < 0 ||
                  bwrap_args_open_files(host, jail->kind, fds, err) < 0 ||
                  spawn_monitor(jail, host, spec, group, fds, err) < 0;
    close_all(fds, countof(fds));
    return failed ? -1 : find_init(jail, info, err);
}

int jail_fork(struct jail *jail, const struct host *host, const struct sandbox_spec *spec,
              uint64_t number, const struct jail *template, struct error *err)
{
    int fds[1 + CGROUP_CONTROLLERS] = {-1, -1, -1, -1};
    int entry_count = 0;

    if (host->has_cgroups)
        entry_count = create_cgroup(jail, host, spec, number, err) < 0
                          ? -1
                          : cgroup_open_entries(&jail->cgroup, fds + 1, err);
    bool failed =
        entry_count < 0 || open_stream(&jail->stream, &fds[0], err) < 0 ||
        forking_request(template->stream, host, spec, fds, 1 + (size_t)entry_count, err) < 0;
    close_all(fds, countof(fds));
    return failed ? -1 : 0;
}

void jail_kill(const struct jail *jail)
{
    /* The monitor reaps init and then exits, so nothing is orphaned. */
    process_kill(jail->init.pidfd >= 0 ? &jail->init : &jail->monitor);
}

/* A fork answers before it joins its cgroup, and gives up if it cannot. So once the stream takes no
 * more, either the answer is there or no process will ever be in this jail. */
static void kill_unanswered_fork(struct jail *jail)
{
    if (shutdown(jail->stream, SHUT_RD) == 0 && forking_take_answer(jail, IGNORE_ERROR) == 0)
        jail_kill(jail);
}

void jail_destroy(struct jail *jail)
{
    if (jail->kind == JAIL_FORKED && jail->init.pidfd < 0)
        kill_unanswered_fork(jail);
    close_all((int[]){jail->stream, jail->errors}, 2);
    process_wait(&jail->monitor);
    process_wait(&jail->init);
    cgroup_remove(&jail->cgroup);
    *jail = NO_JAIL;
}
