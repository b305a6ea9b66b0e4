/* What a sandbox is like on every back end. */
#pragma once

#include "server/sandbox/sandbox.h"

#define LAYOUT_HOSTNAME "sandbox"
#define LAYOUT_USER "agent"
#define LAYOUT_WORKSPACE "/workspace"
#define LAYOUT_STACK_MB 8
#define LAYOUT_OPEN_FILES 1024
/* Address space for libraries and reservations, which hold no memory. */
#define LAYOUT_MAPPINGS_MB 1024

/* Each is an empty tmpfs of workspace_mb. NULL-terminated. */
extern const char *const layout_writable[];

/* Calls `set` for each variable of the environment. */
void layout_environment(const struct sandbox_spec *spec,
                        void (*set)(void *arg, const char *name, const char *value), void *arg);
/* RLIMIT_DATA. */
int64_t layout_data_mb(const struct sandbox_spec *spec, bool memory_cgroup);
