/* An unfinished run whose journal cannot be read can never go on. */
#pragma once

#include "base/error.h"

struct environment;

/* Marks it as failed in the index, in the background. The journal is left as evidence. */
void damaged_run_fail(const struct environment *env, const char *run, const struct error *why);
