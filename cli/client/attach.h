/* The flags that give a run its variables and input files. */
#pragma once

#include "cli/client/client.h"

extern const struct flag attach_flags[];

int put_variables(struct buf *body, const struct args *args, struct error *err);
/* Uploads what --input names, and writes the request's "inputs" if there are any. */
int put_inputs(struct buf *body, struct client *client, const struct args *args, struct error *err);
