#include "server/sandbox/kubernetes/pod.h"

#include "base/embedded.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/sandbox/layout.h"
#include "server/sandbox/runtime.h"

#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

/* The kubelet mounts a file of the node's disk there, which anyone may write. Code cannot get
 * through this folder, and the init process checks that. */
#define TERMINATION_LOG "/root/termination-log"
#define KILLED (128 + SIGKILL)

static const char fixed_spec[] =
    "{\"restartPolicy\":\"Never\",\"terminationGracePeriodSeconds\":1,"
    "\"automountServiceAccountToken\":false,\"enableServiceLinks\":false,"
    "\"hostname\":\"" LAYOUT_HOSTNAME "\","
    /* Or the cluster's resolver settings would be copied in. */
    "\"dnsPolicy\":\"None\",\"dnsConfig\":{\"nameservers\":[\"127.0.0.1\"]}}";

static const char fixed_container[] =
    "{\"name\":\"" POD_CONTAINER "\",\"workingDir\":\"" LAYOUT_WORKSPACE "\","
    /* The init process ends when its input does, and the sandbox with it. */
    "\"stdin\":true,\"stdinOnce\":true,"
    "\"terminationMessagePath\":\"" TERMINATION_LOG "\","
    "\"securityContext\":{\"allowPrivilegeEscalation\":false,\"readOnlyRootFilesystem\":true,"
    "\"capabilities\":{\"drop\":[\"ALL\"]}}}";

static void put_quantity(struct buf *out, const char *key, int64_t value, const char *unit)
{
    scoped_free char *text = xprintf("%" PRId64 "%s", value, unit);

    json_put_str(out, key, text);
}

static void put_resources(struct buf *out, const char *key, double cpu, int64_t memory_mb)
{
    json_open(out, key, '{');
    put_quantity(out, "cpu", llround(cpu * 1000), "m");
    put_quantity(out, "memory", memory_mb, "Mi");
    json_close(out, '}');
}

static const char *volume_name(const char *path)
{
    return strrchr(path, '/') + 1;
}

static void put_container(struct buf *out, const struct cluster *cluster,
                          const struct sandbox_spec *spec)
{
    scoped_free char *image = spec->runtime
                                  ? xprintf("%s:%s", cluster->runtime_image, spec->runtime->digest)
                                  : xstrdup(cluster->image);
    const char *init = embedded_text("server/sandbox/kubernetes/pod_init.py");

    json_open(out, NULL, '{');
    json_splice(out, JSON_LITERAL(fixed_container));
    json_put_str(out, "image", image);
    json_open(out, "command", '[');
    for (const char *const *word =
             FIELDS("/usr/bin/python3", "-I", "-S", "-c", init, TERMINATION_LOG);
         *word; word++)
        json_put_str(out, NULL, *word);
    json_close(out, ']');
    json_open(out, "resources", '{');
    put_resources(out, "requests", cluster->cpu_request, spec->memory_mb);
    put_resources(out, "limits", cluster->cpu_limit, spec->memory_mb);
    json_close(out, '}');
    json_open(out, "volumeMounts", '[');
    for (const char *const *path = layout_writable; *path; path++) {
        json_open(out, NULL, '{');
        json_put_str(out, "name", volume_name(*path));
        json_put_str(out, "mountPath", *path);
        json_close(out, '}');
    }
    json_close(out, ']');
    json_close(out, '}');
}

static void put_volumes(struct buf *out, const struct sandbox_spec *spec)
{
    json_open(out, "volumes", '[');
    for (const char *const *path = layout_writable; *path; path++) {
        json_open(out, NULL, '{');
        json_put_str(out, "name", volume_name(*path));
        json_open(out, "emptyDir", '{');
        json_put_str(out, "medium", "Memory");
        put_quantity(out, "sizeLimit", spec->workspace_mb, "Mi");
        json_close(out, '}');
        json_close(out, '}');
    }
    json_close(out, ']');
}

static void put_security(struct buf *out, const char *profile)
{
    bool runtimes_own = strcmp(profile, "RuntimeDefault") == 0;

    json_open(out, "securityContext", '{');
    /* See docker/worker.Dockerfile. */
    json_splice(out,
                JSON_LITERAL("{\"runAsNonRoot\":true,\"runAsUser\":65534,\"runAsGroup\":65534}"));
    json_open(out, "seccompProfile", '{');
    json_put_str(out, "type", runtimes_own ? profile : "Localhost");
    if (!runtimes_own)
        json_put_str(out, "localhostProfile", profile);
    json_close(out, '}');
    json_close(out, '}');
}

void pod_write(struct buf *out, const struct cluster *cluster, const char *name,
               const struct sandbox_spec *spec)
{
    json_open(out, NULL, '{');
    json_put_str(out, "apiVersion", "v1");
    json_put_str(out, "kind", "Pod");
    json_open(out, "metadata", '{');
    json_put_str(out, "name", name);
    json_open(out, "labels", '{');
    json_put_str(out, WORKER_LABEL, WORKER_LABEL_VALUE);
    json_put_str(out, INSTANCE_LABEL, cluster->instance);
    json_close(out, '}');
    json_close(out, '}');

    json_open(out, "spec", '{');
    json_splice(out, JSON_LITERAL(fixed_spec));
    json_splice(out, json_of(&cluster->placement));
    json_put_int(out, "activeDeadlineSeconds", cluster->deadline_seconds);
    put_security(out, cluster->seccomp_profile);
    put_volumes(out, spec);
    json_open(out, "containers", '[');
    put_container(out, cluster, spec);
    json_close(out, ']');
    json_close(out, '}');
    json_close(out, '}');
}

static struct json find(struct json list, const char *key, const char *value)
{
    json_each (item, list)
        if (json_is(json_get(item, key), value))
            return item;
    return (struct json){0};
}

/* `detail` may have a "reason" and a "message". */
static void conclude(struct pod_state *state, enum pod_phase phase, const char *what,
                     struct json detail)
{
    char reason[64], message[600];

    json_copy(json_get(detail, "reason"), reason, sizeof(reason));
    json_copy(json_get(detail, "message"), message, sizeof(message));
    state->phase = phase;
    snprintf(state->cause, sizeof(state->cause), "%s%s%s%s%s", what, *reason ? ": " : "", reason,
             *message ? ": " : "", message);
}

static void read_terminated(struct json terminated, struct pod_state *state)
{
    struct json reason = json_get(terminated, "reason");
    int64_t code = json_int(json_get(terminated, "exitCode"), -1);
    scoped_free char *what = xprintf("the pod's container ended with status %" PRId64, code);

    if (json_is(reason, "OOMKilled"))
        conclude(state, POD_OUT_OF_MEMORY, what, terminated);
    else if (code == 0) /* The init process saw its input end. */
        conclude(state, POD_LOST, "the stream to the pod was cut", (struct json){0});
    /* Nothing inside the pod can kill its first process. */
    else if (code == KILLED || json_is(reason, "Unknown"))
        conclude(state, POD_LOST, what, terminated);
    else
        conclude(state, POD_FAILED, what, terminated);
}

static void read_waiting(struct json waiting, struct pod_state *state)
{
    struct json reason = json_get(waiting, "reason");
    bool hopeless = choice_index(reason, FIELDS("InvalidImageName", "ErrImageNeverPull")) >= 0;

    if (json_present(reason) && !json_is(reason, "ContainerCreating"))
        conclude(state, hopeless ? POD_FAILED : POD_PENDING, "the pod cannot start", waiting);
}

void pod_read(struct json pod, struct pod_state *state)
{
    struct json status = json_get(pod, "status"), conditions = json_get(status, "conditions");
    struct json disruption = find(conditions, "type", "DisruptionTarget");
    struct json scheduling = find(conditions, "type", "PodScheduled");
    struct json container =
        json_get(find(json_get(status, "containerStatuses"), "name", POD_CONTAINER), "state");

    *state = (struct pod_state){POD_PENDING};
    if (json_is(json_get(disruption, "status"), "True"))
        conclude(state, POD_LOST, "the pod was taken away", disruption);
    else if (!pod.text || json_present(json_get(json_get(pod, "metadata"), "deletionTimestamp")))
        conclude(state, POD_LOST, "the pod was deleted", (struct json){0});
    else if (json_present(json_get(status, "reason")))
        conclude(state, POD_LOST, "the pod was stopped", status);
    else if (json_present(json_get(container, "terminated")))
        read_terminated(json_get(container, "terminated"), state);
    else if (json_present(json_get(container, "running")))
        state->phase = POD_RUNNING;
    else if (json_is(json_get(scheduling, "status"), "False"))
        conclude(state, POD_PENDING, "the pod cannot be scheduled", scheduling);
    else
        read_waiting(json_get(container, "waiting"), state);
}
