/* A schema on the first line, and a value on each of the others. */
#include "server/agent/signature.h"
#include "server/schema/schema.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct input input = input_of(data, size);
    struct json schema = input_json(&input);
    scoped_buf struct buf tool = {0};
    scoped_buf struct buf signature = {0};
    struct error err;

    if (!schema.text || schema_check(schema, "schema", &err) < 0)
        return 0;
    json_open(&tool, NULL, '{');
    json_put_str(&tool, "name", "tool");
    json_put(&tool, "parameters", schema);
    json_close(&tool, '}');
    signature_write(&signature, json_of(&tool));
    while (input.at < input.end) {
        struct json value = input_json(&input);
        if (value.text)
            schema_validate(schema, value, &err);
    }
    return 0;
}
