/* Sets a run going and stays with it. */
#pragma once

#include "cli/client/client.h"

/* For a command that takes --detach, which a temporary server would not outlive. */
struct client *follow_open_client(const struct args *args, struct error *err);
/* POSTs `body` to `path`, whose reply is a run. Shows its steps from `first_step` on standard error
 * until it has ended or is waiting, then its answer (or with --json the run) on standard output.
 * Ctrl-C cancels it. With --detach it only prints the run's id. Returns the exit status, or -1. */
int follow_run(struct client *client, const struct args *args, const char *path, struct json body,
               int64_t first_step, struct error *err);
/* The same, but unless it is NULL stays with `parent`, whose sub-agent the reply is. */
int follow_parent(struct client *client, const struct args *args, const char *parent,
                  const char *path, struct json body, int64_t first_step, struct error *err);
/* Cancels a run and waits for it to end, which leaves it in `run`. */
int cancel_run(struct client *client, const char *id, struct response *run, struct error *err);
