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

static void add_owned(struct command *command, char *argument)
{
    *array_push(command->argv, command->count) = argument;
}

static void add_all(struct command *command, const char *const *arguments)
{
    for (; *arguments; arguments++)
        add_owned(command, xstrdup(*arguments));
}

#define ADD(command, ...) add_all(command, (const char *const[]){__VA_ARGS__, NULL})

static void add_number(struct command *command, const char *option, int64_t value)
{
    ADD(command, option);
    add_owned(command, xprintf("%" PRId64, value));
}

static void add_variable(void *command, const char *name, const char *value)
{
    ADD(command, "--setenv", name, value);
}

static void add_isolation(struct command *command, const struct host *host)
{
    ADD(command, "--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc",
        "--unshare-uts", "--unshare-cgroup", "--new-session", "--die-with-parent", "--cap-drop",
        "ALL", "--uid", USER_ID, "--gid", USER_ID, "--hostname", LAYOUT_HOSTNAME, "--clearenv");
    /* The filter refuses new namespaces too. */
    if (host->disables_userns)
        ADD(command, "--disable-userns");
    add_number(command, "--seccomp", COMMAND_FILTER);
    add_number(command, "--info-fd", COMMAND_INFO);
}

/* A link is made again as a link, since it costs less than a mount. */
static void add_host_path(struct command *command, const char *path)
{
    char target[PATH_MAX] = "";

    if (readlink(path, target, sizeof(target) - 1) > 0)
        ADD(command, "--symlink", target, path);
    else
        ADD(command, "--ro-bind-try", path, path);
}

static void add_file(struct command *command, enum command_fd fd, const char *path)
{
    add_number(command, "--file", fd);
    ADD(command, path);
}

static const char *python_of(const struct host *host, const struct sandbox_spec *spec)
{
    return spec->runtime ? spec->runtime->interpreter : host->python;
}

static void add_python(struct command *command, const struct host *host,
                       const struct sandbox_spec *spec)
{
    const char *python = python_of(host, spec);
    scoped_free char *library = host_python_library(python);

    if (strcmp(library, "/usr/lib") != 0)
        ADD(command, "--ro-bind", python, python, "--ro-bind", library, library);
    if (spec->runtime)
        ADD(command, "--ro-bind", host->stages_runtimes ? RUNTIME_STAGE : spec->runtime->directory,
            RUNTIME_MOUNT);
}

static void add_file_system(struct command *command, const struct host *host,
                            const struct sandbox_spec *spec)
{
    ADD(command, "--proc", "/proc", "--dev", "/dev");
    for (const char *const *path = layout_writable; *path; path++) {
        if (host->sizes_tmpfs)
            add_number(command, "--size", spec->workspace_mb * (int64_t)MIB);
        ADD(command, "--tmpfs", *path);
    }
    for (size_t i = 0; i < countof(host_paths); i++)
        add_host_path(command, host_paths[i]);
    add_python(command, host, spec);
    add_file(command, COMMAND_PASSWD, "/etc/passwd");
    add_file(command, COMMAND_GROUP, "/etc/group");
    add_file(command, COMMAND_HOSTS, "/etc/hosts");
    /* Through a writable /proc/1/mem, code could make init outlive the server. */
    ADD(command, "--remount-ro", "/proc", "--remount-ro", "/dev", "--remount-ro", "/", "--chdir",
        LAYOUT_WORKSPACE);
}

/* No process can raise a hard limit, so one that is already lower stays. */
static uint64_t within_ours(int resource, int64_t value)
{
    struct rlimit ours = {.rlim_max = RLIM_INFINITY};

    getrlimit(resource, &ours);
    return MIN((rlim_t)value, ours.rlim_max);
}

static void add_rlimit(struct command *command, int resource, int64_t value)
{
    *array_push(command->limits, command->limit_count) =
        (struct process_limit){resource, within_ours(resource, value)};
}

static void add_rlimits(struct command *command, const struct host *host,
                        const struct sandbox_spec *spec)
{
    const int64_t mb = (int64_t)MIB;

    /* RLIMIT_DATA does not count shared mappings. */
    if (!host->has_cgroups)
        add_rlimit(command, RLIMIT_AS, (spec->memory_mb + LAYOUT_MAPPINGS_MB) * mb);
    if (!host->sizes_tmpfs)
        add_rlimit(command, RLIMIT_FSIZE, spec->workspace_mb * mb);
    add_rlimit(command, RLIMIT_DATA, layout_data_mb(spec, host->has_cgroups) * mb);
    add_rlimit(command, RLIMIT_STACK, LAYOUT_STACK_MB * mb);
    add_rlimit(command, RLIMIT_NOFILE, LAYOUT_OPEN_FILES);
    add_rlimit(command, RLIMIT_CORE, 0);
    /* This one is set inside the sandbox, at the price of another program's start. Set outside, it
     * would pass to the user namespace as a cap on all of the user's sandboxes together. */
    if (!host->has_cgroups && host->counts_by_userns) {
        uint64_t tasks = within_ours(RLIMIT_NPROC, spec->max_processes + HELPERS_INSIDE);
        ADD(command, PRLIMIT_PATH);
        add_owned(command, xprintf("--nproc=%" PRIu64, tasks));
    }
}

void command_build(struct command *command, const struct host *host,
                   const struct sandbox_spec *spec)
{
    ADD(command, host->bwrap);
    add_isolation(command, host);
    layout_environment(spec, add_variable, command);
    add_file_system(command, host, spec);
    add_rlimits(command, host, spec);
    ADD(command, "--", python_of(host, spec), "-s", "-S", "-c", embedded_text(WORKER_BOOT));
    add_owned(command, NULL);
}

void command_free(struct command *command)
{
    for (size_t i = 0; i < command->count; i++)
        free(command->argv[i]);
    free((void *)command->argv);
    free(command->limits);
    *command = (struct command){0};
}

static int open_file(int *fd, const char *bytes, size_t len, struct error *err)
{
    *fd = memfd_create("reprise", MFD_CLOEXEC);
    if (*fd < 0 || file_write_all(*fd, bytes, len) < 0 || lseek(*fd, 0, SEEK_SET) < 0)
        return error_errno(err, "cannot make a file in memory");
    return 0;
}

int command_open_files(const struct host *host, int fds[COMMAND_FDS], struct error *err)
{
    static const char passwd[] = LAYOUT_USER ":x:" USER_ID ":" USER_ID "::/workspace:/bin/sh\n";
    static const char group[] = LAYOUT_USER ":x:" USER_ID ":\n";
    static const char hosts[] = "127.0.0.1 localhost " LAYOUT_HOSTNAME "\n::1 localhost\n";

    if (open_file(&fds[COMMAND_FILTER], host->filter.data, host->filter.len, err) < 0 ||
        open_file(&fds[COMMAND_PASSWD], passwd, strlen(passwd), err) < 0 ||
        open_file(&fds[COMMAND_GROUP], group, strlen(group), err) < 0)
        return -1;
    return open_file(&fds[COMMAND_HOSTS], hosts, strlen(hosts), err);
}
