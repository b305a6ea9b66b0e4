/* An OpenAPI document, as JSON or YAML. Each operation is converted, described and encoded. */
#include "server/agent/signature.h"
#include "server/schema/schema.h"
#include "server/tools/http/encoding.h"
#include "server/tools/openapi/operations.h"
#include "tests/fuzz/fuzz.h"

#define BASE_URL "http://service/base"

/* `value` stands for each argument in turn, and must not change the host or the base path. */
static void encode(const struct operation_tool *tool, struct json value)
{
    scoped_free char *url = xprintf(BASE_URL "%s", tool->path.data);
    scoped_encoded_request struct encoded_request request = {0};
    scoped_buf struct buf arguments = {0};
    struct route route = {0};

    if (route_read(&route, url, json_of(&tool->route), "", IGNORE_ERROR) == 0) {
        json_open(&arguments, NULL, '{');
        for (size_t i = 0; i < route.count; i++)
            json_put(&arguments, route.placements[i].argument, value);
        json_close(&arguments, '}');
        if (request_encode(&request, &route, json_of(&arguments), IGNORE_ERROR) == 0) {
            CHECK(strncmp(request.url.data, BASE_URL "/", strlen(BASE_URL "/")) == 0);
            CHECK(!strpbrk(request.url.data, "# \r\n"));
        }
    }
    route_free(&route);
}

static void check_tool(const struct operation_tool *tool, struct json value)
{
    scoped_buf struct buf definition = {0}, signature = {0};

    check_written(&tool->route);
    check_written(&tool->parameters);
    CHECK(schema_check(json_of(&tool->parameters), "", IGNORE_ERROR) == 0);
    json_open(&definition, NULL, '{');
    json_put_buf(&definition, "description", &tool->description);
    json_put(&definition, "parameters", json_of(&tool->parameters));
    json_close(&definition, '}');
    signature_write(&signature, json_of(&definition));
    encode(tool, value);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    scoped_document struct document document = {0};
    scoped_schemas struct schemas schemas = {&document};
    struct error err;

    if (document_read(&document, (const char *)data, size, &err) < 0)
        return 0;
    check_written(&document.text);
    scoped_operations struct operations operations = operations_list(&document);
    for (size_t i = 0; i < operations.count && document.budget >= 0; i++) {
        scoped_operation_tool struct operation_tool tool = {0};
        if (operation_convert(&tool, &operations.items[i], &schemas, &(struct fixed_parts){0},
                              &err) == 0)
            check_tool(&tool, json_get(document.root, "x-argument"));
    }
    return 0;
}
