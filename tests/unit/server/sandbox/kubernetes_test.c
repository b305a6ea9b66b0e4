/* What a pod's status means, which refusals may pass, and the init process's keystream. */
#include "base/mem.h"
#include "server/sandbox/kubernetes/api.h"
#include "server/sandbox/kubernetes/keystream.h"
#include "server/sandbox/kubernetes/pod.h"
#include "tests/unit/check.h"

#include <sys/param.h>

/* In these, ' stands for ". */
#define CONTAINER(state) "'containerStatuses':[{'name':'worker','state':{" state "}}]"
#define STATUS(members) "{'status':{" members "}}"
#define ENDED(members) STATUS(CONTAINER("'terminated':{" members "}"))
#define RUNNING CONTAINER("'running':{}")

static const struct {
    const char *pod;
    enum pod_phase phase;
    const char *cause;
} pods[] = {
    {"{}", POD_PENDING, ""},
    {STATUS(CONTAINER("'waiting':{'reason':'ContainerCreating'}")), POD_PENDING, ""},
    {STATUS(CONTAINER("'waiting':{'reason':'ErrImagePull','message':'no'}")), POD_PENDING,
     "the pod cannot start: ErrImagePull: no"},
    {STATUS(CONTAINER("'waiting':{'reason':'ErrImageNeverPull'}")), POD_FAILED,
     "the pod cannot start: ErrImageNeverPull"},
    {STATUS("'conditions':[{'type':'PodScheduled','status':'False','message':'full'}]"),
     POD_PENDING, "the pod cannot be scheduled: full"},
    {STATUS("'containerStatuses':[{'name':'sidecar','state':{'running':{}}}]"), POD_PENDING, ""},
    {STATUS(RUNNING), POD_RUNNING, ""},
    {STATUS("'conditions':[{'type':'DisruptionTarget','status':'False'}]," RUNNING), POD_RUNNING,
     ""},
    {STATUS("'conditions':[{'type':'DisruptionTarget','status':'True','reason':'Drain'}]," RUNNING),
     POD_LOST, "the pod was taken away: Drain"},
    {"{'metadata':{'deletionTimestamp':'x'},'status':{" RUNNING "}}", POD_LOST,
     "the pod was deleted"},
    {STATUS("'reason':'Evicted'," CONTAINER("'terminated':{'exitCode':3}")), POD_LOST,
     "the pod was stopped: Evicted"},
    {ENDED("'exitCode':0"), POD_LOST, "the stream to the pod was cut"},
    {ENDED("'exitCode':137"), POD_LOST, "the pod's container ended with status 137"},
    {ENDED("'exitCode':255,'reason':'Unknown'"), POD_LOST,
     "the pod's container ended with status 255: Unknown"},
    {ENDED("'exitCode':137,'reason':'OOMKilled'"), POD_OUT_OF_MEMORY,
     "the pod's container ended with status 137: OOMKilled"},
    {ENDED("'exitCode':1"), POD_FAILED, "the pod's container ended with status 1"},
};

static void test_statuses(void)
{
    struct pod_state state;

    for (size_t i = 0; i < countof(pods); i++) {
        scoped_free char *text = xstrdup(pods[i].pod);
        for (char *quote = text; (quote = strchr(quote, '\''));)
            *quote = '"';
        scoped_tree cJSON *pod = cJSON_Parse(text);
        CHECK(pod);
        pod_read(pod, &state);
        CHECK_STR(state.cause, pods[i].cause);
        CHECK(state.phase == pods[i].phase);
    }
    pod_read(NULL, &state);
    CHECK(state.phase == POD_LOST);
}

static struct kube_api api;

static bool may_pass(int status, const char *body)
{
    struct kube_reply reply = {status};

    kube_explain(&reply, body);
    CHECK(*reply.trouble);
    return kube_may_pass(&api, &reply);
}

static void test_refusals(void)
{
    CHECK(may_pass(403, "{\"message\":\"pods \\\"a\\\" is forbidden: exceeded quota: workers\"}"));
    CHECK(may_pass(429, "") && may_pass(503, "<html>"));
    CHECK(!may_pass(403, "{\"message\":\"failed quota: workers: must specify limits.cpu\"}"));
    CHECK(!may_pass(401, "") && !may_pass(404, "{}") && !may_pass(422, "{}"));
    kube_note_outage(&api);
    CHECK(may_pass(401, "") && may_pass(403, "{}") && !may_pass(422, "{}"));
}

/* However the stream is cut up, it is what Python's hashlib gives. */
static void test_keystream(void)
{
    uint64_t seed = 1;
    char digest[DIGEST_SIZE];

    for (int round = 0; round < 50; round++) {
        struct keystream stream = {.key = "key"};
        char bytes[3 * KEYSTREAM_BLOCK] = {0};
        for (size_t at = 0, part; at < sizeof(bytes); at += part) {
            part = draw(&seed, 2 << draw(&seed, 15));
            part = MIN(part, sizeof(bytes) - at);
            keystream_apply(&stream, bytes + at, part);
        }
        sha256_hex(bytes, sizeof(bytes), digest);
        CHECK_STR(digest, "a33d6b6aa6252ffae03caff274a938a72799d9079f14441d9864ca568cbfc701");
    }
}

int main(void)
{
    test_statuses();
    test_refusals();
    test_keystream();
    return 0;
}
