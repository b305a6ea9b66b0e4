/* What this machine and the configuration give to sandboxes. Fixed once it has been inspected. */
#pragma once

#include "base/json/json.h"
#include "server/sandbox/bubblewrap/cgroup.h"

#include <sys/types.h>

#define PRLIMIT_PATH "/usr/bin/prlimit"

/* bwrap resolves a source's path as the sandboxes' user, even if it is given a descriptor, and a
 * root server's data directory is closed to that user. So bwrap starts in a mount namespace of its
 * own, where the runtime covers this directory, which every machine has and no sandbox needs. */
#define RUNTIME_STAGE "/dev/shm"

struct host {
    char *bwrap;
    char *python; /* With links resolved. */
    uid_t uid;    /* Whom a root server starts sandboxes as; else 0. */
    gid_t gid;
    bool stages_runtimes; /* See RUNTIME_STAGE. */
    bool has_cgroups;
    struct cgroup_home cgroups;
    bool sizes_tmpfs;      /* bubblewrap 0.7 */
    bool disables_userns;  /* bubblewrap 0.8 */
    bool counts_by_userns; /* Linux 5.14: RLIMIT_NPROC counts one sandbox, not all the user's. */
    struct buf filter;
    struct buf fork_filter;
};

/* `config` is the "sandbox" object. Blocks. Call host_free() even if this fails. */
int host_inspect(struct host *host, struct json config, const char *instance, struct error *err);
/* The "lib" directory of an interpreter's installation, for the caller to free. */
char *host_python_library(const char *python);
void host_free(struct host *host);
/* What to do about a failed start that printed `complaint`, or NULL if it is not a known one. */
const char *host_remedy(const char *complaint);
