/* A line of the doctor's report. */
#pragma once

#include "cli/terminal.h"

#define FINDING_WIDTH 200

#define report(mark, part, format, ...) \
    say(stdout, "%-5s %-14s " format "\n", mark, part, __VA_ARGS__)
