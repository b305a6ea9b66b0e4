#include "server/sandbox/bubblewrap/guard.h"

#include "base/mem.h"

#include <fcntl.h>
#include <unistd.h>

int guard_start(struct guard *guard, struct error *err)
{
    static char *const argv[] = {"/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -KILL 0",
                                 "reprise-guard", NULL};
    int ends[2];

    if (pipe2(ends, O_CLOEXEC) < 0)
        return error_errno(err, "cannot make a pipe");
    scoped_fd int input = ends[0];
    guard->lifeline = ends[1];
    return process_spawn(&(struct process_options){.argv = argv, .fds = &input, .fd_count = 1},
                         &guard->process, err);
}

void guard_stop(struct guard *guard)
{
    process_kill(&guard->process);
    process_wait(&guard->process);
    close_indirect(&guard->lifeline);
    *guard = NO_GUARD;
}
