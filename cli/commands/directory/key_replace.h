/* reprise key replace: a new key for a data directory, with no server. */
#pragma once

#include "cli/args.h"

/* As a subcommand's `act`. The second operand says which key. */
int key_replace(const struct args *args, struct error *err);
