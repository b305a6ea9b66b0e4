/* What one sandbox holds of the operating system: processes, descriptors and a cgroup. */
#pragma once

#include "server/sandbox/bubblewrap/host.h"
#include "server/sandbox/bubblewrap/process.h"
#include "server/sandbox/sandbox.h"

enum jail_kind {
    JAIL_FRESH,    /* bwrap starts an interpreter. */
    JAIL_TEMPLATE, /* The same, and it may make namespaces. Its end is that of its forked jails. */
    JAIL_FORKED,
};

struct jail {
    enum jail_kind kind;
    struct process monitor; /* The bwrap that we started, unless the jail is forked. */
    struct process init;    /* The first inside, whose death ends every process inside. */
    struct cgroup cgroup;
    int stream;       /* The worker's standard input and output. Neither it nor the next blocks. */
    int errors;       /* Standard error, of bwrap and the worker; -1 if the jail is forked. */
    int memory_alarm; /* Borrowed, from memory_alarm_join(). */
};

#define NO_JAIL                           \
    ((struct jail){.monitor = NO_PROCESS, \
                   .init = NO_PROCESS,    \
                   .stream = -1,          \
                   .errors = -1,          \
                   .memory_alarm = -1})

/* Starts bwrap, for `jail->kind`, in the process group `group`. Blocks until it has made its
 * namespaces or has given up; in that case the stream ends and `errors` says why. The sandbox dies
 * with the calling thread. `number` must be new. Call jail_destroy() even if this fails. */
int jail_create(struct jail *jail, const struct host *host, const struct sandbox_spec *spec,
                uint64_t number, pid_t group, struct error *err);
/* The same for JAIL_FORKED, but it only asks the template: forking_take_answer() comes next. */
int jail_fork(struct jail *jail, const struct host *host, const struct sandbox_spec *spec,
              uint64_t number, const struct jail *template, struct error *err);
void jail_kill(const struct jail *jail);
/* Blocks until every process of a killed jail is gone, and frees what it held. */
void jail_destroy(struct jail *jail);
