/*
 * Workers' images, named by a digest of what they are made from. A runtime's packages are copied
 * into an image rather than mounted, since the server's paths need not be the engine's.
 */
#pragma once

#include "server/sandbox/docker/daemon.h"

struct runtime;

/* `runtime` may be NULL. The caller frees the name. */
char *image_name(const struct daemon *daemon, const struct runtime *runtime);
/* Builds the image unless the engine has it. Blocks, perhaps for minutes. */
int image_ensure(const struct daemon *daemon, const struct runtime *runtime, struct error *err);
