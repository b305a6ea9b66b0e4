#include "server/sandbox/bubblewrap/host.h"

#include "base/file.h"
#include "base/json/fields.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/sandbox/backend.h"
#include "server/sandbox/bubblewrap/process.h"
#include "server/sandbox/seccomp_filter.h"

#include <elf.h>
#include <fcntl.h>
#include <glob.h>
#include <libgen.h>
#include <linux/capability.h>
#include <pwd.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#define DEFAULT_PYTHON "/usr/bin/python3"
#define NOBODY 65534

static int missing(const char *program, const char *package, struct error *err)
{
    return error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable",
                     "sandboxes need %s, which is not installed; on Debian or Ubuntu, run: "
                     "sudo apt-get install %s",
                     program, package);
}

/* Not by PATH: whatever is found here is trusted to confine the code. */
static int find_bwrap(struct host *host, struct error *err)
{
    static const char *const places[] = {"/usr/local/bin/bwrap", "/usr/bin/bwrap"};

    for (size_t i = 0; i < countof(places) && !host->bwrap; i++) {
        if (access(places[i], X_OK) == 0)
            host->bwrap = xstrdup(places[i]);
    }
    if (!host->bwrap)
        return missing("bubblewrap", "bubblewrap", err);
    return access(PRLIMIT_PATH, X_OK) < 0 ? missing(PRLIMIT_PATH, "util-linux", err) : 0;
}

/* Asks bwrap for its options, since distributions add some to old versions. */
static int inspect_bwrap(struct host *host, struct error *err)
{
    scoped_fd int output = memfd_create("help", MFD_CLOEXEC);
    char *const argv[] = {host->bwrap, "--help", NULL};
    const int fds[] = {output, output, output};
    struct process_options options = {.argv = argv, .fds = fds, .fd_count = countof(fds)};
    struct process child;
    char help[16 * KIB] = "";

    if (process_spawn(&options, &child, err) < 0)
        return -1;
    process_wait(&child);
    if (pread(output, help, sizeof(help) - 1, 0) < 0)
        return error_errno(err, "cannot read the options of %s", host->bwrap);
    if (!strstr(help, "--clearenv"))
        return error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable",
                         "%s is too old or does not run: sandboxes need bubblewrap 0.5 or later",
                         host->bwrap);
    host->sizes_tmpfs = strstr(help, "--size ") != NULL;
    host->disables_userns = strstr(help, "--disable-userns") != NULL;
    if (!host->sizes_tmpfs)
        log_warn(NULL, "workspace_mb is not enforced: that needs bubblewrap 0.7 or later");
    return 0;
}

static bool is_machine_code(const char *path)
{
    scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    char magic[SELFMAG];

    return fd >= 0 && read(fd, magic, SELFMAG) == SELFMAG && memcmp(magic, ELFMAG, SELFMAG) == 0;
}

static bool has_standard_library(const char *library)
{
    scoped_free char *pattern = xprintf("%s{,64}/python3*/os.py", library);
    glob_t found;
    bool any = glob(pattern, GLOB_BRACE, NULL, &found) == 0;

    globfree(&found);
    return any;
}

char *host_python_library(const char *python)
{
    scoped_free char *copy = xstrdup(python);

    return xprintf("%s/lib", dirname(dirname(copy)));
}

static int find_python(struct host *host, struct json config, struct error *err)
{
    scoped_free char *named = NULL;

    if (field_str(config, "sandbox", "python", &named, err) < 0)
        return -1;
    if (named && named[0] != '/')
        return error_field(err, "invalid_field", "sandbox", "python", "must be an absolute path");
    host->python = realpath(named ? named : DEFAULT_PYTHON, NULL);
    if (!host->python && !named)
        return missing(DEFAULT_PYTHON, "python3", err);
    if (!host->python)
        return error_field(err, "invalid_field", "sandbox", "python", "cannot be found: %s", named);

    scoped_free char *library = host_python_library(host->python);
    if (!is_machine_code(host->python) || !has_standard_library(library))
        return error_field(err, "invalid_field", "sandbox", "python",
                           "must be an installed interpreter, not a shim or a copy, which %s is "
                           "not; to find it, run: python3 -c 'import sys; "
                           "print(sys._base_executable)'",
                           host->python);
    return 0;
}

/* Root in a container often may not. */
static bool may_mount(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};

    return syscall(SYS_capget, &header, sets) == 0 &&
           (sets[CAP_TO_INDEX(CAP_SYS_ADMIN)].effective & CAP_TO_MASK(CAP_SYS_ADMIN));
}

static int find_user(struct host *host, struct json config, struct error *err)
{
    scoped_free char *name = NULL;
    struct passwd entry = {.pw_uid = NOBODY, .pw_gid = NOBODY};
    struct passwd *found = NULL;
    char strings[16 * KIB];

    if (field_str(config, "sandbox", "user", &name, err) < 0)
        return -1;
    if (name && (getpwnam_r(name, &entry, strings, sizeof(strings), &found) != 0 || !found))
        return error_field(err, "invalid_field", "sandbox", "user",
                           "names no user of this machine: %s", name);
    if (entry.pw_uid == 0 || entry.pw_gid == 0)
        return error_field(err, "invalid_field", "sandbox", "user",
                           "must not be root, or have root's group");
    if (geteuid() == 0) {
        host->uid = entry.pw_uid;
        host->gid = entry.pw_gid;
        host->stages_runtimes = may_mount();
    } else if (name && entry.pw_uid != geteuid()) {
        return error_field(err, "invalid_field", "sandbox", "user",
                           "can name another user only if the server runs as root");
    }
    return 0;
}

static void find_cgroups(struct host *host, const char *instance)
{
    struct error why;

    host->has_cgroups = cgroup_home_open(&host->cgroups, instance, &why) == 0;
    if (!host->has_cgroups)
        log_warn(NULL,
                 "memory is limited for each process, not for each sandbox, because %s; to have "
                 "cgroups, run the server as a systemd service with Delegate=yes",
                 why.message);
}

int host_inspect(struct host *host, struct json config, const char *instance, struct error *err)
{
    bool wants_cgroups = true;
    struct utsname system;

    if (fields_check(config, "sandbox", FIELDS(POOL_FIELDS, "python", "user", "cgroup"), err) < 0 ||
        field_bool(config, "sandbox", "cgroup", &wants_cgroups, err) < 0 ||
        find_user(host, config, err) < 0 || find_python(host, config, err) < 0 ||
        find_bwrap(host, err) < 0 || inspect_bwrap(host, err) < 0)
        return -1;
    if (wants_cgroups)
        find_cgroups(host, instance);
    host->counts_by_userns = uname(&system) == 0 && strverscmp(system.release, "5.14") >= 0;
    if (!host->has_cgroups && !host->counts_by_userns)
        log_warn(NULL, "max_processes is not enforced: that needs a cgroup, or Linux 5.14");
    if (filter_compile(host->has_cgroups, &host->filter, err) < 0)
        return -1;
    return filter_compile_for_fork(&host->fork_filter, err);
}

void host_free(struct host *host)
{
    free(host->bwrap);
    free(host->python);
    cgroup_home_close(&host->cgroups);
    buf_free(&host->filter);
    buf_free(&host->fork_filter);
}

static bool setting_is(const char *path, const char *value)
{
    scoped_buf struct buf text = {0};

    return file_read(path, KIB, &text, IGNORE_ERROR) == 0 && strcmp(buf_str(&text), value) == 0;
}

static const char *namespace_remedy(void)
{
    if (setting_is("/proc/sys/kernel/unprivileged_userns_clone", "0\n"))
        return "User namespaces are disabled. Run: sudo sysctl kernel.unprivileged_userns_clone=1";
    if (setting_is("/proc/sys/user/max_user_namespaces", "0\n"))
        return "User namespaces are disabled. Run: sudo sysctl user.max_user_namespaces=16384";
    if (access("/.dockerenv", F_OK) == 0 || access("/run/.containerenv", F_OK) == 0)
        return "The server is in a container that forbids namespaces. Start the container with "
               "--security-opt seccomp=unconfined --security-opt apparmor=unconfined "
               "--security-opt systempaths=unconfined";
    if (setting_is("/proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1\n"))
        return "AppArmor restricts user namespaces. Put \"abi <abi/4.0>, profile bwrap "
               "/usr/bin/bwrap flags=(unconfined) { userns, }\" in /etc/apparmor.d/bwrap and run: "
               "sudo apparmor_parser -r /etc/apparmor.d/bwrap";
    return "Check that unprivileged users may make namespaces: the sysctls user.max_*_namespaces, "
           "a service's RestrictNamespaces=, or a container's seccomp profile";
}

const char *host_remedy(const char *complaint)
{
    static const char *const signs[] = {"namespace", "uid map", "loopback", "mount proc",
                                        "/ slave"};

    if (!strstr(complaint, "bwrap: ") && !strstr(complaint, "prlimit: "))
        return NULL;
    for (size_t i = 0; i < countof(signs); i++) {
        if (strstr(complaint, signs[i]))
            return namespace_remedy();
    }
    if (strstr(complaint, "Permission denied") && strstr(complaint, "/packages"))
        return "Run the server as a user other than root, or make DATA/runtimes a link to a "
               "directory that the sandboxes' user can reach";
    if (strstr(complaint, "Permission denied"))
        return "The user that sandboxes run as (sandbox.user) must be able to reach and run "
               "sandbox.python";
    return NULL;
}
