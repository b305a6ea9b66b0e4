/* What this server offers today. It never changes while serving, so any thread may read it. */
#pragma once

#include "server/engine/policy.h"

struct catalog {
    struct policy ceiling;
    struct json models;        /* From models_describe(). */
    struct json tools;         /* From tools_describe(). */
    struct json mcp_servers;   /* From tools_servers(). */
    struct json secrets;       /* From egress_secrets(). */
    struct json sandbox;       /* From sandbox_pool_info(). */
    struct runtimes *runtimes; /* The one part that grows, as runtimes are built. May be NULL. */
    struct json corpora;       /* By name, {"version", "files"}; see manifest.h. */
};
