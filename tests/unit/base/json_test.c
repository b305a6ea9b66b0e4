/* The validator and the walker, by example. */
#include "base/json/json.h"
#include "base/mem.h"
#include "tests/unit/check.h"

static struct json parse(const char *text)
{
    struct json value;
    struct error err;

    CHECK(json_parse(text, strlen(text), &value, &err) == 0);
    return value;
}

static bool spelled(struct json value, const char *text)
{
    return json_same(value, (struct json){text, strlen(text)});
}

static void test_accepted(void)
{
    static const struct {
        const char *text;
        enum json_type type;
    } cases[] = {
        {"null", JSON_NULL},        {" true ", JSON_BOOL},
        {"\r\n\tfalse", JSON_BOOL}, {"-0", JSON_NUMBER},
        {"0.5E-999", JSON_NUMBER},  {"123456789012345678901234567890", JSON_NUMBER},
        {"\"\"", JSON_STRING},      {"\"\\u0000\\ud800\\/\x7f\"", JSON_STRING},
        {"[ ]", JSON_ARRAY},        {"\xEF\xBB\xBF{ \"\" : [ {} , 1 ] }", JSON_OBJECT},
    };

    for (size_t i = 0; i < countof(cases); i++)
        CHECK(json_type(parse(cases[i].text)) == cases[i].type);
    CHECK(spelled(parse("\xEF\xBB\xBF [1] \n"), "[1]"));
}

static const char *refusal(const char *text, size_t len)
{
    struct json value;
    struct error err;

    return json_parse(text, len, &value, &err) < 0 ? err.code : "accepted";
}

static void test_refused(void)
{
    static const char *const malformed[] = {
        "",        " ",         "nul",      "True",        "NaN",      "-Infinity", "01",
        "+1",      "1.",        ".5",       "1e",          "-",        "0x1",       "1 2",
        "[",       "[1,]",      "[,1]",     "[1 2]",       "[1}",      "{",         "{a:1}",
        "{\"a\"}", "{\"a\":}",  "{1:1}",    "{\"a\":1,}",  "'a'",      "\"a",       "\"\\",
        "\"\\x\"", "\"\\u12\"", "\"a\nb\"", "\"\\u00g0\"", "[] // no", "\f1",       "truex",
    };
    static const char *const not_utf8[] = {"\"\xff\"", "\"\xc0\x80\"", "\"\xed\xa0\x80\"",
                                           "\"\xe2\x82\"", "\xff\xfe[]"};
    struct json value;
    struct error err;

    for (size_t i = 0; i < countof(malformed); i++)
        CHECK_STR(refusal(malformed[i], strlen(malformed[i])), "invalid_json");
    for (size_t i = 0; i < countof(not_utf8); i++)
        CHECK_STR(refusal(not_utf8[i], strlen(not_utf8[i])), "invalid_utf8");
    CHECK_STR(refusal("1\0", 2), "invalid_json");
    CHECK_STR(refusal("\"\\\0\"", 4), "invalid_json");
    CHECK(json_parse("[1,\n  ?]", 8, &value, &err) < 0);
    CHECK(strstr(err.message, "line 2, column 3"));
}

static void nest(struct buf *out, size_t depth)
{
    buf_truncate(out, 0);
    for (size_t i = 0; i < depth * 2; i++)
        buf_putc(out, i < depth ? '[' : ']');
}

static void test_depth(void)
{
    scoped_buf struct buf text = {0};
    struct json value;
    struct error err;

    nest(&text, JSON_MAX_DEPTH);
    CHECK_STR(refusal(text.data, text.len), "accepted");
    nest(&text, JSON_MAX_DEPTH + 1);
    CHECK_STR(refusal(text.data, text.len), "json_too_deep");
    nest(&text, JSON_MAX_WRAPPED_DEPTH);
    CHECK(json_parse_wrapped(text.data, text.len, &value, &err) == 0);
    nest(&text, 1000000);
    CHECK(json_parse_wrapped(text.data, text.len, &value, &err) < 0);
    CHECK_STR(err.code, "json_too_deep");
}

static void test_walking(void)
{
    struct json object =
        parse("{ \"a\\\\\" : \"}\\\"]\", \"\\u0062\":[1 ,{\"c\":[]},null], \"b\":2,\"t\":true}");
    struct json array = json_get(object, "b");

    CHECK(json_count(object) == 4 && json_count(array) == 3);
    CHECK(json_is(json_get(object, "a\\"), "}\"]"));
    CHECK(spelled(json_at(array, 0), "1") && spelled(json_at(array, 1), "{\"c\":[]}"));
    CHECK(json_type(json_at(array, 2)) == JSON_NULL && !json_present(json_at(array, 2)));
    CHECK(json_true(json_get(object, "t")) && !json_true(json_at(array, 0)));
    CHECK(!json_at(array, 3).text && !json_get(object, "c").text);
    CHECK(!json_get(array, "c").text && !json_at(object, 0).text);
    CHECK(!json_get((struct json){0}, "a").text && json_count((struct json){0}) == 0);
}

static void test_strings(void)
{
    static const char *const cases[][2] = {
        {"\"\\b\\f\\n\\r\\t\\\"\\\\\\/\"", "\b\f\n\r\t\"\\/"},
        {"\"\\u00e9\\u20AC\\ud83d\\ude00\"", "é€😀"},
        {"\"\\ud83d\\u0041\\ude00\"", "\uFFFDA\uFFFD"},
        {"\"x\\u0000y\"", "x\uFFFDy"},
    };
    char small[4];

    for (size_t i = 0; i < countof(cases); i++) {
        scoped_free char *text = json_strdup(parse(cases[i][0]));
        CHECK_STR(text, cases[i][1]);
    }
    CHECK(!json_is(parse("\"x\\u0000y\""), "x") && !json_is(parse("\"\\\\n\""), "\\\\n"));
    CHECK(!json_strdup(parse("1")));
    CHECK_STR(json_copy(parse("\"abcdef\""), small, sizeof(small)), "abc");
    CHECK_STR(json_copy(parse("12"), small, sizeof(small)), "");
}

static void test_numbers(void)
{
    CHECK(json_int(parse("9223372036854775807"), 7) == INT64_MAX);
    CHECK(json_int(parse("-9007199254740993"), 7) == -9007199254740993);
    CHECK(json_int(parse("9223372036854775808"), 7) == 7);
    CHECK(json_int(parse("1.5"), 7) == 7 && json_int(parse("\"1\""), 7) == 7);
    CHECK(json_int((struct json){"123", 2}, 7) == 12);
    CHECK(json_double(parse("-2.5e2"), 7) == -250 && json_double(parse("null"), 7) == 7);
}

int main(void)
{
    test_accepted();
    test_refused();
    test_depth();
    test_walking();
    test_strings();
    test_numbers();
}
