#include "base/json/fields.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/http/query.h"
#include "tests/unit/check.h"

#define scoped_query __attribute__((cleanup(query_free)))

static const char *const *const known = FIELDS("a", "b");

static void check_refused(const char *text, const char *code, const char *field)
{
    scoped_query struct query query = {0};
    struct error err;

    CHECK(query_parse(&query, text, known, &err) < 0);
    CHECK_STR(err.code, code);
    CHECK_STR(err.field, field);
}

static void test_refusals(void)
{
    check_refused("c=1", "unknown_parameter", "c");
    check_refused("a=1&a=1", "invalid_parameter", "a");
    check_refused("a=1&b", "invalid_parameter", "b");
    check_refused("a=", "invalid_parameter", "a");
    check_refused("a=x%00y", "invalid_parameter", "a");
    check_refused("a=%ff", "invalid_parameter", "a");
}

/* -1 if it is refused. */
static double seconds(const char *text)
{
    scoped_query struct query query = {0};
    struct error err;
    double value = -2;

    CHECK(query_add(&query, "a", text, strlen(text), &err) == 0);
    return query_seconds(&query, "a", 60, &value, &err) < 0 ? -1 : value;
}

static void test_seconds(void)
{
    static const char *const bad[] = {"-1", "nan", "inf", "0x10", "1s", " 1", "1.2.3", ".", "1e"};

    CHECK(seconds("0") == 0);
    CHECK(seconds("1.5") == 1.5);
    CHECK(seconds("25e-2") == 0.25);
    CHECK(seconds("61") == 60);
    CHECK(seconds("1e999") == 60);
    for (size_t i = 0; i < countof(bad); i++)
        CHECK(seconds(bad[i]) == -1);
}

static void test_any_text_survives_encoding(void)
{
    uint64_t seed = 1;

    for (int round = 0; round < 2000; round++) {
        scoped_query struct query query = {0};
        scoped_buf struct buf value = {0};
        scoped_buf struct buf text = {0};
        struct error err;

        for (uint32_t left = 1 + draw(&seed, 12); left; left--)
            utf8_encode(&value, 1 + draw(&seed, draw(&seed, 4) ? 127 : 0xD000));
        buf_puts(&text, "b=x+y&&a=");
        for (size_t i = 0; i < value.len; i++)
            buf_printf(&text, "%%%02x", (unsigned char)value.data[i]);
        CHECK(query_parse(&query, text.data, known, &err) == 0);
        CHECK_STR(query_get(&query, "a"), value.data);
        CHECK_STR(query_get(&query, "b"), "x y");
    }
}

int main(void)
{
    test_refusals();
    test_seconds();
    test_any_text_survives_encoding();
    return 0;
}
