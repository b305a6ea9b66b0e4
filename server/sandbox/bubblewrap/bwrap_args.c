#include "server/sandbox/bubblewrap/bwrap_args.h"

#include "base/embedded.h"
#include "base/file.h"
#include "base/mem.h"
#include "server/sandbox/backend.h"
#include "server/sandbox/layout.h"
#include "server/sandbox/runtime.h"

#include <inttypes.h>
#include <limits.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <unistd.h>

#define USER_ID "1000"

/* Programs and libraries. The rest of /usr, such as /usr/src and /usr/local/etc, is where servers
 * are often installed with their configuration. */
static const char *const host_paths[] = {
    "/usr/bin",          "/usr/sbin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/share",
    "/usr/local/lib",    "/bin",      "/sbin",    "/lib",       "/lib64",       "/etc/ld.so.cache",
    "/etc/alternatives",
};

static void add_owned(struct bwrap_args *args, char *argument)
{
    *array_push(args->argv, args->count) = argument;
}

static void add_all(struct bwrap_args *args, const char *const *arguments)
{
    for (; *arguments; arguments++)
        add_owned(args, xstrdup(*arguments));
}

#define ADD(args, ...) add_all(args, (const char *const[]){__VA_ARGS__, NULL})

static void add_number(struct bwrap_args *args, const char *option, int64_t value)
{
    ADD(args, option);
    add_owned(args, xprintf("%" PRId64, value));
}

static void add_variable(void *args, const char *name, const char *value)
{
    ADD(args, "--setenv", name, value);
}

static void add_isolation(struct bwrap_args *args, const struct host *host)
{
    ADD(args, "--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts",
        "--unshare-cgroup", "--new-session", "--die-with-parent", "--cap-drop", "ALL", "--uid",
        USER_ID, "--gid", USER_ID, "--hostname", LAYOUT_HOSTNAME, "--clearenv");
    /* The filter refuses new namespaces too. */
    if (host->disables_userns)
        ADD(args, "--disable-userns");
    add_number(args, "--seccomp", BWRAP_FD_FILTER);
    add_number(args, "--info-fd", BWRAP_FD_INFO);
}

/* A link is made again as a link, since it costs less than a mount. */
static void add_host_path(struct bwrap_args *args, const char *path)
{
    char target[PATH_MAX] = "";

    if (readlink(path, target, sizeof(target) - 1) > 0)
        ADD(args, "--symlink", target, path);
    else
        ADD(args, "--ro-bind-try", path, path);
}

static void add_file(struct bwrap_args *args, enum bwrap_fd fd, const char *path)
{
    add_number(args, "--file", fd);
    ADD(args, path);
}

static const char *python_of(const struct host *host, const struct sandbox_spec *spec)
{
    return spec->runtime ? spec->runtime->interpreter : host->python;
}

static void add_python(struct bwrap_args *args, const struct host *host,
                       const struct sandbox_spec *spec)
{
    const char *python = python_of(host, spec);
    scoped_free char *library = host_python_library(python);

    if (strcmp(library, "/usr/lib") != 0)
        ADD(args, "--ro-bind", python, python, "--ro-bind", library, library);
    if (spec->runtime)
        ADD(args, "--ro-bind", host->stages_runtimes ? RUNTIME_STAGE : spec->runtime->directory,
            RUNTIME_MOUNT);
}

static void add_file_system(struct bwrap_args *args, const struct host *host,
                            const struct sandbox_spec *spec)
{
    ADD(args, "--proc", "/proc", "--dev", "/dev");
    for (const char *const *path = layout_writable; *path; path++) {
        if (host->sizes_tmpfs)
            add_number(args, "--size", spec->workspace_mb * (int64_t)MIB);
        ADD(args, "--tmpfs", *path);
    }
    for (size_t i = 0; i < countof(host_paths); i++)
        add_host_path(args, host_paths[i]);
    add_python(args, host, spec);
    add_file(args, BWRAP_FD_PASSWD, "/etc/passwd");
    add_file(args, BWRAP_FD_GROUP, "/etc/group");
    add_file(args, BWRAP_FD_HOSTS, "/etc/hosts");
    /* Code that was written for E2B keeps its files there. */
    ADD(args, "--symlink", LAYOUT_WORKSPACE, "/home/user");
    /* Through a writable /proc/1/mem, code could make init outlive the server. */
    ADD(args, "--remount-ro", "/proc", "--remount-ro", "/dev", "--remount-ro", "/", "--chdir",
        LAYOUT_WORKSPACE);
}

/* No process can raise a hard limit, so one that is already lower stays. */
static uint64_t within_ours(int resource, int64_t value)
{
    struct rlimit ours = {.rlim_max = RLIM_INFINITY};

    getrlimit(resource, &ours);
    return MIN((rlim_t)value, ours.rlim_max);
}

static void add_rlimit(struct bwrap_args *args, int resource, int64_t value)
{
    *array_push(args->limits, args->limit_count) =
        (struct process_limit){resource, within_ours(resource, value)};
}

static void add_rlimits(struct bwrap_args *args, const struct host *host,
                        const struct sandbox_spec *spec)
{
    const int64_t mb = (int64_t)MIB;

    /* RLIMIT_DATA does not count shared mappings. */
    if (!host->has_cgroups)
        add_rlimit(args, RLIMIT_AS, (spec->memory_mb + LAYOUT_MAPPINGS_MB) * mb);
    if (!host->sizes_tmpfs)
        add_rlimit(args, RLIMIT_FSIZE, spec->workspace_mb * mb);
    add_rlimit(args, RLIMIT_DATA, layout_data_mb(spec, host->has_cgroups) * mb);
    add_rlimit(args, RLIMIT_STACK, LAYOUT_STACK_MB * mb);
    add_rlimit(args, RLIMIT_NOFILE, LAYOUT_OPEN_FILES);
    add_rlimit(args, RLIMIT_CORE, 0);
    /* This one is set inside the sandbox, at the price of another program's start. Set outside, it
     * would pass to the user namespace as a cap on all of the user's sandboxes together. */
    if (!host->has_cgroups && host->counts_by_userns) {
        uint64_t tasks = within_ours(RLIMIT_NPROC, spec->max_processes + HELPERS_INSIDE);
        ADD(args, PRLIMIT_PATH);
        add_owned(args, xprintf("--nproc=%" PRIu64, tasks));
    }
}

void bwrap_args_build(struct bwrap_args *args, const struct host *host,
                      const struct sandbox_spec *spec)
{
    ADD(args, host->bwrap);
    add_isolation(args, host);
    layout_environment(spec, add_variable, args);
    add_file_system(args, host, spec);
    add_rlimits(args, host, spec);
    ADD(args, "--", python_of(host, spec), "-s", "-S", "-c", embedded_text(WORKER_BOOT));
    add_owned(args, NULL);
}

void bwrap_args_free(struct bwrap_args *args)
{
    for (size_t i = 0; i < args->count; i++)
        free(args->argv[i]);
    free((void *)args->argv);
    free(args->limits);
    *args = (struct bwrap_args){0};
}

static int open_file(int *fd, const char *bytes, size_t len, struct error *err)
{
    *fd = memfd_create("reprise", MFD_CLOEXEC);
    if (*fd < 0 || file_write_all(*fd, bytes, len) < 0 || lseek(*fd, 0, SEEK_SET) < 0)
        return error_errno(err, "cannot make a file in memory");
    return 0;
}

int bwrap_args_open_files(const struct host *host, int fds[BWRAP_FD_COUNT], struct error *err)
{
    static const char passwd[] = LAYOUT_USER ":x:" USER_ID ":" USER_ID "::/workspace:/bin/sh\n";
    static const char group[] = LAYOUT_USER ":x:" USER_ID ":\n";
    static const char hosts[] = "127.0.0.1 localhost " LAYOUT_HOSTNAME "\n::1 localhost\n";

    if (open_file(&fds[BWRAP_FD_FILTER], host->filter.data, host->filter.len, err) < 0 ||
        open_file(&fds[BWRAP_FD_PASSWD], passwd, strlen(passwd), err) < 0 ||
        open_file(&fds[BWRAP_FD_GROUP], group, strlen(group), err) < 0)
        return -1;
    return open_file(&fds[BWRAP_FD_HOSTS], hosts, strlen(hosts), err);
}
