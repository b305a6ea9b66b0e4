/*
 * The server's side of pod_init.py. Takes a pod's streams, and makes of them the bare stream that a
 * back end hands over, and the init process's reports. docs/contributing/worker-protocol.md lists
 * the frames.
 */
#pragma once

#include "server/sandbox/backend.h"
#include "server/sandbox/kubernetes/attach.h"

struct channel;

/* What has been learnt so far. */
struct channel_report {
    bool limits_memory, limits_processes, limits_workspace, counts_cpu;
    struct cpu_meter cpu;
    bool worker_ended; /* The init process has said so. */
    bool out_of_memory;
    bool closed;
    struct kube_reply closure; /* Why, if it is closed. */
    struct buf errors;         /* The start of what was written to standard error. */
};

/* Either may free the channel. */
struct channel_handlers {
    /* `stream` is the channel's. It ends, after all that the worker wrote, if the channel closes.
     */
    void (*opened)(void *arg, struct bufferevent *stream);
    /* The channel has closed, whether it had opened or not. */
    void (*closed)(void *arg);
};

/* `filter` is the compiled seccomp program. It, `spec` and `report` must outlive the channel. */
struct channel *channel_new(struct kube_api *api, struct ssl_ctx_st *trust, const char *pod,
                            const struct sandbox_spec *spec, const struct buf *filter,
                            struct channel_report *report, const struct channel_handlers *handlers,
                            void *arg);
/* Accepts NULL. Leaves the report. */
void channel_free(struct channel *channel);

/* Drops the rest of the worker's output, so that the init process's last words can be reached. */
void channel_skip_output(struct channel *channel);
/* Whether a report is overdue. */
bool channel_is_silent(const struct channel *channel);
