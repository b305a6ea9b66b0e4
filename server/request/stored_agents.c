#include "server/request/stored_agents.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/policy/rules/rules.h"
#include "server/request/agent_spec.h"

#include <string.h>

#define MAX_BYTES (2 * MIB)
/* Of stored agents read for one request, which may override all that makes them large. */
#define MAX_READ (4 * MAX_BYTES)

int stored_agent_find(struct db *db, const char *project, const char *reference,
                      agent_visitor *visit, void *arg, struct error *err)
{
    const char *at = strchrnul(reference, '@');
    scoped_free char *name = xmemdup(reference, (size_t)(at - reference));
    char *end = NULL;
    int64_t version = *at ? strtoll(at + 1, &end, 10) : 0;

    return agents_get(db, project, name, *at && (*end || version < 1) ? -1 : version, visit, arg,
                      err);
}

static int put_named(void *out, const struct agent_row *row)
{
    json_open(out, NULL, '{');
    json_put_str(out, "name", row->name);
    json_put_int(out, "version", row->version);
    json_put_members(out, row->definition, NULL);
    json_close(out, '}');
    return 0;
}

static int expand(struct db *db, const char *project, struct json agent, int depth, size_t *read,
                  struct buf *out, struct error *err)
{
    bool is_name = json_type(agent) == JSON_STRING;
    scoped_free char *reference = json_strdup(is_name ? agent : json_get(agent, "extends"));
    scoped_buf struct buf stored = {0};
    scoped_buf struct buf own = {0};
    struct json helpers = json_get(agent, "agents");

    /* Whatever is amiss with its shape, agent_spec_resolve() will name. */
    if ((!is_name && json_type(agent) != JSON_OBJECT) || depth > MAX_AGENT_DEPTH) {
        json_put_optional(out, NULL, agent);
        return 0;
    }
    if (!reference && json_present(json_get(agent, "extends")))
        return error_field(err, "invalid_field", "agent", "extends",
                           "expected a stored agent's name");
    if (reference && stored_agent_find(db, project, reference, put_named, &stored, err) < 0)
        return err->kind == ERR_NOT_FOUND
                   ? error_field(err, "unknown_agent", "agent", NULL, "%s", err->message)
                   : -1;
    *read += stored.len + KIB;
    if (*read > MAX_READ)
        return error_field(err, "invalid_field", "agent", "agents", "are too many, or too large");
    json_open(&own, NULL, '{');
    json_put_members(&own, agent,
                     json_type(helpers) == JSON_ARRAY ? FIELDS("extends", "agents")
                                                      : FIELDS("extends"));
    if (json_type(helpers) == JSON_ARRAY) {
        json_open(&own, "agents", '[');
        json_each (helper, helpers)
            if (expand(db, project, helper, depth + 1, read, &own, err) < 0)
                return -1;
        json_close(&own, ']');
    }
    json_close(&own, '}');
    rules_merge_agents(out, json_of(&stored), json_of(&own));
    return out->len > MAX_BYTES
               ? error_field(err, "invalid_field", "agent", NULL, "is larger than 2 MiB")
               : 0;
}

int stored_agents_expand(struct db *db, const char *project, struct json agent, struct buf *out,
                         struct error *err)
{
    size_t read = 0;

    return expand(db, project, agent, 0, &read, out, err);
}
