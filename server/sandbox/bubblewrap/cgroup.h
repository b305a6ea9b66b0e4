/* A cgroup for each sandbox, in version 2 or in version 1's memory, pids and cpuacct trees. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum cgroup_controller {
    CGROUP_MEMORY,
    CGROUP_PIDS,
    CGROUP_CPU,
    CGROUP_CONTROLLERS
};

/* Where this server makes its cgroups. */
struct cgroup_home {
    bool unified;
    char *parents[CGROUP_CONTROLLERS]; /* Directories; the same one thrice if `unified`. */
    char prefix[32];                   /* Starts the name of each of this instance's cgroups. */
};

/* `{0}` is no cgroup. */
struct cgroup {
    bool unified;
    char *paths[CGROUP_CONTROLLERS];
};

/* Finds a home, proves that it works, and removes what `instance` left there. May move the server
 * to a leaf, so call it before starting any process. Fails with the reason why there is none. */
int cgroup_home_open(struct cgroup_home *home, const char *instance, struct error *err);
void cgroup_home_close(struct cgroup_home *home);
/* Given the text of /proc/self/cgroup and /proc/self/mountinfo, the directory of the process's
 * cgroup for a version 1 controller, or for version 2 if that is "". NULL if there is none. */
char *cgroup_locate(const char *memberships, const char *mounts, const char *controller);

/* Blocks. The name is the prefix, the server's pid and `number`. Call cgroup_remove() even if this
 * fails. */
int cgroup_create(const struct cgroup_home *home, uint64_t number, int64_t memory_bytes,
                  int64_t tasks, struct cgroup *cgroup, struct error *err);
/* Blocks until the kernel lets go of a cgroup whose processes have ended or are ending. */
void cgroup_remove(struct cgroup *cgroup);
/* Opens the files to which a process writes "0" to join; the caller closes them, even on failure.
 * Returns how many there are. */
int cgroup_open_entries(const struct cgroup *cgroup, int fds[CGROUP_CONTROLLERS],
                        struct error *err);
/* Negative if it cannot be read. */
double cgroup_cpu_seconds(const struct cgroup *cgroup);
/* Whether the kernel has killed one of its processes for want of memory. */
bool cgroup_ran_out_of_memory(const struct cgroup *cgroup);
/* If not, it was the machine or a cgroup above this one that ran out. */
bool cgroup_reached_memory_limit(const struct cgroup *cgroup);
/* For version 1, where the kernel kills just one process: has the eventfd `alarm` signalled
 * shortly before it may do so. */
int cgroup_watch_memory(const struct cgroup *cgroup, int alarm, struct error *err);

/* Writes one of a cgroup's files. */
int cgroup_write(const char *directory, const char *file, const char *text, struct error *err);
