/*
 * Runtimes: read-only trees of Python packages, built outside any run (docs/runtimes.md).
 *
 * DATA/runtimes/trees/DIGEST/ holds manifest.json and packages/, and never changes.
 * DATA/runtimes/names/NAME is a symbolic link to the tree that was last built under that name.
 */
#pragma once

#include "base/crypto.h"
#include "base/json.h"

/* Where a back end mounts `directory`, read-only. It also sets PYTHONPATH to this. */
#define RUNTIME_MOUNT "/opt/runtime"

/* Never changes, and outlives every sandbox, so equal runtimes have equal addresses. */
struct runtime {
    char digest[DIGEST_SIZE];
    char *directory;   /* Absolute. Anyone may read it, but only the server can reach it. */
    char *python;      /* The version that it was built for, such as "3.11.2". */
    char *interpreter; /* The program on this machine that built it. */
    struct buf manifest;
};
