#include "server/tools/mcp/shapes.h"

#include "base/json/fields.h"
#include "base/mem.h"
#include "server/schema/schema.h"
#include "tests/unit/check.h"

static struct json parse(const char *text)
{
    struct json value;
    struct error err;

    CHECK(json_parse(text, strlen(text), &value, &err) == 0);
    return value;
}

static void check_value(const char *result, const char *wanted)
{
    scoped_buf struct buf value = {0};

    mcp_put_value(&value, parse(result));
    CHECK_STR(value.data, wanted);
}

static void any_name_becomes_a_python_name(void)
{
    static const char *const pieces[] = {"if", "9", ".", "-", "\xc3\xa9", "final_answer", "None"};
    uint64_t seed = 6;

    for (int round = 0; round < 2000; round++) {
        scoped_buf struct buf given = {0};
        for (uint32_t left = draw(&seed, round % 2 ? 3 : 80); left > 0; left--)
            buf_puts(&given, pieces[draw(&seed, countof(pieces))]);
        scoped_free char *name = mcp_python_name(round % 3 ? "" : "1", buf_str(&given));
        CHECK(is_python_name(name) && strcmp(name, "final_answer") != 0);
        scoped_free char *distinct = mcp_distinct_name(round % 3 ? "" : "1", buf_str(&given));
        CHECK(is_python_name(distinct) && strlen(distinct) <= 64);
    }
}

static void any_schema_becomes_a_valid_one(void)
{
    static const char *const schemas[] = {
        "null",
        "{\"type\":\"string\"}",
        "{\"type\":\"object\",\"properties\":[1],\"required\":7}",
        "{\"type\":\"object\",\"properties\":{\"a\":{\"type\":\"text\"},\"a\":3}}",
        "{\"type\":\"object\",\"properties\":{\"a\":{\"items\":{\"$ref\":\"#/nowhere\"}}}}",
    };

    for (size_t i = 0; i < countof(schemas); i++) {
        scoped_buf struct buf out = {0};
        struct error err;
        CHECK(mcp_put_parameters(&out, NULL, parse(schemas[i]), &err) < 0);
        CHECK(schema_check(parse(out.data), "", &err) == 0);
    }
}

int main(void)
{
    any_name_becomes_a_python_name();
    any_schema_becomes_a_valid_one();
    check_value("{\"content\":[]}", "null");
    check_value("{\"structuredContent\":false,\"content\":[{\"text\":\"false\"}]}", "false");
    check_value("{\"content\":[{\"resource\":{\"text\":\"a\"}},{\"uri\":\"b\"},"
                "{\"resource\":{\"mimeType\":\"x/y\",\"blob\":\"AA==\"}}]}",
                "[\"a\",{\"uri\":\"b\"},\"data:x/y;base64,AA==\"]");
    return 0;
}
