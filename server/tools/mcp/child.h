/*
 * A program that the operator configured, on pipes. It runs in the process group of a guard, which
 * ends the whole group once its lifeline closes: when it is let go, or when this process dies.
 */
#pragma once

#include "base/error.h"

#include <sys/types.h>

/* The caller closes the four descriptors, and reaps whichever of the two pids is not 0, even
 * after a failure. The three streams do not block. */
struct child {
    pid_t pid, guard;
    int input, output, errors, lifeline;
};

/* `argv[0]` is looked up in this process's PATH. Nothing is inherited but `environment`, and
 * the working directory if `directory` is NULL. */
int child_start(char *const *argv, char *const *environment, const char *directory,
                struct child *child, struct error *err);
