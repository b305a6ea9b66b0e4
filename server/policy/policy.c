#include "server/policy/policy.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/policy/hosts.h"

#include <math.h>
#include <stddef.h>

#define DAY 86400.0

struct limit {
    const char *name;
    size_t offset;
    bool whole;
    double least;
    double usual;   /* What a run gets unless it asks. */
    double ceiling; /* Unless the operator sets one. */
    double most;    /* That an operator can set. */
};

#define LIMIT(name) #name, offsetof(struct policy, name)

static const struct limit limits[] = {
    {LIMIT(step_wall_seconds), false, 0.01, 30, 600, 7 * DAY},
    {LIMIT(step_cpu_seconds), false, 0.01, 30, 600, 7 * DAY},
    {LIMIT(run_wall_seconds), false, 0.01, 900, DAY, 365 * DAY},
    {LIMIT(approval_expiry_seconds), false, 0.01, 7 * DAY, 90 * DAY, 3650 * DAY},
    {LIMIT(lifetime_seconds), false, 0.01, 400 * DAY, 3650 * DAY, 36500 * DAY},
    {LIMIT(max_tokens), false, 0, INFINITY, INFINITY, 1e15},
    {LIMIT(max_cost_usd), false, 0, INFINITY, INFINITY, 1e9},
    {LIMIT(memory_mb), true, 16, 512, 4096, 1 << 20},
    {LIMIT(max_processes), true, 1, 64, 512, 1 << 15},
    {LIMIT(workspace_mb), true, 1, 256, 2048, 1 << 20},
    {LIMIT(output_kb), true, 1, 1024, 8192, 8192},
    {LIMIT(max_calls), true, 0, 10000, 100000, 100000},
};

static const char *const approvals[] = {"never", "writes", "every_step", NULL};

static double get(const struct policy *policy, const struct limit *limit)
{
    const void *field = (const char *)policy + limit->offset;

    return limit->whole ? (double)*(const int64_t *)field : *(const double *)field;
}

static void set(struct policy *policy, const struct limit *limit, double value)
{
    void *field = (char *)policy + limit->offset;

    if (limit->whole)
        *(int64_t *)field = (int64_t)value;
    else
        *(double *)field = value;
}

static double lower(double a, double b)
{
    return a < b ? a : b;
}

/* Sets the values that `object` has, and leaves the others. */
static int read_values(struct json object, const char *path, struct policy *policy,
                       struct error *err)
{
    const char *known[countof(limits) + 4] = {"approval", "allow_hosts", "fresh_interpreter"};
    int approval = (int)policy->approval;

    for (size_t i = 0; i < countof(limits); i++)
        known[i + 3] = limits[i].name;
    if (fields_check(object, path, known, err) < 0 ||
        field_choice(object, path, "approval", approvals, &approval, err) < 0 ||
        field_bool(object, path, "fresh_interpreter", &policy->fresh_interpreter, err) < 0 ||
        field_get(object, path, "allow_hosts", JSON_ARRAY, &policy->allow_hosts, err) < 0 ||
        hosts_check_with_settings(policy->allow_hosts, path, "allow_hosts", err) < 0)
        return -1;
    policy->approval = (enum approval)approval;
    for (const struct limit *limit = limits; limit < limits + countof(limits); limit++) {
        double value = get(policy, limit);
        int64_t whole = 0;
        if ((limit->whole && field_int(object, path, limit->name, (int64_t)limit->least,
                                       (int64_t)limit->most, &whole, err) < 0) ||
            field_double(object, path, limit->name, limit->least, limit->most, &value, err) < 0)
            return -1;
        set(policy, limit, value);
    }
    return 0;
}

int policy_read_ceiling(struct json config, struct policy *ceiling, struct error *err)
{
    *ceiling = (struct policy){.allow_hosts = JSON_LITERAL("[]")};
    for (size_t i = 0; i < countof(limits); i++)
        set(ceiling, &limits[i], limits[i].ceiling);
    return read_values(config, "policy_ceiling", ceiling, err);
}

int policy_read(struct json request, const struct policy *ceiling, struct policy *policy,
                struct error *err)
{
    static const char path[] = "agent.policy", code[] = "policy_exceeds_ceiling";

    policy_load((struct json){0}, ceiling, policy);
    if (read_values(request, path, policy, err) < 0)
        return -1;
    for (size_t i = 0; i < countof(limits); i++)
        if (get(policy, &limits[i]) > get(ceiling, &limits[i]))
            return error_field(err, code, path, limits[i].name,
                               "is above this server's ceiling of %.15g", get(ceiling, &limits[i]));
    if (policy->approval < ceiling->approval)
        return error_field(err, code, path, "approval", "this server requires at least \"%s\"",
                           approvals[ceiling->approval]);
    if (ceiling->fresh_interpreter && !policy->fresh_interpreter)
        return error_field(err, code, path, "fresh_interpreter", "this server requires it");
    json_each (host, policy->allow_hosts)
        if (!hosts_contain(ceiling->allow_hosts, host))
            return error_field(err, code, path, "allow_hosts",
                               "%.*s is not within this server's ceiling", (int)host.len,
                               host.text);
    return 0;
}

void policy_load(struct json stored, const struct policy *ceiling, struct policy *policy)
{
    struct json hosts = json_get(stored, "allow_hosts");
    int approval = choice_index(json_get(stored, "approval"), approvals);

    *policy = (struct policy){
        .approval = approval > (int)ceiling->approval ? (enum approval)approval : ceiling->approval,
        .fresh_interpreter =
            ceiling->fresh_interpreter || json_true(json_get(stored, "fresh_interpreter")),
        .allow_hosts = json_type(hosts) == JSON_ARRAY ? hosts : JSON_LITERAL("[]"),
    };
    for (const struct limit *limit = limits; limit < limits + countof(limits); limit++) {
        double value = json_double(json_get(stored, limit->name), limit->usual);
        set(policy, limit, lower(value < limit->least ? limit->least : value, get(ceiling, limit)));
    }
}

void policy_write(struct buf *out, const char *key, const struct policy *policy)
{
    json_open(out, key, '{');
    for (size_t i = 0; i < countof(limits); i++)
        json_put_double(out, limits[i].name, get(policy, &limits[i]));
    json_put(out, "allow_hosts", policy->allow_hosts);
    json_put_str(out, "approval", approvals[policy->approval]);
    if (policy->fresh_interpreter)
        json_put_bool(out, "fresh_interpreter", true);
    json_close(out, '}');
}

bool policy_limits_tokens(const struct policy *policy)
{
    return isfinite(policy->max_tokens);
}

bool policy_limits_cost(const struct policy *policy)
{
    return isfinite(policy->max_cost_usd);
}
