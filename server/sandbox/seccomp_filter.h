/* The system calls that a sandbox may make. */
#pragma once

#include "base/buf.h"
#include "base/error.h"

#include <stdbool.h>

/* Appends the compiled seccomp program. Without `memory_cgroup`, it also refuses the calls that
 * hold memory which no rlimit counts. */
int filter_compile(bool memory_cgroup, struct buf *program, struct error *err);
/* The same for a template: those rules, and what its children need before they apply them. */
int filter_compile_for_template(bool memory_cgroup, struct buf *program, struct error *err);
/* Takes back just what a template has more. Its child inherits the template's filter, so with this
 * one on top it is left with those rules, and the kernel has little to compile. */
int filter_compile_for_fork(struct buf *program, struct error *err);
/* Writes the same rules as a seccomp profile for Docker. */
void filter_write_profile(bool memory_cgroup, struct buf *out);
/* Writes the profile of a pod: those rules, and what its init process needs before it applies them.
 */
void filter_write_pod_profile(struct buf *out);
