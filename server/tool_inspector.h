/* Learns what a Python tool is by running its source, in a sandbox of its own. */
#pragma once

#include "server/runner/environment.h"

/* A tool_inspector's function; `parts` is the struct services. Runs the loop until it knows. */
int tool_inspect(void *parts, const char *name, struct json source, struct buf *found,
                 struct error *err);
