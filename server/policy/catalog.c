#include "server/policy/catalog.h"

#include "base/json/fields.h"

#include <string.h>

enum tool_kind tool_kind_of(struct json definition)
{
    return (enum tool_kind)(
        choice_index(json_get(definition, "type"), FIELDS("question", "caller", "agent")) + 1);
}

const struct toolset *catalog_toolset(const struct catalog *catalog)
{
    const struct toolset *set = catalog->first_tools;

    while (set->newer)
        set = set->newer;
    return set;
}

bool catalog_has_runtime(const struct catalog *catalog, const char *name)
{
    json_each (granted, catalog->granted_runtimes)
        if (json_is(granted, name))
            return true;
    return !catalog->granted_runtimes.text || strcmp(name, "default") == 0;
}
