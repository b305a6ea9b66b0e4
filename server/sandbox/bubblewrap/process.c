#include "server/sandbox/bubblewrap/process.h"

#include "base/file.h"
#include "base/mem.h"

#include <assert.h>
#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHILD_STACK_SIZE (64 * KIB)
#define KERNEL_SIGSET_SIZE (NSIG / 8)
#define WAIT_FOR_PIDFD ((idtype_t)3) /* P_PIDFD, which glibc before 2.36 does not name. */
#define FLAG_EXITING 4               /* The kernel's PF_EXITING. */

/* Fields of /proc/PID/stat, as proc(5) numbers them. */
enum {
    STAT_STATE = 3,
    STAT_PARENT = 4,
    STAT_FLAGS = 9,
    STAT_USER_TIME = 14,
    STAT_CHILD_SYSTEM_TIME = 17
};

/*
 * Until it executes, the child shares the memory of a threaded server. So it makes raw system
 * calls only: glibc's setuid(), for one, would change every thread of the server.
 */
#define in_child __attribute__((no_sanitize("address", "undefined")))

struct launch {
    const struct process_options *options;
    const char *failed; /* What the child could not do. */
    int failure;
};

in_child static bool join_cgroups(const struct process_options *options)
{
    for (size_t i = 0; i < options->cgroup_count; i++) {
        if (syscall(SYS_write, options->cgroup_fds[i], "0", 1) < 0)
            return false;
    }
    return true;
}

in_child static bool arrange_descriptors(const struct process_options *options)
{
    long moved[PROCESS_MAX_FDS];
    size_t count = options->fd_count;

    /* Out of the way first, since a source may have the number that another is to get. */
    for (size_t i = 0; i < count; i++) {
        moved[i] = syscall(SYS_fcntl, options->fds[i], F_DUPFD, count);
        if (moved[i] < 0)
            return false;
    }
    for (size_t i = 0; i < count; i++) {
        if (syscall(SYS_dup3, moved[i], i, 0) < 0)
            return false;
    }
    return syscall(SYS_close_range, count, ~0U, 0) == 0;
}

in_child static bool bind_privately(const struct process_options *options)
{
    return syscall(SYS_unshare, CLONE_NEWNS) == 0 &&
           syscall(SYS_mount, NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) == 0 &&
           syscall(SYS_mount, options->bind_source, options->bind_target, NULL, MS_BIND, NULL) == 0;
}

in_child static bool set_limits(const struct process_options *options)
{
    for (size_t i = 0; i < options->limit_count; i++) {
        const uint64_t both[] = {options->limits[i].value, options->limits[i].value};
        if (syscall(SYS_prlimit64, 0, options->limits[i].resource, both, NULL) < 0)
            return false;
    }
    return true;
}

in_child static bool change_user(const struct process_options *options)
{
    return syscall(SYS_setgroups, 0, NULL) == 0 &&
           syscall(SYS_setresgid, options->gid, options->gid, options->gid) == 0 &&
           syscall(SYS_setresuid, options->uid, options->uid, options->uid) == 0;
}

in_child static void reset_signals(void)
{
    /* Zeroes are SIG_DFL and an empty set, in every architecture's layout. */
    static const uint64_t zeroes[8];

    for (int number = 1; number < NSIG; number++)
        syscall(SYS_rt_sigaction, number, zeroes, NULL, KERNEL_SIGSET_SIZE);
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, zeroes, NULL, KERNEL_SIGSET_SIZE);
}

/* Returns only if it fails, with what it could not do. */
in_child static const char *execute(const struct process_options *options)
{
    static char *const no_environment[] = {NULL};

    /* Before any descriptor is closed: see guard.h. */
    if (syscall(SYS_setpgid, 0, options->group) < 0)
        return "set the process group of";
    if (!join_cgroups(options))
        return "set the cgroup of";
    if (!arrange_descriptors(options))
        return "set the descriptors (which needs Linux 5.9) of";
    if (options->bind_source && !bind_privately(options))
        return "mount the runtime for";
    if (!set_limits(options))
        return "set the limits of";
    if (options->uid != 0 && !change_user(options))
        return "set the user of";
    if (syscall(SYS_chdir, "/") < 0)
        return "set the directory of";
    syscall(SYS_umask, 022);
    reset_signals();
    syscall(SYS_execve, options->argv[0], options->argv, no_environment);
    return "execute";
}

in_child static int child_main(void *arg)
{
    struct launch *launch = arg;

    launch->failed = execute(launch->options);
    launch->failure = errno;
    return 127;
}

int process_spawn(const struct process_options *options, struct process *child, struct error *err)
{
    scoped_free char *stack = xalloc(CHILD_STACK_SIZE);
    struct launch launch = {.options = options};
    int dumpable = prctl(PR_GET_DUMPABLE);
    sigset_t all;
    sigset_t before;

    assert(options->fd_count <= PROCESS_MAX_FDS);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    child->pid = clone(child_main, stack + CHILD_STACK_SIZE,
                       CLONE_VM | CLONE_VFORK | CLONE_PIDFD | SIGCHLD, &launch, &child->pidfd);
    if (child->pid < 0) {
        launch = (struct launch){.failed = "make a process for", .failure = errno};
        *child = NO_PROCESS;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    /* The child's change of user made the memory that it shared with us undumpable. */
    if (dumpable == 1)
        prctl(PR_SET_DUMPABLE, 1);
    if (!launch.failed)
        return 0;
    process_wait(child);
    errno = launch.failure;
    return error_errno(err, "cannot %s %s", launch.failed, options->argv[0]);
}

/* The sum of some fields of a process's stat file, or -1 if it cannot be read. */
static int64_t sum_stat(const char *proc, long pid, int first, int last, struct error *err)
{
    scoped_free char *path = xprintf("%s/%ld/stat", proc, pid);
    scoped_buf struct buf stat = {0};
    int64_t sum = 0;

    if (file_read(path, 4 * KIB, &stat, err) < 0)
        return -1;
    /* The process chooses its name, which may hold spaces and brackets. */
    const char *at = strrchr(buf_str(&stat), ')');
    for (int field = STAT_STATE; at && field <= last; field++) {
        at = strchr(at + 1, ' ');
        if (at && field >= first)
            sum += strtoll(at, NULL, 10);
    }
    return sum;
}

int process_open(pid_t pid, const struct process *parent, struct process *process,
                 struct error *err)
{
    int pidfd = (int)syscall(SYS_pidfd_open, pid, 0);

    if (pidfd < 0)
        return errno == ESRCH ? 0 : error_errno(err, "cannot open process %d", pid);
    int64_t its_parent = sum_stat("/proc", pid, STAT_PARENT, STAT_PARENT, err);
    if (its_parent == parent->pid)
        *process = (struct process){pid, pidfd};
    else
        close(pidfd);
    return its_parent < 0 && err->kind == ERR_EXHAUSTED ? -1 : 0;
}

int process_adopt(int pidfd, struct process *process, struct error *err)
{
    static const char label[] = "\nPid:";
    scoped_free char *path = xprintf("/proc/self/fdinfo/%d", pidfd);
    scoped_buf struct buf info = {0};

    if (file_read(path, 4 * KIB, &info, err) == 0) {
        const char *at = strstr(buf_str(&info), label);
        if (at) {
            *process = (struct process){(pid_t)strtol(at + strlen(label), NULL, 10), pidfd};
            return 0;
        }
        error_set(err, ERR_INVALID, "worker_protocol", "a descriptor is not that of a process");
    }
    close(pidfd);
    return -1;
}

bool process_is_ending(const struct process *process)
{
    struct pollfd ended = {.fd = process->pidfd, .events = POLLIN};
    int64_t flags = sum_stat("/proc", process->pid, STAT_FLAGS, STAT_FLAGS, IGNORE_ERROR);

    return poll(&ended, 1, 0) > 0 || (flags > 0 && (flags & FLAG_EXITING));
}

void process_kill(const struct process *process)
{
    if (process->pidfd >= 0)
        syscall(SYS_pidfd_send_signal, process->pidfd, SIGKILL, NULL, 0);
}

void process_wait(struct process *process)
{
    struct pollfd ended = {.fd = process->pidfd, .events = POLLIN};
    siginfo_t info;

    if (process->pidfd < 0)
        return;
    TEMP_FAILURE_RETRY(poll(&ended, 1, -1));
    TEMP_FAILURE_RETRY(waitid(WAIT_FOR_PIDFD, (id_t)process->pidfd, &info, WEXITED));
    close(process->pidfd);
    *process = NO_PROCESS;
}

double process_namespace_cpu_seconds(const struct process *init)
{
    scoped_free char *proc = xprintf("/proc/%d/root/proc", init->pid);
    DIR *directory = opendir(proc);
    int64_t ticks = 0;

    if (!directory)
        return -1;
    for (const struct dirent *entry; (entry = readdir(directory));) {
        struct error gone;
        int64_t used = isdigit((unsigned char)entry->d_name[0])
                           ? sum_stat(proc, strtol(entry->d_name, NULL, 10), STAT_USER_TIME,
                                      STAT_CHILD_SYSTEM_TIME, &gone)
                           : 0;
        ticks += used > 0 ? used : 0;
    }
    closedir(directory);
    return (double)ticks / (double)sysconf(_SC_CLK_TCK);
}
