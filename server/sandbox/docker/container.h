/* One sandbox's container: everything that it sees, and its limits. */
#pragma once

#include "server/sandbox/docker/daemon.h"
#include "server/sandbox/sandbox.h"

/* Creates and starts the container, and returns a connection to its standard streams. Blocks.
 * Fails with ERR_NOT_FOUND if the engine lacks the image. The container ends and is removed once
 * that connection closes; after a failure, the caller removes it if it `may_exist`. */
int container_launch(const struct daemon *daemon, const char *name, const struct sandbox_spec *spec,
                     bool *may_exist, struct error *err);
