/*
 * The server's side of forking a sandbox from a template. server/worker/template/ is the other.
 *
 * A request is one frame on the template's stream, with the new sandbox's stream and the ways
 * into its cgroup attached. The answer comes on the new stream, from the sandbox's first process:
 * one byte, with its pidfd attached. Anything else is the text of an error. That process then
 * confines itself, and only then starts the worker, which says hello.
 */
#pragma once

#include "server/sandbox/bubblewrap/jail.h"

/* `fds` are those, in that order, and stay the caller's. Does not wait for the template. */
int forking_request(int template_stream, const struct host *host, const struct sandbox_spec *spec,
                    const int *fds, size_t fd_count, struct error *err);
/* Sets `jail->init`, once its stream can be read. */
int forking_take_answer(struct jail *jail, struct error *err);
