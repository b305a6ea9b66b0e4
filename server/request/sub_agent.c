#include "server/request/internal.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "server/journal/sub_agent_writes.h"
#include "server/request/inputs.h"
#include "server/request/trial.h"

#include <math.h>
#include <string.h>

static struct json entry_of(const struct record *parent, const struct call *call)
{
    struct json entries = json_get(parent->agent, "agents");
    scoped_free char *name = json_strdup(call->target);

    json_each (entry, entries)
        if (json_is(json_get(entry, "name"), name))
            return entry;
    return (struct json){0};
}

/* The child's ceiling is what its parent has left. */
static int resolve_agent(const struct origin *origin, const struct call *call,
                         struct agent_spec *spec, struct error *err)
{
    const struct record *parent = origin->source;
    struct catalog narrowed = *origin->catalog;
    struct policy *left = &narrowed.ceiling;
    scoped_buf struct buf request = {0};
    scoped_buf struct buf lowered = {0};

    policy_load(json_get(parent->agent, "policy"), &origin->catalog->ceiling, left);
    left->max_tokens = fmax(0, left->max_tokens - (double)parent->usage.charged_tokens);
    left->max_cost_usd = fmax(0, floor((left->max_cost_usd - parent->usage.cost_usd) * 1e6) / 1e6);
    left->run_wall_seconds =
        fmin(left->run_wall_seconds,
             fmax(1, floor(left->run_wall_seconds - (double)parent->active_ms / 1000)));
    left->lifetime_seconds = fmin(
        left->lifetime_seconds,
        fmax(1, floor(left->lifetime_seconds - (double)(origin->at - parent->started_at) / 1000)));
    agent_spec_of_sub_agent(&request, parent->agent, entry_of(parent, call));
    agent_spec_lower(&lowered, json_of(&request), left);
    return agent_spec_resolve(json_of(&lowered), true, &narrowed, spec, err);
}

static void put_parent(struct buf *data, const struct record *parent, const struct call *call)
{
    json_open(data, "parent", '{');
    json_put_str(data, "run", parent->id);
    json_put_int(data, "step", call->step->number);
    json_put_int(data, "call", call->number);
    sub_agent_put_inheritance(data, parent);
    json_close(data, '}');
}

struct record *origin_sub_agent(const struct origin *origin, struct error *err)
{
    const struct record *parent = origin->source;
    const struct call *call = record_call(parent, json_int(origin->body, 0));

    if (!call) {
        error_set(err, ERR_CONFLICT, "journal_damaged", "%s has no call for the sub-agent %s",
                  parent->id, origin->id);
        return NULL;
    }
    struct json variables = json_get(call->arguments, "variables");
    scoped_agent_spec struct agent_spec spec = {.depth = 1,
                                                .sub_agents_checked = true,
                                                .inherited_runtime =
                                                    json_get(parent->created, "runtime")};
    scoped_free char *author = json_strdup(json_get(parent->created, "author"));
    scoped_buf struct buf files = {0};
    struct origin own = *origin;
    char seed[DIGEST_SIZE];

    if (origin_check_text(call->arguments, "task", err) < 0 ||
        resolve_agent(origin, call, &spec, err) < 0 ||
        origin_check_variables(call->arguments, &spec, err) < 0)
        return NULL;
    own.author = author;
    struct buf data = origin_open(&own, "child");
    put_parent(&data, parent, call);
    json_put_optional(&data, "priority", json_get(parent->created, "priority"));
    json_put_optional(&data, "concurrency_key", parent->concurrency_key);
    trial_put_for_sub_agent(&data, parent, call);
    if (parent->in_fork)
        json_put_bool(&data, "in_fork", true);
    json_put(&data, "metadata", json_get(parent->created, "metadata"));
    inputs_put_visible(&files, parent->created, call->step->number);
    origin_put_agent(&data, origin, &spec, call->arguments, json_of(&files));
    json_put(&data, "variables", json_present(variables) ? variables : JSON_LITERAL("{}"));
    /* The same call in a fork gives the same seed, so that the child's writes match too. */
    struct json match = json_get(call->request, "match");
    scoped_free char *salt = json_strdup(json_get(call->step->start, "salt"));
    scoped_free char *place =
        xprintf("%d %.*s %d%s", call->step->number, (int)match.len, match.text,
                (int)json_int(json_get(call->request, "occurrence"), 0), salt ? salt : "");
    sha256_hex2(parent->seed.text, parent->seed.len, place, strlen(place), seed);
    return origin_finish(origin, NULL, &data, seed, err);
}
