/* A request's "agent", checked against what the server offers and with its defaults filled in. */
#pragma once

#include "server/policy/catalog.h"

#define MAX_AGENT_DEPTH 3   /* Of sub-agents below a run's own agent. */
#define MAX_BIND (64 * KIB) /* Every sub-agent gets a copy. */

struct agent_spec {
    struct buf agent;   /* An object that is itself a valid request. */
    struct buf tools;   /* An array of the granted tools' definitions. */
    struct buf runtime; /* {"name", "python"}, and "digest" and "packages" if it has a tree. */
    struct json inherited_runtime; /* Input: a pin to be kept, while its tree exists. */
    bool sub_agents_checked; /* Input: they were, against limits that have since been partly spent.
                              */
    int depth;               /* Input: how many agents stand above this one. */
};

/* `spec` starts zeroed but for its input, and is freed even on failure. */
int agent_spec_resolve(struct json request, bool needs_model, const struct catalog *catalog,
                       struct agent_spec *spec, struct error *err);
/* Refuses a bound argument or a rule that names what does not exist. Call it, once the whole has
 * resolved, for what a caller wrote, and not for what a run inherits: a fork could not take that
 * away. */
int agent_spec_check_bound_names(struct json request, const struct catalog *catalog,
                                 struct error *err);
void agent_spec_free(struct agent_spec *spec);

/* Writes `agent` with its policy lowered to the ceiling. */
void agent_spec_lower(struct buf *out, struct json agent, const struct policy *ceiling);
/* Writes the request for a sub-agent: its `entry` among the resolved `parent`'s "agents", with the
 * parent's model, runtime and limits where it has none, and always its bound arguments and rules.
 */
void agent_spec_of_sub_agent(struct buf *out, struct json parent, struct json entry);

#define scoped_agent_spec __attribute__((cleanup(agent_spec_free)))
