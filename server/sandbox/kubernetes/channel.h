/*
 * The server's side of warden.py. Takes a pod's streams, and makes of them the bare stream that a
 * back end hands over, and the warden's reports. docs/worker-protocol.md lists the frames.
 */
#pragma once

#include "server/sandbox/backend.h"
#include "server/sandbox/kubernetes/attach.h"

struct link;

/* What has been learnt so far. */
struct link_report {
    bool limits_memory, limits_processes, limits_workspace, counts_cpu;
    struct cpu_meter cpu;
    bool worker_ended; /* The warden has said so. */
    bool out_of_memory;
    bool closed;
    struct api_reply closure; /* Why, if it is closed. */
    struct buf errors;        /* The start of what was written to standard error. */
};

/* Either may free the link. */
struct link_handlers {
    /* `stream` is the link's. It ends, after all that the worker wrote, if the link closes. */
    void (*opened)(void *arg, struct bufferevent *stream);
    /* The link has closed, whether it had opened or not. */
    void (*closed)(void *arg);
};

/* `filter` is the compiled seccomp program. It, `spec` and `report` must outlive the link. */
struct link *link_new(struct api *api, struct ssl_ctx_st *trust, const char *pod,
                      const struct sandbox_spec *spec, const struct buf *filter,
                      struct link_report *report, const struct link_handlers *handlers, void *arg);
/* Accepts NULL. Leaves the report. */
void link_free(struct link *link);

/* Drops the rest of the worker's output, so that the warden's last words can be reached. */
void link_skip_output(struct link *link);
/* Whether a report is overdue. */
bool link_is_silent(const struct link *link);
