/* The bwrap command line: everything that a sandbox sees, and its rlimits. */
#pragma once

#include "server/sandbox/bubblewrap/host.h"
#include "server/sandbox/bubblewrap/process.h"
#include "server/sandbox/sandbox.h"

/* Processes in a sandbox that do not count against max_processes: bwrap's init and the worker's
 * supervisor. */
#define HELPERS_INSIDE 2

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
    struct process_limit *limits; /* For bwrap itself, and so for all that it starts. */
    size_t limit_count;
};

void bwrap_args_build(struct bwrap_args *args, const struct host *host,
                      const struct sandbox_spec *spec);
void bwrap_args_free(struct bwrap_args *args);
/* Opens the descriptors from BWRAP_FD_FILTER on; the caller closes them, even on failure. */
int bwrap_args_open_files(const struct host *host, int fds[BWRAP_FD_COUNT], struct error *err);
