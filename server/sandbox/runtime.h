/*
 * Runtimes: read-only trees of Python packages, built outside any run
 * (docs/reference/agents/runtimes.md).
 *
 * DATA/runtimes/trees/DIGEST/ holds manifest.json and packages/, and never changes.
 * DATA/runtimes/names/NAME is a symbolic link to the tree that was last built under that name.
 */
#pragma once

#include "base/crypto.h"
#include "base/json/tree.h"

/* Where a back end mounts `directory`, read-only. It also sets PYTHONPATH to this. */
#define RUNTIME_MOUNT "/opt/runtime"

/* Never changes, and outlives every sandbox, so equal runtimes have equal addresses. */
struct runtime {
    char digest[DIGEST_SIZE];
    char *directory;         /* Absolute. Anyone may read it, but only the server can reach it. */
    cJSON *manifest;         /* Holds the next two. */
    const char *python;      /* The version that it was built for, such as "3.11.2". */
    const char *interpreter; /* The program on this machine that built it. */
};

/* The runtimes of one data directory. Any thread may use it. A look-up costs a system call or two,
 * and the first of each tree reads its manifest, so a build is seen as soon as it is published. */
struct runtimes;

/* `recipes` is from recipes_read(). `build_options` ends the command that an error suggests, and
 * is "" or starts with a space. All three are copied. */
struct runtimes *runtimes_new(const char *data_directory, struct json recipes,
                              const char *build_options);
void runtimes_free(struct runtimes *runtimes);
/* For the caller to free: an object with a member for each name that is built or has a recipe:
 * {"status": "built", "outdated" or "unbuilt"}, and if there is a tree, its pin's members. */
cJSON *runtimes_describe(struct runtimes *runtimes);

/* The next three take a NULL `runtimes` as one in which nothing is built or can be. The first
 * two fail with ERR_EXHAUSTED if there is no descriptor to read a manifest with. */

/* Today's tree of that name. `*found` is NULL for a "default" that has no recipe and no tree: that
 * is the standard library alone. Fails with `unknown_runtime` or `runtime_not_built`. */
int runtimes_named(struct runtimes *runtimes, const char *name, const struct runtime **found,
                   struct error *err);
/* The tree that a journal's pin names, which is not trusted; `*found` is NULL if it names none.
 * Fails with `runtime_missing`. */
int runtimes_pinned(struct runtimes *runtimes, struct json pin, const struct runtime **found,
                    struct error *err);
/* The modules that the recipe of that name preloads: an array that lasts as long as `runtimes`, or
 * absent. */
struct json runtimes_preload(const struct runtimes *runtimes, const char *name);
/* Writes `pin`; or if its tree is gone and today's of that name is there, the pin of that. */
void runtimes_repin(struct runtimes *runtimes, struct buf *out, const char *key, struct json pin);

/* Writes {"name", "python", "digest", "packages"}. */
void runtime_put_pin(struct buf *out, const char *key, const char *name,
                     const struct runtime *runtime);
/* Whether its compiled modules suit that version of Python, such as "3.11.9". */
bool runtime_suits(const struct runtime *runtime, const char *python);
