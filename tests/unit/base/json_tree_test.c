/* What base/json/tree.h adds to cJSON: exact numbers, valid text, and lines in any pieces. */
#include "base/json/tree.h"
#include "tests/unit/check.h"

#include <sys/param.h>

static void test_writing(void)
{
    scoped_buf struct buf out = {0};

    tree_put(&out, NULL,
             TREE_OBJECT({"large", tree_int(INT64_MAX)}, {"none", tree_string(NULL)},
                         {"absent", tree_raw((struct json){0})},
                         {"raw", tree_raw(JSON_LITERAL("[1.0]"))},
                         {"cut", tree_printf("%.3s\"", "éé")}, {"list", TREE_STRINGS("a", "\n")}));
    CHECK_STR(out.data, "{\"large\":9223372036854775807,\"raw\":[1.0],\"cut\":\"é\uFFFD\\\"\","
                        "\"list\":[\"a\",\"\\n\"]}");
}

static void test_reading(void)
{
    scoped_tree cJSON *tree = cJSON_Parse("{\"a\":{\"b\":\"c\",\"n\":null,\"list\":[1]}}");

    CHECK_STR(TREE_TEXT(tree, "a", "b"), "c");
    CHECK_STR(TREE_TEXT(tree, "a"), "");
    CHECK(!TREE_GET(tree, "A") && !TREE_GET(tree, "a", "n") && !TREE_GET(tree, "a", "list", "x"));
    CHECK(tree_is(TREE_GET(tree, "a", "b"), "c") && !tree_is(NULL, ""));
}

static void note(void *seen, const cJSON *line)
{
    buf_puts(seen, TREE_TEXT(line, "k"));
}

static void test_lines(void)
{
    static const char text[] = "{\"k\":\"a\"}\r\n\nnot JSON\n{\"k\":\"b\"}\n{\"k\":\"c\"}";

    for (size_t piece = 1; piece < sizeof(text); piece++) {
        scoped_buf struct buf pending = {0};
        scoped_buf struct buf seen = {0};
        for (size_t at = 0; at < strlen(text); at += piece)
            tree_read_lines(&pending, text + at, MIN(piece, strlen(text) - at), note, &seen);
        CHECK_STR(seen.data, "ab");
        CHECK_STR(pending.data, "{\"k\":\"c\"}");
    }
}

int main(void)
{
    test_writing();
    test_reading();
    test_lines();
    return 0;
}
