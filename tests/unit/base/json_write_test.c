/* The writer, the canonical form and merging, by example. */
#include "base/json/write.h"
#include "base/mem.h"
#include "tests/unit/check.h"

#include <math.h>

static struct json parse(const char *text)
{
    struct json value = {0};
    struct error err;

    CHECK(!text || json_parse(text, strlen(text), &value, &err) == 0);
    return value;
}

static void test_writer(void)
{
    scoped_buf struct buf out = {0};

    json_open(&out, NULL, '{');
    json_put_text(&out, "a\"", "\0\x1f\n\\\xff[", 6);
    json_open(&out, "b", '[');
    json_put_int(&out, NULL, INT64_MIN);
    json_put_double(&out, NULL, 0.1);
    json_put_double(&out, NULL, NAN);
    json_put_bool(&out, NULL, false);
    json_put_str(&out, NULL, NULL);
    json_put_time(&out, NULL, 86400001);
    json_put_time(&out, NULL, 0);
    json_close(&out, ']');
    json_put_optional(&out, "absent", (struct json){0});
    json_put_members(&out, parse("{\"c\": 1.50, \"d\": 2}"), (const char *[]){"d", NULL});
    json_splice(&out, parse("{ }"));
    json_splice(&out, parse("{ \"e\":[],\"f\":0}"));
    json_close(&out, '}');
    CHECK_STR(out.data, "{\"a\\\"\":\"\\u0000\\u001f\\n\\\\\uFFFD[\",\"b\":[-9223372036854775808,"
                        "0.1,null,false,null,\"1970-01-02T00:00:00.001Z\",null],\"c\":1.50,"
                        "\"e\":[],\"f\":0}");
}

static void test_minify(void)
{
    scoped_buf struct buf out = {0};

    json_minify(&out, parse("{ \"a \\\" b\\\\\" :\r\n\t[ 1 , \" \" ] }"));
    CHECK_STR(out.data, "{\"a \\\" b\\\\\":[1,\" \"]}");
}

/* Long runs of each kind of byte, at each distance, and across the blocks that the writer uses. */
static void test_dense_escapes(void)
{
    static const struct {
        size_t len;
        const char *raw, *quoted, *decoded;
    } kinds[] = {
        {1, "\0", "\\u0000", "\uFFFD"},
        {1, "\x1b", "\\u001b", "\x1b"},
        {1, "\b", "\\u0008", "\b"},
        {1, "\"", "\\\"", "\""},
        {1, "\\", "\\\\", "\\"},
        {1, "\t", "\\t", "\t"},
        {1, "\xff", "\uFFFD", "\uFFFD"},
        {2, "\\\"", "\\\\\\\"", "\\\""},
        {4, "😀", "😀", "😀"},
        {2, "\xe2\x82", "\uFFFD\uFFFD", "\uFFFD\uFFFD"},
    };

    for (size_t k = 0; k < countof(kinds); k++) {
        for (int gap = 0; gap < 20; gap++) {
            scoped_buf struct buf raw = {0}, quoted = {0}, decoded = {0};
            scoped_buf struct buf out = {0}, minified = {0};
            for (int i = 0; i < 600; i++) {
                buf_printf(&raw, "%*s", gap, "");
                buf_add(&raw, kinds[k].raw, kinds[k].len);
                buf_printf(&quoted, "%*s%s", gap, "", kinds[k].quoted);
                buf_printf(&decoded, "%*s%s", gap, "", kinds[k].decoded);
            }
            scoped_free char *spaced = xprintf("{ \"a\": \"%s\", \"b\": 1 }", quoted.data);
            scoped_free char *expected = xprintf("{\"a\":\"%s\",\"b\":1}", quoted.data);
            json_open(&out, NULL, '{');
            json_put_buf(&out, "a", &raw);
            json_put_int(&out, "b", 1);
            json_close(&out, '}');
            CHECK_STR(out.data, expected);
            json_minify(&minified, parse(spaced));
            CHECK_STR(minified.data, expected);
            scoped_free char *back = json_strdup(json_get(json_of(&out), "a"));
            CHECK_STR(back, decoded.data);
            CHECK(json_int(json_get(json_of(&out), "b"), 0) == 1);
        }
    }
}

static void test_canonical(void)
{
    static const char *const cases[][2] = {
        {"{\"b\": 1, \"ab\": {\"z\": [], \"\": {}}, \"a\": 2}",
         "{\"a\":2,\"ab\":{\"\":{},\"z\":[]},\"b\":1}"},
        {"[\"\\u0041\\/\\u000a\\u00e9\", 2, 1]", "[\"A/\\né\",2,1]"},
        {"[1.0, 1e0, 18446744073709551617]", "[1.0,1e0,18446744073709551617]"},
        {"{\"a\\u0000b\": 1, \"a\": 2}", "{\"a\":2,\"a\\u0000b\":1}"},
    };
    scoped_buf struct buf out = {0};
    struct error err;

    for (size_t i = 0; i < countof(cases); i++) {
        CHECK(json_canonical(&out, parse(cases[i][0]), &err) == 0);
        CHECK_STR(out.data, cases[i][1]);
        buf_free(&out);
    }
    CHECK(json_canonical(&out, parse("[{\"a\": 1, \"b\": 1, \"\\u0061\": 2}]"), &err) < 0);
    CHECK_STR(err.code, "duplicate_field");
}

static void test_merge(void)
{
    static const char *const cases[][3] = {
        {"{\"a\":1,\"b\":2}", "{\"c\":4,\"b\":3}", "{\"a\":1,\"b\":3,\"c\":4}"},
        {"{\"p\":{\"x\":1,\"y\":2}}", "{\"p\":{\"y\":3}}", "{\"p\":{\"x\":1,\"y\":3}}"},
        {"{\"a\":[1,2]}", "{\"a\":[3]}", "{\"a\":[3]}"},
        {"{\"a\":{\"x\":1}}", "{\"a\":false}", "{\"a\":false}"},
        {"{\"a\":1}", "{\"a\":null}", "{\"a\":1}"},
        {"{\"a\":1}", "{\"\\u0061\":2}", "{\"a\":2}"},
        {"{\"a\\u0000\":1}", "{\"a\\u0000\":2,\"b\\u0000\":3}", "{\"a\\u0000\":2,\"b\\u0000\":3}"},
        {"{\"a\":1}", NULL, "{\"a\":1}"},
        {NULL, "{\"a\":1}", "{\"a\":1}"},
        {NULL, NULL, "null"},
    };

    for (size_t i = 0; i < countof(cases); i++) {
        scoped_buf struct buf out = {0};
        json_put_merged(&out, NULL, parse(cases[i][0]), parse(cases[i][1]));
        CHECK_STR(out.data, cases[i][2]);
    }
}

int main(void)
{
    test_writer();
    test_minify();
    test_dense_escapes();
    test_canonical();
    test_merge();
}
