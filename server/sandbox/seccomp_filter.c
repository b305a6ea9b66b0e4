/*
 * An allow list. Anything else fails with ENOSYS, which libraries take as the sign to fall back:
 * from clone3, whose flags a filter cannot see, to clone, and from io_uring to epoll.
 */
#include "server/sandbox/seccomp_filter.h"

#include "base/json/tree.h"
#include "base/mem.h"

#include <asm/termbits.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <netinet/in.h>
#include <sched.h>
#include <seccomp.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

static const char ordinary_calls[] =
    /* Descriptors */
    "read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek close "
    "close_range dup dup2 dup3 flock pipe pipe2 sendfile copy_file_range fsync fdatasync "
    "fadvise64 readahead "
    /* Files */
    "open openat openat2 creat stat lstat fstat newfstatat statx statfs fstatfs access faccessat "
    "faccessat2 getdents getdents64 getcwd chdir fchdir mkdir mkdirat rmdir rename renameat "
    "renameat2 link linkat symlink symlinkat readlink readlinkat unlink unlinkat mknod mknodat "
    "chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat umask truncate ftruncate "
    "fallocate utime utimes utimensat futimesat getxattr lgetxattr fgetxattr listxattr llistxattr "
    "flistxattr setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr "
    /* Waiting */
    "poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait "
    "epoll_pwait2 eventfd eventfd2 futex pause restart_syscall "
    /* Memory */
    "brk mmap munmap mremap mprotect madvise msync mincore mlock munlock membarrier get_mempolicy "
    /* Processes and threads */
    "fork vfork execve execveat exit exit_group wait4 waitid getpid getppid gettid getpgid getpgrp "
    "setpgid getsid setsid pidfd_open prctl arch_prctl set_tid_address set_robust_list rseq "
    "getrlimit setrlimit getrusage times getpriority setpriority getcpu sched_yield "
    "sched_getaffinity sched_setaffinity sched_getparam sched_getscheduler sched_getattr "
    "sched_get_priority_max sched_get_priority_min "
    /* Identity, which cannot change: there is one user and no capability */
    "getuid geteuid getresuid getgid getegid getresgid getgroups setuid setreuid setresuid setgid "
    "setregid setresgid capget "
    /* Signals */
    "kill tkill tgkill pidfd_send_signal rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending "
    "rt_sigsuspend rt_sigtimedwait rt_sigqueueinfo sigaltstack signalfd signalfd4 "
    /* Time */
    "time gettimeofday clock_gettime clock_getres nanosleep clock_nanosleep alarm getitimer "
    "setitimer timer_create timer_settime timer_gettime timer_getoverrun timer_delete "
    "timerfd_create timerfd_settime timerfd_gettime "
    /* Sockets, once made */
    "bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt "
    "sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg "
    /* The system, and ways to give up more */
    "uname sysinfo getrandom landlock_create_ruleset landlock_add_rule landlock_restrict_self";

static const char shared_memory_calls[] =
    "memfd_create shmget shmat shmdt shmctl semget semop semtimedop semctl";

/* Enough for pipes, sockets and pseudo-terminals. TIOCSTI and TIOCLINUX are not here. */
static const unsigned long ioctls[] = {
    FIONREAD, FIONBIO,    FIOCLEX,     FIONCLEX,     TCGETS,      TCSETS,     TCSETSW,    TCSETSF,
    TCGETS2,  TCSETS2,    TCSETSW2,    TCSETSF2,     TCFLSH,      TIOCGPGRP,  TIOCSPGRP,  TIOCSCTTY,
    TIOCGPTN, TIOCSPTLCK, TIOCGPTPEER, SIOCGIFINDEX, SIOCGIFNAME, TIOCGWINSZ, TIOCSWINSZ, TIOCNOTTY,
};

/* Every command of fcntl() below this is POSIX's, or concerns only locks and the caller's signals.
 */
#define FIRST_LINUX_FCNTL 1024
/* Not F_SETLEASE and F_NOTIFY, which would stall or watch other sandboxes' use of a shared file. */
static const unsigned long linux_fcntls[] = {F_DUPFD_CLOEXEC, F_SETPIPE_SZ, F_GETPIPE_SZ,
                                             F_ADD_SEALS, F_GET_SEALS};

static const struct {
    unsigned family;
    unsigned protocol;
} sockets[] = {
    {AF_UNIX, 0},  {AF_NETLINK, NETLINK_ROUTE}, /* getaddrinfo() lists interfaces with it. */
    {AF_INET, 0},  {AF_INET, IPPROTO_TCP},      {AF_INET, IPPROTO_UDP},
    {AF_INET6, 0}, {AF_INET6, IPPROTO_TCP},     {AF_INET6, IPPROTO_UDP},
};

#define NAMESPACE_FLAGS                                                                        \
    (CLONE_NEWNS | CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS | \
     CLONE_NEWCGROUP)

/* Above every system call's number. */
#define CALL_NUMBERS 1024

struct rule {
    int call;
    unsigned count;
    struct scmp_arg_cmp conditions[2];
};

struct rules {
    struct rule *items;
    size_t count;
};

static void allow(struct rules *rules, struct rule rule)
{
    *array_push(rules->items, rules->count) = rule;
}

static void allow_named(struct rules *rules, const char *names)
{
    scoped_free char *copy = xstrdup(names);
    char *rest = copy;

    for (const char *name; (name = strsep(&rest, " "));) {
        /* Negative if this architecture, or this libseccomp, has no such call. */
        int number = seccomp_syscall_resolve_name(name);
        if (number >= 0)
            allow(rules, (struct rule){number});
    }
}

/* The kernel reads only the low half of the request. */
static void allow_ioctl(struct rules *rules, unsigned long request)
{
    allow(rules, (struct rule){SCMP_SYS(ioctl), 1, {{1, SCMP_CMP_MASKED_EQ, UINT32_MAX, request}}});
}

static void allow_fcntl(struct rules *rules, uint32_t mask, unsigned long command)
{
    allow(rules, (struct rule){SCMP_SYS(fcntl), 1, {{1, SCMP_CMP_MASKED_EQ, mask, command}}});
}

/* The caller frees `items`. */
static struct rules list_rules(bool memory_cgroup)
{
    struct rules rules = {0};

    allow_named(&rules, ordinary_calls);
    if (memory_cgroup)
        allow_named(&rules, shared_memory_calls);
    allow(&rules, (struct rule){SCMP_SYS(clone), 1, {{0, SCMP_CMP_MASKED_EQ, NAMESPACE_FLAGS, 0}}});
    /* Only of the caller: a limit of processor time would kill even the sandbox's process 1. */
    allow(&rules, (struct rule){SCMP_SYS(prlimit64), 1, {{0, SCMP_CMP_EQ, 0}}});
    allow(&rules, (struct rule){SCMP_SYS(socketpair), 1, {{0, SCMP_CMP_EQ, AF_UNIX}}});
    allow_fcntl(&rules, UINT32_MAX - (FIRST_LINUX_FCNTL - 1), 0);
    for (size_t i = 0; i < countof(linux_fcntls); i++)
        allow_fcntl(&rules, UINT32_MAX, linux_fcntls[i]);
    for (size_t i = 0; i < countof(ioctls); i++)
        allow_ioctl(&rules, ioctls[i]);
    for (size_t i = 0; i < countof(sockets); i++)
        allow(&rules, (struct rule){SCMP_SYS(socket),
                                    2,
                                    {{0, SCMP_CMP_EQ, sockets[i].family},
                                     {2, SCMP_CMP_EQ, sockets[i].protocol}}});
    return rules;
}

/* Returns 0 or a negated error number, as libseccomp does. */
static int export(scmp_filter_ctx filter, struct buf *program)
{
    scoped_fd int file = memfd_create("seccomp", MFD_CLOEXEC);
    char chunk[4 * KIB];
    off_t offset = 0;
    ssize_t got;

    if (file < 0)
        return -errno;
    int status = seccomp_export_bpf(filter, file);
    if (status < 0)
        return status;
    for (; (got = pread(file, chunk, sizeof(chunk), offset)) > 0; offset += got)
        buf_add(program, chunk, (size_t)got);
    return got < 0 ? -errno : 0;
}

enum listing {
    ALLOW_LIST,
    DENY_LIST
};

/* Frees the rules. */
static int compile(struct rules rules, enum listing listing, struct buf *program, struct error *err)
{
    uint32_t listed = listing == ALLOW_LIST ? SCMP_ACT_ALLOW : SCMP_ACT_ERRNO(ENOSYS);
    uint32_t others = listing == ALLOW_LIST ? SCMP_ACT_ERRNO(ENOSYS) : SCMP_ACT_ALLOW;
    scmp_filter_ctx filter = seccomp_init(others);
    int status = filter ? 0 : -ENOMEM;

    /* Calls of another ABI, such as i386 or x32, have other numbers. */
    if (status == 0)
        status = seccomp_attr_set(filter, SCMP_FLTATR_ACT_BADARCH, SCMP_ACT_KILL_PROCESS);
    for (size_t i = 0; status == 0 && i < rules.count; i++)
        status = seccomp_rule_add_array(filter, listed, rules.items[i].call, rules.items[i].count,
                                        rules.items[i].conditions);
    if (status == 0)
        status = export(filter, program);
    seccomp_release(filter);
    free(rules.items);
    errno = -status;
    return status < 0 ? error_errno(err, "cannot build the seccomp filter") : 0;
}

int filter_compile(bool memory_cgroup, struct buf *program, struct error *err)
{
    return compile(list_rules(memory_cgroup), ALLOW_LIST, program, err);
}

/* What a template's children need to confine themselves. None of it is in list_rules(). */
static struct rules with_forking(struct rules rules)
{
    const uint64_t first = CLONE_NEWUSER | CLONE_NEWPID, rest = NAMESPACE_FLAGS & ~first;

    allow(&rules,
          (struct rule){SCMP_SYS(clone), 1, {{0, SCMP_CMP_MASKED_EQ, NAMESPACE_FLAGS, first}}});
    allow(&rules, (struct rule){SCMP_SYS(unshare), 1, {{0, SCMP_CMP_EQ, rest}}});
    allow_named(&rules, "mount capset");
    allow_ioctl(&rules, SIOCSIFFLAGS);
    return rules;
}

int filter_compile_for_template(bool memory_cgroup, struct buf *program, struct error *err)
{
    return compile(with_forking(list_rules(memory_cgroup)), ALLOW_LIST, program, err);
}

int filter_compile_for_fork(struct buf *program, struct error *err)
{
    return compile(with_forking((struct rules){0}), DENY_LIST, program, err);
}

static void add_name(cJSON *names, int call)
{
    scoped_free char *name = seccomp_syscall_resolve_num_arch(SCMP_ARCH_NATIVE, call);

    cJSON_AddItemToArray(names, tree_string(name));
}

static cJSON *allowance(const struct rule *rule)
{
    cJSON *names = cJSON_CreateArray(), *conditions = cJSON_CreateArray();

    add_name(names, rule->call);
    for (unsigned i = 0; i < rule->count; i++) {
        const struct scmp_arg_cmp *test = &rule->conditions[i];
        const char *op = test->op == SCMP_CMP_EQ ? "SCMP_CMP_EQ" : "SCMP_CMP_MASKED_EQ";
        cJSON_AddItemToArray(conditions,
                             TREE_OBJECT({"index", tree_int(test->arg)}, {"op", tree_string(op)},
                                         {"value", tree_int((int64_t)test->datum_a)},
                                         {"valueTwo", tree_int((int64_t)test->datum_b)}));
    }
    return TREE_OBJECT({"action", tree_string("SCMP_ACT_ALLOW")}, {"names", names},
                       {"args", conditions});
}

/* Frees the rules. */
static void write_profile(struct rules rules, struct buf *out)
{
    cJSON *calls = cJSON_CreateArray(), *refused = cJSON_CreateArray();
    bool listed[CALL_NUMBERS] = {0};

    for (size_t i = 0; i < rules.count; i++) {
        listed[rules.items[i].call] = true;
        cJSON_AddItemToArray(calls, allowance(&rules.items[i]));
    }
    /* Docker 20.10 ignores defaultErrnoRet and gives EPERM, so the refused calls are named too. */
    for (int call = 0; call < CALL_NUMBERS; call++)
        if (!listed[call])
            add_name(refused, call);
    cJSON_AddItemToArray(calls, TREE_OBJECT({"action", tree_string("SCMP_ACT_ERRNO")},
                                            {"errnoRet", tree_int(ENOSYS)}, {"names", refused}));
    tree_put(out, NULL,
             TREE_OBJECT({"defaultAction", tree_string("SCMP_ACT_ERRNO")},
                         {"defaultErrnoRet", tree_int(ENOSYS)}, {"syscalls", calls}));
    free(rules.items);
}

void filter_write_profile(bool memory_cgroup, struct buf *out)
{
    write_profile(list_rules(memory_cgroup), out);
}

void filter_write_pod_profile(struct buf *out)
{
    struct rules rules = list_rules(true);

    allow(&rules,
          (struct rule){SCMP_SYS(unshare), 1, {{0, SCMP_CMP_EQ, CLONE_NEWUSER | CLONE_NEWNET}}});
    allow_ioctl(&rules, SIOCGIFFLAGS);
    allow_ioctl(&rules, SIOCSIFFLAGS);
    write_profile(rules, out);
}
