/* What this server offers one project today. Any thread may read it: it only grows, and what has
 * been read stays valid. See projects.h. */
#pragma once

#include "base/id.h"
#include "server/policy/policy.h"

struct project_limits {
    int64_t requests_per_minute, max_queued_runs, max_active_runs;
};

/* Never changed, but followed by a newer one when an MCP server that was down lists its tools. */
struct toolset {
    struct json tools;       /* From tools_describe(). */
    struct json mcp_servers; /* From tools_servers(). */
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
};

enum tool_kind tool_kind_of(struct json definition);
