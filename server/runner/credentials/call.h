/* One call to a tool or a host, with the credentials that it may carry. A token of the operator's
 * is fetched when the call turns out to need it, and once more if it is rejected. */
#pragma once

#include "server/journal/record.h"

struct credentials;
struct services;

/* As runner_tools.start. The call keeps to the tools, egress and OAuth clients that `services` has
 * now. An outcome's `credentials` names none but the run's own. */
struct outgoing_call *outgoing_call_start(const struct services *services, const char *project,
                                          const struct call *call,
                                          const struct credentials *credentials, tool_done *done,
                                          void *arg);
void outgoing_call_cancel(struct outgoing_call *outgoing);
