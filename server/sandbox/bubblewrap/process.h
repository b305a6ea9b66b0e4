/* Child processes, held by pidfd so that a reused process id is never signalled or waited for. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define PROCESS_MAX_FDS 16

struct process {
    pid_t pid;
    int pidfd; /* -1 if there is no process. */
};

#define NO_PROCESS ((struct process){.pidfd = -1})

struct process_limit {
    int resource;
    uint64_t value; /* Both soft and hard. */
};

struct process_options {
    char *const *argv; /* The first is the program's path. */
    const int *fds;    /* Become descriptors 0, 1, 2, …; nothing else is inherited. */
    size_t fd_count;
    const int *cgroup_fds; /* The child writes "0" to each, to join that cgroup. */
    size_t cgroup_count;
    const struct process_limit *limits;
    size_t limit_count;
    pid_t group; /* The process group to join; 0 makes a new one. */
    uid_t uid;   /* If not 0, the child takes this and `gid`, and drops all other groups. */
    gid_t gid;
    /* If set, the child first takes a mount namespace of its own, and binds one over the other. */
    const char *bind_source, *bind_target;
};

/* Starts a program with an empty environment and default signals, without copying the caller's
 * page tables. Blocks the calling thread, and no other, until the program is executed. One thread
 * at a time may call this. */
int process_spawn(const struct process_options *options, struct process *child, struct error *err);
/* Takes hold of a child of `parent`. Leaves `process` as it was if there is no such child. */
int process_open(pid_t pid, const struct process *parent, struct process *process,
                 struct error *err);
/* Takes hold of the process that `pidfd` refers to, or closes that and fails. */
int process_adopt(int pidfd, struct process *process, struct error *err);
/* Whether it has ended, or has begun to. */
bool process_is_ending(const struct process *process);
/* The next two accept NO_PROCESS. */
void process_kill(const struct process *process);
/* Blocks until the process has ended, reaps it if it is ours, and lets go of it. */
void process_wait(struct process *process);
/* Processor time of all processes, reaped ones too, in the pid namespace that `init` leads and
 * whose /proc it has mounted. Negative if that cannot be read. */
double process_namespace_cpu_seconds(const struct process *init);
