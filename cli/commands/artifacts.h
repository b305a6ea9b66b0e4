/* The subcommands for artifacts. */
#pragma once

#include "cli/commands/commands.h"

extern const struct subcommand artifacts_subcommand, download_subcommand, promote_subcommand;

/* Fails unless it has the form of an artifact's id, and so is safe in a URL. */
int require_artifact_id(const char *id, struct error *err);
