/* The bwrap command line: everything that a sandbox sees, and its rlimits. */
#pragma once

#include "server/sandbox/bubblewrap/jail.h"

/* Processes in a sandbox that do not count against max_processes: the worker's supervisor, and
 * bwrap's init unless it is forked. */
#define HELPERS_INSIDE(kind) ((kind) == JAIL_FORKED ? 1 : 2)
#define MAX_RLIMITS 7

/* The descriptors that bwrap is given. */
enum bwrap_fd {
    BWRAP_FD_INPUT,
    BWRAP_FD_OUTPUT,
    BWRAP_FD_ERRORS,
    BWRAP_FD_INFO, /* bwrap writes {"child-pid": …} here, and closes it. */
    BWRAP_FD_FILTER,
    BWRAP_FD_PASSWD,
    BWRAP_FD_GROUP,
    BWRAP_FD_HOSTS,
    BWRAP_FD_COUNT,
};

struct bwrap_args {
    char **argv;
    size_t count;
};

void bwrap_args_build(struct bwrap_args *args, const struct host *host,
                      const struct sandbox_spec *spec, enum jail_kind kind);
/* Those to set on bwrap itself, or on a forked sandbox's first process. Returns how many there are.
 */
size_t bwrap_args_rlimits(const struct host *host, const struct sandbox_spec *spec,
                          enum jail_kind kind, struct process_limit limits[MAX_RLIMITS]);
void bwrap_args_free(struct bwrap_args *args);
/* Opens the descriptors from BWRAP_FD_FILTER on; the caller closes them, even on failure. */
int bwrap_args_open_files(const struct host *host, enum jail_kind kind, int fds[BWRAP_FD_COUNT],
                          struct error *err);
