/* What one sandbox holds of the operating system: processes, descriptors and a cgroup. */
#pragma once

#include "server/sandbox/bubblewrap/host.h"
#include "server/sandbox/bubblewrap/process.h"
#include "server/sandbox/sandbox.h"

struct jail {
    struct process monitor; /* The bwrap that we started. */
    struct process init;    /* Its child, whose death ends every process inside. */
    struct cgroup cgroup;
    int stream;       /* The worker's standard input and output. None of these three blocks. */
    int errors;       /* Standard error, of bwrap and the worker. */
    int memory_alarm; /* See cgroup_watch_memory(); or -1. */
};

#define NO_JAIL                           \
    ((struct jail){.monitor = NO_PROCESS, \
                   .init = NO_PROCESS,    \
                   .stream = -1,          \
                   .errors = -1,          \
                   .memory_alarm = -1})

/* Starts bwrap in the process group `group`. Blocks until it has made its namespaces or has given
 * up; in that case the stream ends and `errors` says why. The sandbox dies with the calling thread.
 * `number` must be new. Call jail_destroy() even if this fails. */
int jail_create(struct jail *jail, const struct host *host, const struct sandbox_spec *spec,
                uint64_t number, pid_t group, struct error *err);
void jail_kill(const struct jail *jail);
/* Blocks until every process of a killed jail is gone, and frees what it held. */
void jail_destroy(struct jail *jail);
