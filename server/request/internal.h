/* What the ways of beginning a run share: origin.c creates one, fork.c replays, forks or
 * follows one up, retry.c retries one, and sub_agent.c starts a sub-agent's. */
#pragma once

#include "server/request/agent_spec.h"
#include "server/request/origin.h"

int origin_check_text(struct json body, const char *key, struct error *err);
int origin_check_metadata(struct json body, struct error *err);
int origin_check_variables(struct json body, const struct agent_spec *spec, struct error *err);

/* Opens the data of run.created. */
struct buf origin_open(const struct origin *origin, const char *kind);
/* Pins the agent and its prompt. `request` has "task" and "variables", and `files` what
 * inputs_resolve() writes. A run that goes on from its source keeps that run's first message. */
void origin_put_agent(struct buf *data, const struct origin *origin, const struct agent_spec *spec,
                      struct json request, struct json files);
/* Takes `created`, and a hold on the turn that it refers to, which may be NULL. A NULL `seed` keeps
 * the source's, so that a fork draws the same ids and its writes match. Fails as record_append()
 * does. */
struct record *origin_finish(const struct origin *origin, struct record *earlier,
                             struct buf *created, const char *seed, struct error *err);
/* The `body` is a fork's. */
struct record *origin_make_fork(const struct origin *origin, bool is_retry, struct error *err);
/* Adds a retry's own members to its "fork". `step` is the one that it does again, or NULL. */
void origin_put_retry(struct buf *data, const struct step *step);
