/* What this server offers one project today. It never changes while serving, so any thread may
 * read it. See projects.h. */
#pragma once

#include "base/id.h"
#include "server/engine/policy.h"

struct project_limits {
    int64_t requests_per_minute, max_queued_runs, max_active_runs;
};

struct catalog {
    char project[NAME_SIZE];
    struct project_limits limits;
    struct policy ceiling;
    struct json models;           /* From models_describe(). */
    struct json tools;            /* From tools_describe(). */
    struct json mcp_servers;      /* From tools_servers(). */
    struct json secrets;          /* From egress_secrets(). */
    struct json sandbox;          /* From sandbox_pool_info(). */
    struct runtimes *runtimes;    /* The one part that grows, as runtimes are built. May be NULL. */
    struct json corpora;          /* By name, {"version", "files"}; see manifest.h. */
    struct json granted_runtimes; /* An array of names; absent for all. */
    const struct webhook_list *webhooks; /* Of all projects. May be NULL. */
};

/* Every project has "default". */
bool catalog_has_runtime(const struct catalog *catalog, const char *name);
