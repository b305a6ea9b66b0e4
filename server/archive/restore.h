/* Making a data directory from a backup, or from any other copy of one. Blocks. */
#pragma once

#include "server/archive/damage.h"

/* Leaves `backup` as it is. `directory` must have no database and no part of one. Returns whether
 * it was restored, which a copy with problems is only if `despite_damage`; or -1. */
int restore_directory(const char *backup, const char *directory, bool despite_damage,
                      struct damage_report *report, struct error *err);
