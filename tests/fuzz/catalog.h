/* A server with one model and one tool, for the targets that need a run. */
#pragma once

#include "server/policy/catalog.h"
#include "tests/fuzz/fuzz.h"

#define RUN_ID "run_00000000000000000000000000"

static inline struct catalog small_catalog(void)
{
    static const char tools[] =
        "{\"charge\":{\"name\":\"charge\",\"effect\":\"write\",\"parameters\":{}}}";
    static const struct toolset toolset = {{tools, sizeof(tools) - 1}};
    struct catalog catalog = {
        .models = JSON_LITERAL("{\"default\":{\"native_tools\":true}}"),
        .first_tools = &toolset,
        .sandbox = JSON_LITERAL("{\"python\":\"3\"}"),
    };
    struct error err;

    CHECK(policy_read_ceiling(JSON_LITERAL("{\"allow_hosts\":[\"a.example\"]}"), &catalog.ceiling,
                              &err) == 0);
    return catalog;
}
