#include "cli/client/failure_filter.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "cli/client/client.h"

#include <string.h>

const struct flag failure_filter_flags[] = {
    {"agent", "NAME", "Only the runs of this stored agent"},
    {"created-after", "TIME", "Only those created since, such as 2026-11-05T09:30:00Z"},
    {"created-before", "TIME", "Only those created until then"},
    {"metadata", "NAME=VALUE", "Only those with this metadata", .repeatable = true},
    {0},
};

/* Each flag, and its name in the API. */
static const char *const filters[][2] = {
    {"cause", "cause"},
    {"agent", "agent"},
    {"created-after", "created_after"},
    {"created-before", "created_before"},
};

int put_failure_filter(const struct args *args, struct buf *path, struct buf *filter,
                       struct error *err)
{
    const char *pair;

    json_open(filter, NULL, '{');
    for (size_t i = 0; i < countof(filters); i++) {
        path_add_parameter(path, filters[i][1], args_value(args, filters[i][0]));
        if (args_value(args, filters[i][0]))
            json_put_str(filter, filters[i][1], args_value(args, filters[i][0]));
    }
    if (args_value(args, "metadata"))
        json_open(filter, "metadata", '{');
    for (size_t i = 0; (pair = args_nth(args, "metadata", i)); i++) {
        size_t len = strcspn(pair, "=");
        if (!len || !pair[len])
            return usage_error(err, "--metadata takes NAME=VALUE, not '%s'", pair);
        scoped_free char *parameter = xprintf("metadata.%.*s", (int)len, pair);
        path_add_parameter(path, parameter, pair + len + 1);
        json_put_str(filter, parameter + strlen("metadata."), pair + len + 1);
    }
    if (args_value(args, "metadata"))
        json_close(filter, '}');
    json_close(filter, '}');
    return 0;
}
