/* A pod's standard streams, over a WebSocket to the API server. */
#pragma once

#include "server/sandbox/kubernetes/api.h"

struct attach;
struct ssl_ctx_st;

struct attach_handlers {
    /* These three must not free the stream. */
    void (*opened)(void *arg);
    void (*received)(void *arg, bool is_error_stream, const char *bytes, size_t len);
    /* There is room again after attach_is_full(). */
    void (*drained)(void *arg);
    /* The last callback. The status is 0 unless the API server refused to open the stream. */
    void (*closed)(void *arg, const struct kube_reply *why);
};

/* What verifies the API server. The caller frees it with SSL_CTX_free(). */
struct ssl_ctx_st *attach_trust(const struct kube_cluster *cluster, struct error *err);

/* Connects to where the last reply came from. It closes when it has been read, and nothing has
 * come, for `patience_seconds`. No callback runs before this returns. */
struct attach *attach_new(struct kube_api *api, struct ssl_ctx_st *trust, const char *pod,
                          int patience_seconds, const struct attach_handlers *handlers, void *arg);
/* Accepts NULL. */
void attach_free(struct attach *attach);

/* Writes to the pod's input, once the stream is open. */
void attach_send(struct attach *attach, const void *bytes, size_t len);
bool attach_is_full(const struct attach *attach);
void attach_pause(struct attach *attach, bool paused);
/* For how long it has been read without a byte coming. */
int64_t attach_silent_ms(const struct attach *attach);
