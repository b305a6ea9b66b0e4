/* The subcommands for artifacts. */
#pragma once

#include "cli/commands/commands.h"

extern const struct command artifacts_command, download_command, promote_command;

/* Fails unless it has the form of an artifact's id, and so is safe in a URL. */
int require_artifact_id(const char *id, struct error *err);
