/* The runtimes that the configuration and the data directory offer. */
#pragma once

#include "server/config.h"

/* The runtimes of a data directory, under a loaded configuration. Free with runtimes_free(). */
struct runtimes *runtime_catalog(const struct config *config, const char *data_directory);
/* Logs each runtime whose recipe has changed since it was built. */
void runtime_warn_of_outdated(struct runtimes *runtimes);
