/* How `check`, `backup` and `restore` print what they find. */
#pragma once

#include "server/archive/damage.h"

/* For a report's `tell`. */
void print_problem(const char *run, const char *problem);
/* The counts, on standard output. */
void print_damage_summary(const struct damage_report *report);
