#include "server/tools/mcp/child.h"

#include "base/mem.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdbool.h>
#include <unistd.h>

/* The program has a second to notice the end of its input, and two more after SIGTERM. */
#define GUARD "trap '' HUP INT TERM; read _; sleep 1; kill -TERM 0; sleep 2; kill -KILL 0"

/* Returns 0, with errno set, on failure. A `group` of 0 makes a new one. */
static pid_t spawn(char *const *argv, char *const *environment, const char *directory,
                   const int streams[3], pid_t group)
{
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t all, none;
    pid_t pid = 0;

    sigfillset(&all);
    sigemptyset(&none);
    posix_spawn_file_actions_init(&actions);
    for (int fd = 0; fd < 3; fd++)
        posix_spawn_file_actions_adddup2(&actions, streams[fd], fd);
    posix_spawn_file_actions_addclosefrom_np(&actions, 3);
    if (directory)
        posix_spawn_file_actions_addchdir_np(&actions, directory);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setpgroup(&attributes, group);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK |
                                              POSIX_SPAWN_SETPGROUP);
    int failure = posix_spawnp(&pid, argv[0], &actions, &attributes, argv, environment);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    errno = failure;
    return failure ? 0 : pid;
}

static bool make_pipe(int *ours, int *theirs, bool we_write)
{
    int ends[2];

    if (pipe2(ends, O_CLOEXEC) < 0)
        return false;
    *ours = ends[we_write];
    *theirs = ends[!we_write];
    return fcntl(*ours, F_SETFL, O_NONBLOCK) == 0;
}

int child_start(char *const *argv, char *const *environment, const char *directory,
                struct child *child, struct error *err)
{
    static char *const guard[] = {"/bin/sh", "-c", GUARD, "reprise-guard", NULL};
    static char *const guard_environment[] = {"PATH=/usr/bin:/bin", NULL};
    scoped_fd int input = -1, output = -1, errors = -1, lifeline = -1;
    scoped_fd int nowhere = open("/dev/null", O_WRONLY | O_CLOEXEC);

    *child = (struct child){.input = -1, .output = -1, .errors = -1, .lifeline = -1};
    if (nowhere < 0 || !make_pipe(&child->input, &input, true) ||
        !make_pipe(&child->output, &output, false) || !make_pipe(&child->errors, &errors, false) ||
        !make_pipe(&child->lifeline, &lifeline, true))
        return error_errno(err, "cannot make a pipe");
    if (directory && access(directory, X_OK) < 0)
        return error_errno(err, "cannot enter %s", directory);
    child->guard = spawn(guard, guard_environment, NULL, (int[]){lifeline, nowhere, nowhere}, 0);
    if (child->guard)
        child->pid =
            spawn(argv, environment, directory, (int[]){input, output, errors}, child->guard);
    return child->pid ? 0 : error_errno(err, "cannot start %s", child->guard ? argv[0] : guard[0]);
}
