#include "server/sandbox/docker/daemon.h"

#include "base/crypto.h"
#include "base/json/fields.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/sandbox/backend.h"
#include "server/sandbox/docker/api.h"
#include "server/sandbox/seccomp_filter.h"

#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#define DEFAULT_SOCKET "/var/run/docker.sock"
#define DEFAULT_BASE_IMAGE "debian:12-slim"
#define END_ATTEMPTS 600
#define END_PAUSE_US 100000
#define UNIX_SCHEME "unix://"
#define IMAGE_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-/:@"

static int choose_socket(struct daemon *daemon, struct error *err)
{
    const char *host = getenv("DOCKER_HOST");

    if (!daemon->engine.socket && host && *host) {
        if (strncmp(host, UNIX_SCHEME, strlen(UNIX_SCHEME)) != 0)
            return error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable",
                             "DOCKER_HOST must start with " UNIX_SCHEME
                             "; change it, or name Docker's socket in sandbox.socket");
        daemon->engine.socket = xstrdup(host + strlen(UNIX_SCHEME));
    }
    if (!daemon->engine.socket)
        daemon->engine.socket = xstrdup(DEFAULT_SOCKET);
    if (daemon->engine.socket[0] != '/' ||
        strlen(daemon->engine.socket) >= sizeof((struct sockaddr_un){0}.sun_path))
        return error_field(err, "invalid_field", "sandbox", "socket",
                           "must be an absolute path of at most 107 bytes");
    return 0;
}

static int read_config(struct daemon *daemon, struct json config, struct error *err)
{
    const char *const *known = FIELDS(POOL_FIELDS, "socket", "base_image", "oci_runtime");

    daemon->base_image = xstrdup(DEFAULT_BASE_IMAGE);
    if (fields_check(config, "sandbox", known, err) < 0 ||
        field_str(config, "sandbox", "socket", &daemon->engine.socket, err) < 0 ||
        field_str(config, "sandbox", "base_image", &daemon->base_image, err) < 0 ||
        field_str(config, "sandbox", "oci_runtime", &daemon->oci_runtime, err) < 0)
        return -1;
    if (!*daemon->base_image || daemon->base_image[strspn(daemon->base_image, IMAGE_CHARACTERS)])
        return error_field(err, "invalid_field", "sandbox", "base_image",
                           "must name an image, such as " DEFAULT_BASE_IMAGE);
    return choose_socket(daemon, err);
}

static int read_oci_runtime(struct daemon *daemon, const cJSON *info, struct error *err)
{
    const char *name = daemon->oci_runtime ?: TREE_TEXT(info, "DefaultRuntime");
    const cJSON *entry = TREE_GET(info, "Runtimes", name);

    if (daemon->oci_runtime && !entry)
        return error_field(err, "invalid_field", "sandbox", "oci_runtime",
                           "is not one of the runtimes that `docker info` lists");
    daemon->is_gvisor = strstr(name, "runsc") || strstr(TREE_TEXT(entry, "path"), "runsc");
    return 0;
}

/* The engine drops a limit that it cannot enforce, with no more than a warning. */
static int read_capabilities(struct daemon *daemon, struct error *err)
{
    scoped_tree cJSON *info = NULL;

    if (docker_call(&daemon->engine, "GET", "/info", NULL, &info, err) < 0 ||
        read_oci_runtime(daemon, info, err) < 0)
        return -1;
    daemon->has_ipv6 = access("/proc/sys/net/ipv6", F_OK) == 0;
    daemon->counts_cpu = !tree_is(TREE_GET(info, "CgroupDriver"), "none");
    daemon->limits_memory = daemon->counts_cpu && cJSON_IsTrue(TREE_GET(info, "MemoryLimit"));
    daemon->limits_processes = daemon->counts_cpu && cJSON_IsTrue(TREE_GET(info, "PidsLimit"));
    if (!daemon->limits_memory || !daemon->limits_processes)
        log_warn(NULL,
                 "Docker lacks the cgroups to enforce every limit; see docs/operations/sandbox.md");
    else if (!cJSON_IsTrue(TREE_GET(info, "SwapLimit")))
        log_warn(NULL, "Docker cannot limit swap here, so memory_mb does not count it");
    return 0;
}

static int remove_orphans(const struct daemon *daemon, struct error *err)
{
    scoped_free char *label = xprintf(INSTANCE_LABEL "=%s", daemon->instance);
    scoped_free char *path = docker_query("/containers/json?all=1&filters=",
                                          TREE_OBJECT({"label", TREE_STRINGS(label)}));
    scoped_tree cJSON *containers = NULL;

    if (docker_call(&daemon->engine, "GET", path, NULL, &containers, err) < 0)
        return -1;
    tree_each (container, containers)
        if (tree_is(TREE_GET(container, "Labels", INSTANCE_LABEL), daemon->instance))
            daemon_remove(daemon, TREE_TEXT(container, "Id"));
    return 0;
}

int daemon_inspect(struct daemon *daemon, struct json config, const char *instance,
                   struct error *err)
{
    scoped_buf struct buf profile = {0};
    char digest[DIGEST_SIZE];

    sha256_hex(instance, strlen(instance), digest);
    memcpy(daemon->instance, digest, sizeof(daemon->instance) - 1);
    if (read_config(daemon, config, err) < 0 || docker_negotiate(&daemon->engine, err) < 0 ||
        read_capabilities(daemon, err) < 0)
        return -1;
    log_info(NULL, "workers are containers with the label " INSTANCE_LABEL "=%s", daemon->instance);
    filter_write_profile(daemon->limits_memory, &profile);
    buf_printf(&daemon->seccomp, "seccomp=%s", buf_str(&profile));
    return remove_orphans(daemon, err);
}

void daemon_free(struct daemon *daemon)
{
    free(daemon->engine.socket);
    free(daemon->base_image);
    free(daemon->oci_runtime);
    buf_free(&daemon->seccomp);
}

/* The lack of a descriptor must not leave a container running, so this waits for one. */
static void end_container(const struct daemon *daemon, const char *method, const char *container,
                          const char *action)
{
    scoped_free char *path = xprintf("/containers/%s%s", container, action);
    struct error err;

    for (int attempt = 0; attempt < END_ATTEMPTS; attempt++) {
        /* A conflict means that it has ended, or that the engine is already removing it. */
        if (docker_call(&daemon->engine, method, path, NULL, NULL, &err) == 0 ||
            err.kind == ERR_NOT_FOUND || err.kind == ERR_CONFLICT)
            return;
        if (err.kind != ERR_EXHAUSTED)
            break;
        usleep(END_PAUSE_US);
    }
    log_warn(NULL, "cannot end the container %s: %s", container, err.message);
}

void daemon_kill(const struct daemon *daemon, const char *container)
{
    end_container(daemon, "POST", container, "/kill");
}

void daemon_remove(const struct daemon *daemon, const char *container)
{
    end_container(daemon, "DELETE", container, "?force=1&v=1");
}
