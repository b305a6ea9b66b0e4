#include "server/sandbox/kubernetes/pod.h"

#include "base/embedded.h"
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
/* See docker/worker.Dockerfile. */
#define USER_ID 65534

static cJSON *resources(double cpu, int64_t memory_mb)
{
    return TREE_OBJECT({"cpu", tree_printf("%lldm", llround(cpu * 1000))},
                       {"memory", tree_printf("%" PRId64 "Mi", memory_mb)});
}

static cJSON *volume_name(const char *path)
{
    return tree_string(strrchr(path, '/') + 1);
}

static cJSON *volumes(const struct sandbox_spec *spec)
{
    cJSON *all = cJSON_CreateArray();

    for (const char *const *path = layout_writable; *path; path++) {
        cJSON *tmpfs = TREE_OBJECT({"medium", tree_string("Memory")},
                                   {"sizeLimit", tree_printf("%" PRId64 "Mi", spec->workspace_mb)});
        cJSON_AddItemToArray(all, TREE_OBJECT({"name", volume_name(*path)}, {"emptyDir", tmpfs}));
    }
    return all;
}

static cJSON *container(const struct kube_cluster *cluster, const struct sandbox_spec *spec)
{
    const char *init = embedded_text("server/sandbox/kubernetes/pod_init.py");
    cJSON *image = spec->runtime
                       ? tree_printf("%s:%s", cluster->runtime_image, spec->runtime->digest)
                       : tree_string(cluster->image);
    cJSON *security = TREE_OBJECT({"allowPrivilegeEscalation", cJSON_CreateFalse()},
                                  {"readOnlyRootFilesystem", cJSON_CreateTrue()},
                                  {"capabilities", TREE_OBJECT({"drop", TREE_STRINGS("ALL")})});
    cJSON *mounts = cJSON_CreateArray();

    for (const char *const *path = layout_writable; *path; path++)
        cJSON_AddItemToArray(
            mounts, TREE_OBJECT({"name", volume_name(*path)}, {"mountPath", tree_string(*path)}));
    return TREE_OBJECT(
        {"name", tree_string(POD_CONTAINER)}, {"image", image}, {"securityContext", security},
        {"workingDir", tree_string(LAYOUT_WORKSPACE)}, {"volumeMounts", mounts},
        {"command", TREE_STRINGS("/usr/bin/python3", "-I", "-S", "-c", init, TERMINATION_LOG)},
        /* The init process ends when its input does, and the sandbox with it. */
        {"stdin", cJSON_CreateTrue()}, {"stdinOnce", cJSON_CreateTrue()},
        {"terminationMessagePath", tree_string(TERMINATION_LOG)},
        {"resources", TREE_OBJECT({"requests", resources(cluster->cpu_request, spec->memory_mb)},
                                  {"limits", resources(cluster->cpu_limit, spec->memory_mb)})});
}

static cJSON *security_context(const char *profile)
{
    cJSON *seccomp = strcmp(profile, "RuntimeDefault") == 0
                         ? TREE_OBJECT({"type", tree_string(profile)})
                         : TREE_OBJECT({"type", tree_string("Localhost")},
                                       {"localhostProfile", tree_string(profile)});

    return TREE_OBJECT({"runAsNonRoot", cJSON_CreateTrue()}, {"runAsUser", tree_int(USER_ID)},
                       {"runAsGroup", tree_int(USER_ID)}, {"seccompProfile", seccomp});
}

cJSON *pod_manifest(const struct kube_cluster *cluster, const char *name,
                    const struct sandbox_spec *spec)
{
    cJSON *labels = TREE_OBJECT({WORKER_LABEL, tree_string(WORKER_LABEL_VALUE)},
                                {INSTANCE_LABEL, tree_string(cluster->instance)});
    /* Or the autoscaler keeps every node that has one, as the pod has no owner. Its run resumes. */
    cJSON *annotations =
        TREE_OBJECT({"cluster-autoscaler.kubernetes.io/safe-to-evict", tree_string("true")});
    cJSON *pod = TREE_OBJECT(
        {"restartPolicy", tree_string("Never")}, {"terminationGracePeriodSeconds", tree_int(1)},
        {"activeDeadlineSeconds", tree_int(cluster->deadline_seconds)},
        {"automountServiceAccountToken", cJSON_CreateFalse()},
        {"enableServiceLinks", cJSON_CreateFalse()}, {"hostname", tree_string(LAYOUT_HOSTNAME)},
        /* Or the cluster's resolver settings would be copied in. */
        {"dnsPolicy", tree_string("None")},
        {"dnsConfig", TREE_OBJECT({"nameservers", TREE_STRINGS("127.0.0.1")})},
        {"securityContext", security_context(cluster->seccomp_profile)}, {"volumes", volumes(spec)},
        {"containers", tree_array_of(container(cluster, spec))});

    tree_each (member, cluster->placement)
        cJSON_AddItemToObject(pod, member->string, cJSON_Duplicate(member, true));
    return TREE_OBJECT({"apiVersion", tree_string("v1")}, {"kind", tree_string("Pod")},
                       {"metadata", TREE_OBJECT({"name", tree_string(name)}, {"labels", labels},
                                                {"annotations", annotations})},
                       {"spec", pod});
}

static const cJSON *find(const cJSON *list, const char *key, const char *value)
{
    tree_each (item, list)
        if (tree_is(TREE_GET(item, key), value))
            return item;
    return NULL;
}

/* `detail` may have a "reason" and a "message". */
static void conclude(struct pod_state *state, enum pod_phase phase, const char *what,
                     const cJSON *detail)
{
    const char *reason = TREE_TEXT(detail, "reason"), *message = TREE_TEXT(detail, "message");

    state->phase = phase;
    snprintf(state->cause, sizeof(state->cause), "%s%s%.63s%s%.600s", what, *reason ? ": " : "",
             reason, *message ? ": " : "", message);
}

static void read_terminated(const cJSON *terminated, struct pod_state *state)
{
    const cJSON *reason = TREE_GET(terminated, "reason"),
                *status = TREE_GET(terminated, "exitCode");
    int code = cJSON_IsNumber(status) ? status->valueint : -1;
    scoped_free char *what = xprintf("the pod's container ended with status %d", code);

    if (tree_is(reason, "OOMKilled"))
        conclude(state, POD_OUT_OF_MEMORY, what, terminated);
    else if (code == 0) /* The init process saw its input end. */
        conclude(state, POD_LOST, "the stream to the pod was cut", NULL);
    /* Nothing inside the pod can kill its first process. */
    else if (code == KILLED || tree_is(reason, "Unknown"))
        conclude(state, POD_LOST, what, terminated);
    else
        conclude(state, POD_FAILED, what, terminated);
}

static void read_waiting(const cJSON *waiting, struct pod_state *state)
{
    const cJSON *reason = TREE_GET(waiting, "reason");
    bool hopeless = tree_is(reason, "InvalidImageName") || tree_is(reason, "ErrImageNeverPull");

    if (reason && !tree_is(reason, "ContainerCreating"))
        conclude(state, hopeless ? POD_FAILED : POD_PENDING, "the pod cannot start", waiting);
}

void pod_read(const cJSON *pod, struct pod_state *state)
{
    const cJSON *status = TREE_GET(pod, "status"), *conditions = TREE_GET(status, "conditions");
    const cJSON *disruption = find(conditions, "type", "DisruptionTarget");
    const cJSON *scheduling = find(conditions, "type", "PodScheduled");
    const cJSON *worker =
        TREE_GET(find(TREE_GET(status, "containerStatuses"), "name", POD_CONTAINER), "state");

    *state = (struct pod_state){POD_PENDING};
    if (tree_is(TREE_GET(disruption, "status"), "True"))
        conclude(state, POD_LOST, "the pod was taken away", disruption);
    else if (!pod || TREE_GET(pod, "metadata", "deletionTimestamp"))
        conclude(state, POD_LOST, "the pod was deleted", NULL);
    else if (TREE_GET(status, "reason"))
        conclude(state, POD_LOST, "the pod was stopped", status);
    else if (TREE_GET(worker, "terminated"))
        read_terminated(TREE_GET(worker, "terminated"), state);
    else if (TREE_GET(worker, "running"))
        state->phase = POD_RUNNING;
    else if (tree_is(TREE_GET(scheduling, "status"), "False"))
        conclude(state, POD_PENDING, "the pod cannot be scheduled", scheduling);
    else
        read_waiting(TREE_GET(worker, "waiting"), state);
}
