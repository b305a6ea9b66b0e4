#include "server/sandbox/kubernetes/api.h"

#include "base/clock.h"
#include "base/io/http_client.h"
#include "base/json/fields.h"
#include "base/mem.h"

#include <stdio.h>
#include <string.h>

#define CALL_TIMEOUT_MS 15000
/* A connection that has died in silence must not hold a watch for long. */
#define WATCH_TIMEOUT_MS 20000
#define WARY_MS 60000
#define MAX_REPLY (16 * MIB)
#define ONLY_METADATA(kind)                                                                     \
    "Accept: application/json;as=PartialObjectMetadata" kind ";g=meta.k8s.io;v=v1,application/" \
    "json"

struct kube_call {
    struct kube_api *api;
    struct http_transfer *transfer;
    struct buf body;
    tree_handler *event;
    kube_done *done;
    void *arg;
};

void kube_open(struct kube_api *api, struct event_base *base, struct kube_cluster *cluster)
{
    *api = (struct kube_api){base, http_client_new(base), cluster};
}

void kube_close(struct kube_api *api)
{
    http_client_free(api->http);
}

static void call_free(struct kube_call *call)
{
    buf_free(&call->body);
    free(call);
}

static bool on_data(void *arg, struct http_transfer *transfer, const char *bytes, size_t len)
{
    struct kube_call *call = arg;

    if (call->event && http_status(transfer) == 200)
        tree_read_lines(&call->body, bytes, len, call->event, call->arg);
    else
        buf_add(&call->body, bytes, len);
    return call->body.len <= MAX_REPLY;
}

void kube_explain(struct kube_reply *reply, const char *body)
{
    if (reply->status / 100 == 2)
        return;
    scoped_tree cJSON *status = cJSON_Parse(body);
    const char *message = TREE_TEXT(status, "message");
    snprintf(reply->trouble, sizeof(reply->trouble), "Kubernetes answered %d%s%.500s%s",
             reply->status, *message ? ": " : "", message,
             reply->status == 401 ? "; it does not accept the token" : "");
}

static void on_done(void *arg, struct http_transfer *transfer, const struct error *err)
{
    struct kube_call *call = arg;
    scoped_tree cJSON *body = err ? NULL : cJSON_Parse(buf_str(&call->body));
    struct kube_reply reply = {.body = body, .exhausted = err && err->kind == ERR_EXHAUSTED};

    if (err) {
        if (!call->event && !reply.exhausted) /* A watch ends by its timeout. */
            kube_note_outage(call->api);
        snprintf(reply.trouble, sizeof(reply.trouble), "cannot reach Kubernetes at %.200s: %.300s",
                 call->api->cluster->server, err->message);
    } else {
        reply.status = http_status(transfer);
        http_peer(transfer, &call->api->address);
        kube_explain(&reply, buf_str(&call->body));
    }
    call->done(call->arg, &reply);
    call_free(call);
}

static struct kube_call *start(struct kube_call wanted, const char *method, const char *path,
                               const char *accept, cJSON *body)
{
    static const struct http_handlers handlers = {on_data, on_done};
    struct kube_call *call = xalloc(sizeof(*call));
    struct kube_cluster *cluster = wanted.api->cluster;
    scoped_free char *authorization = kube_cluster_authorization(cluster);
    scoped_free char *url =
        xprintf("%s/api/v1/namespaces/%s/pods%s", cluster->server, cluster->namespace, path);
    scoped_buf struct buf text = {0};

    if (body)
        tree_put(&text, NULL, body);
    const struct http_outgoing request = {
        .method = method,
        .url = url,
        .headers = FIELDS(authorization, accept, "Content-Type: application/json"),
        .body = text.data,
        .body_len = text.len,
        .timeout_ms = wanted.event ? WATCH_TIMEOUT_MS : CALL_TIMEOUT_MS,
        .direct = true,
        .authority = cluster->authority,
    };

    *call = wanted;
    call->transfer = http_start(call->api->http, &request, &handlers, call);
    return call;
}

struct kube_call *kube_call(struct kube_api *api, const char *method, const char *path, cJSON *body,
                            kube_done *done, void *arg)
{
    const char *accept = *path == '?'                 ? ONLY_METADATA("List")
                         : strcmp(method, "GET") != 0 ? ONLY_METADATA("")
                                                      : "Accept: application/json";

    return start((struct kube_call){api, .done = done, .arg = arg}, method, path, accept, body);
}

struct kube_call *kube_watch(struct kube_api *api, const char *path, tree_handler *event,
                             kube_done *done, void *arg)
{
    return start((struct kube_call){api, .event = event, .done = done, .arg = arg}, "GET", path,
                 "Accept: application/json", NULL);
}

void kube_cancel(struct kube_call *call)
{
    if (!call)
        return;
    http_cancel(call->transfer);
    call_free(call);
}

void kube_note_outage(struct kube_api *api)
{
    api->wary_until = clock_monotonic_ms() + WARY_MS;
}

bool kube_may_pass(const struct kube_api *api, const struct kube_reply *reply)
{
    int status = reply->status;

    /* A quota is freed as other runs end. It has no reason of its own in the API. */
    if (status == 401 || status == 403)
        return clock_monotonic_ms() < api->wary_until || strstr(reply->trouble, "exceeded quota") ||
               strstr(reply->trouble, "status unknown for quota");
    return status == 0 || status == 409 || status == 429 || status >= 500;
}
