/* The bwrap command line: everything that a sandbox sees, and its rlimits. */
#pragma once

#include "server/sandbox/bubblewrap/host.h"
#include "server/sandbox/bubblewrap/process.h"
#include "server/sandbox/sandbox.h"

/* Processes in a sandbox that do not count against max_processes: bwrap's init and the worker's
 * supervisor. */
#define HELPERS_INSIDE 2

/* The descriptors that the command expects. */
enum command_fd {
    COMMAND_INPUT,
    COMMAND_OUTPUT,
    COMMAND_ERRORS,
    COMMAND_INFO, /* bwrap writes {"child-pid": …} here, and closes it. */
    COMMAND_FILTER,
    COMMAND_PASSWD,
    COMMAND_GROUP,
    COMMAND_HOSTS,
    COMMAND_FDS,
};

struct command {
    char **argv;
    size_t count;
    struct process_limit *limits; /* For bwrap itself, and so for all that it starts. */
    size_t limit_count;
};

void command_build(struct command *command, const struct host *host,
                   const struct sandbox_spec *spec);
void command_free(struct command *command);
/* Opens the descriptors from COMMAND_FILTER on; the caller closes them, even on failure. */
int command_open_files(const struct host *host, int fds[COMMAND_FDS], struct error *err);
