#include "server/sandbox/docker/container.h"

#include "base/embedded.h"
#include "base/mem.h"
#include "server/sandbox/backend.h"
#include "server/sandbox/docker/api.h"
#include "server/sandbox/docker/image.h"
#include "server/sandbox/layout.h"

#include <inttypes.h>
#include <sys/param.h>
#include <unistd.h>

/* Docker maps no ids by default, and 1000 is usually a person's. See docker/worker.Dockerfile. */
#define USER_ID "65534"
#define TMPFS_OPTIONS "rw,exec,nosuid,nodev,uid=" USER_ID ",gid=" USER_ID ",size=%" PRId64 "m"
/* The worker's supervisor does not count against max_processes. */
#define HELPERS_INSIDE 1
/* The OCI runtime has threads of its own in the container until it has started the worker. */
#define TASKS_TO_START 32
/* Under gVisor the cgroup counts gVisor's own threads, and it crashes when it cannot have one. */
#define GVISOR_TASKS 256
#define GVISOR_TASKS_PER_PROCESS 8

static int64_t task_limit(const struct daemon *daemon, const struct sandbox_spec *spec)
{
    if (daemon->is_gvisor)
        return GVISOR_TASKS + GVISOR_TASKS_PER_PROCESS * spec->max_processes;
    return spec->max_processes + HELPERS_INSIDE;
}

static void add_variable(void *words, const char *name, const char *value)
{
    cJSON_AddItemToArray(words, tree_printf("%s=%s", name, value));
}

static void add_rlimit(cJSON *words, const char *name, int64_t value)
{
    cJSON_AddItemToArray(words, tree_printf("--%s=%" PRId64, name, value));
}

/* The arguments of `env -i`, which drops the variables of the image and the engine. Rlimits are set
 * here, since the engine's would bind the OCI runtime too. */
static cJSON *arguments(const struct daemon *daemon, const struct sandbox_spec *spec)
{
    const char *python[] = {"--", "/usr/bin/python3", "-s", "-S", "-c", embedded_text(WORKER_BOOT)};
    const int64_t mb = (int64_t)MIB;
    cJSON *words = cJSON_CreateArray();

    layout_environment(spec, add_variable, words);
    cJSON_AddItemToArray(words, tree_string("/usr/bin/prlimit"));
    if (!daemon->limits_memory)
        add_rlimit(words, "as", (spec->memory_mb + LAYOUT_MAPPINGS_MB) * mb);
    add_rlimit(words, "data", layout_data_mb(spec, daemon->limits_memory) * mb);
    add_rlimit(words, "stack", LAYOUT_STACK_MB * mb);
    add_rlimit(words, "nofile", LAYOUT_OPEN_FILES);
    add_rlimit(words, "core", 0);
    for (size_t i = 0; i < countof(python); i++)
        cJSON_AddItemToArray(words, tree_string(python[i]));
    return words;
}

static cJSON *host_config(const struct daemon *daemon, const struct sandbox_spec *spec)
{
    cJSON *tmpfs = cJSON_CreateObject();
    /* Docker 20.10 lists ::1 as localhost, but turns it off. */
    cJSON *sysctls =
        daemon->has_ipv6 ? TREE_OBJECT({"net.ipv6.conf.lo.disable_ipv6", tree_string("0")}) : NULL;

    for (const char *const *path = layout_writable; *path; path++)
        cJSON_AddItemToObject(tmpfs, *path, tree_printf(TMPFS_OPTIONS, spec->workspace_mb));
    return TREE_OBJECT(
        {"NetworkMode", tree_string("none")}, {"Sysctls", sysctls},
        /* Or the host's resolver settings would be copied in. */
        {"Dns", TREE_STRINGS("127.0.0.1")}, {"DnsSearch", TREE_STRINGS(".")},
        /* Private, and without the engine's own /dev/shm. */
        {"IpcMode", tree_string("none")}, {"CgroupnsMode", tree_string("private")},
        {"CapDrop", TREE_STRINGS("ALL")}, {"Runtime", tree_string(daemon->oci_runtime)},
        {"SecurityOpt", TREE_STRINGS("no-new-privileges", buf_str(&daemon->seccomp))},
        /* As process 1, the supervisor cannot be stopped by code, and so sees the server go. */
        {"Init", cJSON_CreateFalse()}, {"ReadonlyRootfs", cJSON_CreateTrue()}, {"Tmpfs", tmpfs},
        {"Memory", tree_int(spec->memory_mb * (int64_t)MIB)},
        {"MemorySwap", tree_int(spec->memory_mb * (int64_t)MIB)},
        {"PidsLimit", tree_int(MAX(task_limit(daemon, spec), TASKS_TO_START))},
        {"LogConfig", TREE_OBJECT({"Type", tree_string("none")})},
        {"AutoRemove", cJSON_CreateTrue()});
}

static cJSON *container_config(const struct daemon *daemon, const struct sandbox_spec *spec)
{
    scoped_free char *image = image_name(daemon, spec->runtime);

    return TREE_OBJECT({"Image", tree_string(image)}, {"Hostname", tree_string(LAYOUT_HOSTNAME)},
                       {"User", tree_string(USER_ID ":" USER_ID)},
                       {"WorkingDir", tree_string(LAYOUT_WORKSPACE)},
                       {"AttachStdin", cJSON_CreateTrue()}, {"AttachStdout", cJSON_CreateTrue()},
                       {"AttachStderr", cJSON_CreateTrue()}, {"OpenStdin", cJSON_CreateTrue()},
                       {"StdinOnce", cJSON_CreateTrue()},
                       {"Healthcheck", TREE_OBJECT({"Test", TREE_STRINGS("NONE")})},
                       {"Labels", TREE_OBJECT({INSTANCE_LABEL, tree_string(daemon->instance)})},
                       {"Entrypoint", TREE_STRINGS("/usr/bin/env", "-i", "PWD=" LAYOUT_WORKSPACE)},
                       {"Cmd", arguments(daemon, spec)}, {"HostConfig", host_config(daemon, spec)});
}

static int act(const struct daemon *daemon, const char *name, const char *action, cJSON *body,
               struct error *err)
{
    scoped_free char *path = xprintf("/containers/%s/%s", name, action);

    return docker_call(&daemon->engine, "POST", path, body, NULL, err);
}

static int start(const struct daemon *daemon, const char *name, const struct sandbox_spec *spec,
                 struct error *err)
{
    int64_t tasks = task_limit(daemon, spec);

    if (act(daemon, name, "start", NULL, err) < 0)
        return -1;
    if (tasks >= TASKS_TO_START || !daemon->limits_processes)
        return 0;
    return act(daemon, name, "update", TREE_OBJECT({"PidsLimit", tree_int(tasks)}), err);
}

int container_launch(const struct daemon *daemon, const char *name, const struct sandbox_spec *spec,
                     bool *may_exist, struct error *err)
{
    scoped_free char *path = xprintf("/containers/create?name=%s", name);
    int status =
        docker_call(&daemon->engine, "POST", path, container_config(daemon, spec), NULL, err);

    *may_exist = status == 0 || err->kind != ERR_EXHAUSTED;
    if (status < 0)
        return -1;
    /* Attached first, so that no container ever runs without a stream that can end it. */
    int fd = docker_attach(&daemon->engine, name, err);
    if (fd < 0 || start(daemon, name, spec, err) == 0)
        return fd;
    close(fd);
    return -1;
}
