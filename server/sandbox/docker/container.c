#include "server/sandbox/docker/container.h"

#include "base/embedded.h"
#include "base/json/fields.h"
#include "base/json/write.h"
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

static void put_strings(struct buf *out, const char *key, const char *const *strings)
{
    json_open(out, key, '[');
    for (; *strings; strings++)
        json_put_str(out, NULL, *strings);
    json_close(out, ']');
}

static void put_variable(void *out, const char *name, const char *value)
{
    scoped_free char *assignment = xprintf("%s=%s", name, value);

    json_put_str(out, NULL, assignment);
}

static void put_rlimit(struct buf *out, const char *option, int64_t value)
{
    scoped_free char *number = xprintf("%" PRId64, value);

    put_variable(out, option, number);
}

/* `env -i` drops the variables of the image and the engine. Rlimits are set here, since the
 * engine's would bind the OCI runtime too. */
static void put_command(struct buf *out, const struct daemon *daemon,
                        const struct sandbox_spec *spec)
{
    const int64_t mb = (int64_t)MIB;

    put_strings(out, "Entrypoint", FIELDS("/usr/bin/env", "-i", "PWD=" LAYOUT_WORKSPACE));
    json_open(out, "Cmd", '[');
    layout_environment(spec, put_variable, out);
    json_put_str(out, NULL, "/usr/bin/prlimit");
    if (!daemon->limits_memory)
        put_rlimit(out, "--as", (spec->memory_mb + LAYOUT_MAPPINGS_MB) * mb);
    put_rlimit(out, "--data", layout_data_mb(spec, daemon->limits_memory) * mb);
    put_rlimit(out, "--stack", LAYOUT_STACK_MB * mb);
    put_rlimit(out, "--nofile", LAYOUT_OPEN_FILES);
    put_rlimit(out, "--core", 0);
    for (const char *const *word = FIELDS("--", "/usr/bin/python3", "-s", "-S", "-c"); *word;
         word++)
        json_put_str(out, NULL, *word);
    json_put_str(out, NULL, embedded_text(WORKER_BOOT));
    json_close(out, ']');
}

static void put_file_system(struct buf *out, const struct sandbox_spec *spec)
{
    scoped_free char *options =
        xprintf("rw,exec,nosuid,nodev,uid=" USER_ID ",gid=" USER_ID ",size=%" PRId64 "m",
                spec->workspace_mb);

    json_put_bool(out, "ReadonlyRootfs", true);
    json_open(out, "Tmpfs", '{');
    for (const char *const *path = layout_writable; *path; path++)
        json_put_str(out, *path, options);
    json_close(out, '}');
}

static void put_isolation(struct buf *out, const struct daemon *daemon)
{
    json_put_str(out, "NetworkMode", "none");
    /* Or the host's resolver settings would be copied in. */
    put_strings(out, "Dns", FIELDS("127.0.0.1"));
    put_strings(out, "DnsSearch", FIELDS("."));
    /* Docker 20.10 lists ::1 as localhost, but turns it off. */
    if (daemon->has_ipv6)
        json_put(out, "Sysctls", JSON_LITERAL("{\"net.ipv6.conf.lo.disable_ipv6\":\"0\"}"));
    json_put_str(out, "IpcMode", "none"); /* Private, and without the engine's own /dev/shm. */
    json_put_str(out, "CgroupnsMode", "private");
    put_strings(out, "CapDrop", FIELDS("ALL"));
    put_strings(out, "SecurityOpt", FIELDS("no-new-privileges", buf_str(&daemon->seccomp)));
    /* As process 1, the supervisor cannot be stopped by code, and so sees the server go. */
    json_put_bool(out, "Init", false);
    if (daemon->oci_runtime)
        json_put_str(out, "Runtime", daemon->oci_runtime);
}

static void put_host_config(struct buf *out, const struct daemon *daemon,
                            const struct sandbox_spec *spec)
{
    json_open(out, "HostConfig", '{');
    put_isolation(out, daemon);
    put_file_system(out, spec);
    json_put_int(out, "Memory", spec->memory_mb * (int64_t)MIB);
    json_put_int(out, "MemorySwap", spec->memory_mb * (int64_t)MIB);
    json_put_int(out, "PidsLimit", MAX(task_limit(daemon, spec), TASKS_TO_START));
    json_put(out, "LogConfig", JSON_LITERAL("{\"Type\":\"none\"}"));
    json_put_bool(out, "AutoRemove", true);
    json_close(out, '}');
}

static void put_container(struct buf *out, const struct daemon *daemon,
                          const struct sandbox_spec *spec)
{
    scoped_free char *image = image_name(daemon, spec->runtime);

    json_open(out, NULL, '{');
    json_put_str(out, "Image", image);
    json_put_str(out, "Hostname", LAYOUT_HOSTNAME);
    json_put_str(out, "User", USER_ID ":" USER_ID);
    json_put_str(out, "WorkingDir", LAYOUT_WORKSPACE);
    for (const char *const *key =
             FIELDS("AttachStdin", "AttachStdout", "AttachStderr", "OpenStdin", "StdinOnce");
         *key; key++)
        json_put_bool(out, *key, true);
    json_put(out, "Healthcheck", JSON_LITERAL("{\"Test\":[\"NONE\"]}"));
    json_open(out, "Labels", '{');
    json_put_str(out, INSTANCE_LABEL, daemon->instance);
    json_close(out, '}');
    put_command(out, daemon, spec);
    put_host_config(out, daemon, spec);
    json_close(out, '}');
}

static int act(const struct daemon *daemon, const char *name, const char *action, struct json body,
               struct error *err)
{
    scoped_free char *path = xprintf("/containers/%s/%s", name, action);

    return client_ok(client_call(daemon->socket, "POST", path, body, NULL, err)) ? 0 : -1;
}

static int start(const struct daemon *daemon, const char *name, const struct sandbox_spec *spec,
                 struct error *err)
{
    scoped_buf struct buf update = {0};
    int64_t tasks = task_limit(daemon, spec);

    if (act(daemon, name, "start", (struct json){0}, err) < 0)
        return -1;
    if (tasks >= TASKS_TO_START || !daemon->limits_processes)
        return 0;
    json_open(&update, NULL, '{');
    json_put_int(&update, "PidsLimit", tasks);
    json_close(&update, '}');
    return act(daemon, name, "update", json_of(&update), err);
}

int container_launch(const struct daemon *daemon, const char *name, const struct sandbox_spec *spec,
                     struct error *err)
{
    scoped_free char *path = xprintf("/containers/create?name=%s", name);
    scoped_buf struct buf body = {0};

    put_container(&body, daemon, spec);
    int status = client_call(daemon->socket, "POST", path, json_of(&body), NULL, err);
    if (status == 404)
        err->kind = ERR_NOT_FOUND;
    if (!client_ok(status))
        return -1;
    /* Attached first, so that no container ever runs without a stream that can end it. */
    int fd = client_attach(daemon->socket, name, err);
    if (fd < 0 || start(daemon, name, spec, err) == 0)
        return fd;
    close(fd);
    return -1;
}

void container_kill(const struct daemon *daemon, const char *name)
{
    struct error ended_already;

    act(daemon, name, "kill", (struct json){0}, &ended_already);
}
