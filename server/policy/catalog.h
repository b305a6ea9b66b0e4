/* What this server offers one project today. Any thread may read it: what has been read stays
 * valid, even once a reload has made another. See projects.h. */
#pragma once

#include "base/id.h"
#include "base/map.h"
#include "server/policy/policy.h"

struct project_limits {
    int64_t requests_per_minute, max_queued_runs, max_active_runs, max_unfinished_runs;
};

/* Never changed, but followed by a newer one when an MCP server that was down lists its tools. */
struct toolset {
    struct json tools;     /* From tools_describe(). */
    struct json servers;   /* From tools_servers(): MCP servers and APIs, each a set of tools. */
    struct json addresses; /* From tools_addresses(). They may be secret. */
    const struct toolset *_Atomic newer;
};

struct catalog {
    char project[NAME_SIZE];
    struct project_limits limits;
    struct policy ceiling;
    struct json models;                  /* From models_describe(). */
    const struct toolset *first_tools;   /* Read through catalog_toolset(). */
    struct json secrets;                 /* From egress_secrets(). */
    struct json sandbox;                 /* From sandbox_pool_info(). */
    struct runtimes *runtimes;           /* Grows as runtimes are built. May be NULL. */
    struct json recipes;                 /* Of the runtimes, from recipes_read(). */
    struct json corpora;                 /* By name, {"version", "files"}; see manifest.h. */
    struct json granted_runtimes;        /* An array of names; absent for all. */
    const struct webhook_list *webhooks; /* Of all projects. May be NULL. */
    struct json rules, project_rules;    /* Arrays, or absent; see rules/rules.h. */
    const char *public_url;              /* With no slash at its end; or NULL. */
};

/* The newest. Keep it for as long as its parts must agree. */
const struct toolset *catalog_toolset(const struct catalog *catalog);
/* Every project has "default". */
bool catalog_has_runtime(const struct catalog *catalog, const char *name);

/* Who answers a call. */
enum tool_kind {
    TOOL_KIND_OUTSIDE, /* A configured tool, or a host. */
    TOOL_KIND_QUESTION,
    TOOL_KIND_CALLER,
    TOOL_KIND_AGENT,
    TOOL_KIND_INDEX, /* The machine itself; see server/agent/tool_index.h. */
    TOOL_KIND_SLEEP,
    TOOL_KIND_SIGNAL,
    TOOL_KIND_CALLBACK,
};

#define MAX_SIGNAL_NAME 200 /* In characters. */

enum tool_kind tool_kind_of(struct json definition);
/* Whether it is a sleep or a wait for a signal. */
bool tool_kind_waits(enum tool_kind kind);
/* `tools` is an array of definitions. */
bool tools_have_kind(struct json tools, enum tool_kind kind);
/* The definition of a tool that any agent may be granted by name; or absent. */
struct json tool_built_in(const char *name);

/* Each `struct json` of a toolset's `tools`, for when many are looked up. */
struct map tools_by_name(struct json tools);
#define scoped_tools_by_name __attribute__((cleanup(map_free_with_values)))
/* Writes the definition, with no trace of the parameters that `bound` has. That may be absent. */
void tool_put_unbound(struct buf *out, struct json tool, struct json bound);
