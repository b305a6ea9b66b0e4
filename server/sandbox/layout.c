#include "server/sandbox/layout.h"

#include "base/mem.h"
#include "server/sandbox/runtime.h"

#include <sys/param.h>

const char *const layout_writable[] = {LAYOUT_WORKSPACE, "/tmp",     "/dev/shm",
                                       "/inputs",        "/outputs", NULL};

static const char *const environment[][2] = {
    {"PATH", "/usr/bin:/bin"},
    {"HOME", LAYOUT_WORKSPACE},
    {"USER", LAYOUT_USER},
    {"LANG", "C.UTF-8"},
    {"TZ", "UTC"},
    {"PYTHONHASHSEED", "0"},
    /* A thread or an arena for each of the host's processors would use up the limits. */
    {"OMP_NUM_THREADS", "1"},
    {"OPENBLAS_NUM_THREADS", "1"},
    {"MALLOC_ARENA_MAX", "2"},
};

void layout_environment(const struct sandbox_spec *spec,
                        void (*set)(void *arg, const char *name, const char *value), void *arg)
{
    for (size_t i = 0; i < countof(environment); i++)
        set(arg, environment[i][0], environment[i][1]);
    if (spec->runtime)
        set(arg, "PYTHONPATH", RUNTIME_MOUNT);
}

int64_t layout_data_mb(const struct sandbox_spec *spec, bool memory_cgroup)
{
    if (!memory_cgroup)
        return spec->memory_mb;
    /* The cgroup is the limit. RLIMIT_DATA only turns a hopeless allocation into a MemoryError,
     * and leaves room for threads' stacks, which it counts though untouched. */
    return spec->memory_mb + MIN(spec->max_processes * LAYOUT_STACK_MB, spec->memory_mb / 2);
}
