/* What a run may use. The operator sets a ceiling for each value, and a caller may be stricter. */
#pragma once

#include "base/error.h"
#include "base/json/json.h"

#define MAX_STEPS 1000

/* From the least strict to the most. */
enum approval {
    APPROVAL_NEVER,
    APPROVAL_WRITES,
    APPROVAL_EVERY_STEP,
};

struct policy {
    double step_wall_seconds;
    double step_cpu_seconds;
    double run_wall_seconds;
    double approval_expiry_seconds;
    double lifetime_seconds;
    double max_tokens;   /* Infinite where there is no budget. */
    double max_cost_usd; /* Likewise. */
    int64_t memory_mb;
    int64_t max_processes;
    int64_t workspace_mb;
    int64_t output_kb;
    int64_t max_calls;
    enum approval approval;
    bool fresh_interpreter;  /* Neither forked from a template, nor with modules preloaded. */
    struct json allow_hosts; /* Borrowed from the text that the policy was read from. */
};

/* Reads the configuration's "policy_ceiling", which may be absent. */
int policy_read_ceiling(struct json config, struct policy *ceiling, struct error *err);
/* Reads a request's "agent.policy", which may be absent. Defaults are lowered to the ceiling;
 * asking for more fails with `policy_exceeds_ceiling`. */
int policy_read(struct json request, const struct policy *ceiling, struct policy *policy,
                struct error *err);
/* Reads what policy_write() stored, and lowers it to today's ceiling. */
void policy_load(struct json stored, const struct policy *ceiling, struct policy *policy);
void policy_write(struct buf *out, const char *key, const struct policy *policy);
bool policy_limits_tokens(const struct policy *policy);
bool policy_limits_cost(const struct policy *policy);
