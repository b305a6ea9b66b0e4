#include "tests/unit/server/machine/runs.h"

#include "base/mem.h"
#include "tests/unit/check.h"

#define LOOKUP "{\"name\":\"lookup\",\"effect\":\"read\",\"parameters\":{}}"
#define CHARGE "{\"name\":\"charge\",\"effect\":\"write\",\"parameters\":{}}"
#define HELPER "{\"name\":\"helper\",\"type\":\"agent\",\"effect\":\"read\",\"parameters\":{}}"
#define TOOLS "{\"lookup\":" LOOKUP ",\"charge\":" CHARGE "}"

struct catalog test_catalog(void)
{
    static const struct toolset toolset = {{TOOLS, sizeof(TOOLS) - 1}};
    struct catalog catalog = {.models = JSON_LITERAL("{\"default\":{}}"), .first_tools = &toolset};
    struct error err;

    CHECK(policy_read_ceiling((struct json){0}, &catalog.ceiling, &err) == 0);
    return catalog;
}

struct record *test_record(const char *members)
{
    struct record *record = record_new(RUN_ID);
    scoped_free char *created =
        xprintf("{\"format\":1,\"family\":\"" RUN_ID "\",\"author\":\"test\",\"metadata\":{},"
                "\"variables\":{},\"tools\":[" LOOKUP "," CHARGE "," HELPER "],%s}",
                members);
    struct json data;
    struct error err;

    CHECK(json_parse(created, strlen(created), &data, &err) == 0);
    CHECK(record_append(record, EVENT_RUN_CREATED, 1000, data, &err) == 0);
    CHECK(record_append(record, EVENT_RUN_SEEDED, 1000, JSON_LITERAL("{\"seed\":\"1\"}"), &err) ==
          0);
    return record;
}
