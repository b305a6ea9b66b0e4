#include "server/sandbox/bubblewrap/bwrap_args.h"

#include "base/embedded.h"
#include "base/file.h"
#include "base/mem.h"
#include "server/sandbox/backend.h"
#include "server/sandbox/layout.h"
#include "server/sandbox/runtime.h"
#include "server/sandbox/seccomp_filter.h"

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

static void add_isolation(struct bwrap_args *args, const struct host *host, enum jail_kind kind)
{
    ADD(args, "--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts",
        "--unshare-cgroup", "--new-session", "--die-with-parent", "--cap-drop", "ALL", "--uid",
        USER_ID, "--gid", USER_ID, "--hostname", LAYOUT_HOSTNAME, "--clearenv");
    /* With bwrap's init, the end of a template would be that of its sandboxes. */
    if (kind == JAIL_TEMPLATE)
        ADD(args, "--as-pid-1");
    else if (host->disables_userns)
        ADD(args, "--disable-userns"); /* The filter refuses new namespaces too. */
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
                            const struct sandbox_spec *spec, enum jail_kind kind)
{
    ADD(args, "--proc", "/proc", "--dev", "/dev");
    for (const char *const *path = layout_writable; *path; path++) {
        if (host->sizes_tmpfs && kind != JAIL_TEMPLATE)
            add_number(args, "--size", spec->workspace_mb * (int64_t)MIB);
        /* A template can write nowhere. Each of its sandboxes mounts its own here. */
        ADD(args, kind == JAIL_TEMPLATE ? "--dir" : "--tmpfs", *path);
    }
    for (size_t i = 0; i < countof(host_paths); i++)
        add_host_path(args, host_paths[i]);
    add_python(args, host, spec);
    add_file(args, BWRAP_FD_PASSWD, "/etc/passwd");
    add_file(args, BWRAP_FD_GROUP, "/etc/group");
    add_file(args, BWRAP_FD_HOSTS, "/etc/hosts");
    /* Code that was written for E2B keeps its files there. */
    ADD(args, "--symlink", LAYOUT_WORKSPACE, "/home/user");
    /* Through a writable /proc/1/mem, code could make init outlive the server. But the kernel
     * would not let a template's children write to their own if the template's were read-only. */
    if (kind != JAIL_TEMPLATE)
        ADD(args, "--remount-ro", "/proc");
    ADD(args, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", LAYOUT_WORKSPACE);
}

/* No process can raise a hard limit, so one that is already lower stays. */
static struct process_limit within_ours(int resource, int64_t value)
{
    struct rlimit ours = {.rlim_max = RLIM_INFINITY};

    getrlimit(resource, &ours);
    return (struct process_limit){resource, MIN((rlim_t)value, ours.rlim_max)};
}

static bool counts_tasks_by_rlimit(const struct host *host)
{
    return !host->has_cgroups && host->counts_by_userns;
}

static struct process_limit task_limit(const struct sandbox_spec *spec, enum jail_kind kind)
{
    return within_ours(RLIMIT_NPROC, spec->max_processes + HELPERS_INSIDE(kind));
}

size_t bwrap_args_rlimits(const struct host *host, const struct sandbox_spec *spec,
                          enum jail_kind kind, struct process_limit limits[MAX_RLIMITS])
{
    const int64_t mb = (int64_t)MIB;
    size_t count = 0;

    limits[count++] = within_ours(RLIMIT_STACK, LAYOUT_STACK_MB * mb);
    limits[count++] = within_ours(RLIMIT_NOFILE, LAYOUT_OPEN_FILES);
    limits[count++] = within_ours(RLIMIT_CORE, 0);
    /* The rest differ among its sandboxes, which could not raise them. */
    if (kind == JAIL_TEMPLATE)
        return count;
    /* RLIMIT_DATA does not count shared mappings. */
    if (!host->has_cgroups)
        limits[count++] = within_ours(RLIMIT_AS, (spec->memory_mb + LAYOUT_MAPPINGS_MB) * mb);
    if (!host->sizes_tmpfs)
        limits[count++] = within_ours(RLIMIT_FSIZE, spec->workspace_mb * mb);
    limits[count++] = within_ours(RLIMIT_DATA, layout_data_mb(spec, host->has_cgroups) * mb);
    if (kind == JAIL_FORKED && counts_tasks_by_rlimit(host))
        limits[count++] = task_limit(spec, kind);
    return count;
}

void bwrap_args_build(struct bwrap_args *args, const struct host *host,
                      const struct sandbox_spec *spec, enum jail_kind kind)
{
    ADD(args, host->bwrap);
    add_isolation(args, host, kind);
    layout_environment(spec, add_variable, args);
    add_file_system(args, host, spec, kind);
    /* This one is set inside the sandbox, at the price of another program's start. Set outside, it
     * would pass to the user namespace as a cap on all of the user's sandboxes together. */
    if (kind == JAIL_FRESH && counts_tasks_by_rlimit(host)) {
        ADD(args, PRLIMIT_PATH);
        add_owned(args, xprintf("--nproc=%" PRIu64, task_limit(spec, kind).value));
    }
    ADD(args, "--", python_of(host, spec), "-s", "-S", "-c", embedded_text(WORKER_BOOT));
    add_owned(args, NULL);
}

void bwrap_args_free(struct bwrap_args *args)
{
    for (size_t i = 0; i < args->count; i++)
        free(args->argv[i]);
    free((void *)args->argv);
    *args = (struct bwrap_args){0};
}

static int open_file(int *fd, const char *bytes, size_t len, struct error *err)
{
    *fd = memfd_create("reprise", MFD_CLOEXEC);
    if (*fd < 0 || file_write_all(*fd, bytes, len) < 0 || lseek(*fd, 0, SEEK_SET) < 0)
        return error_errno(err, "cannot make a file in memory");
    return 0;
}

int bwrap_args_open_files(const struct host *host, enum jail_kind kind, int fds[BWRAP_FD_COUNT],
                          struct error *err)
{
    static const char passwd[] = LAYOUT_USER ":x:" USER_ID ":" USER_ID "::/workspace:/bin/sh\n";
    static const char group[] = LAYOUT_USER ":x:" USER_ID ":\n";
    static const char hosts[] = "127.0.0.1 localhost " LAYOUT_HOSTNAME "\n::1 localhost\n";
    scoped_buf struct buf wider = {0};
    const struct buf *filter = kind == JAIL_TEMPLATE ? &wider : &host->filter;

    if ((kind == JAIL_TEMPLATE &&
         filter_compile_for_template(host->has_cgroups, &wider, err) < 0) ||
        open_file(&fds[BWRAP_FD_FILTER], filter->data, filter->len, err) < 0 ||
        open_file(&fds[BWRAP_FD_PASSWD], passwd, strlen(passwd), err) < 0 ||
        open_file(&fds[BWRAP_FD_GROUP], group, strlen(group), err) < 0)
        return -1;
    return open_file(&fds[BWRAP_FD_HOSTS], hosts, strlen(hosts), err);
}
