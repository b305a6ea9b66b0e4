/* What `signal` and `message` share. */
#pragma once

#include "base/json/json.h"
#include "cli/args.h"

extern const struct flag send_flags[];

/* Posts `body` to that list of the run which the first operand names. Returns the exit status. */
int send_to_run(const struct args *args, const char *list, struct json body, struct error *err);
