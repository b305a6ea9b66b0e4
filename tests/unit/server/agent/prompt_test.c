#include "server/agent/prompt.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/agent/reply.h"
#include "tests/unit/check.h"

#define CHECK_HAS(buf, part) CHECK_STR(strstr(buf_str(buf), part) ? part : buf_str(buf), part)

static struct json parsed(const char *text)
{
    struct json value = {0};
    struct error err;
    CHECK(json_parse(text, strlen(text), &value, &err) == 0);
    return value;
}

static void test_system(void)
{
    scoped_buf struct buf out = {0};
    prompt_system(&out,
                  parsed("{\"max_steps\": 7, \"policy\": {\"step_wall_seconds\": 2.5}, "
                         "\"instructions\": \"Keep {python} and %s.\"}"),
                  parsed("[]"), parsed("{\"python\": \"3.11.2\"}"));
    CHECK_HAS(&out, "Python 3.11.2");
    CHECK_HAS(&out, "7 steps, of 2.5 seconds");
    CHECK_HAS(&out, "Keep {python} and %s.");
    CHECK(!strstr(out.data, "ToolError") && out.len < 2000);
}

static void test_signatures(void)
{
    scoped_buf struct buf out = {0};
    prompt_system(
        &out, parsed("{}"),
        parsed("[{\"name\": \"charge\", \"description\": \"Charges a \\\"card\\\"\", \"effect\": "
               "\"write\","
               "\"parameters\": {\"required\": [\"lines\", \"cents\"], \"properties\": {"
               "\"note\": {\"type\": [\"string\", \"null\"]},"
               "\"cents\": {\"type\": \"integer\", \"minimum\": 1, \"description\": \"The sum.\"},"
               "\"mode\": {\"enum\": [\"a\", true], \"default\": \"a\"},"
               "\"lines\": {\"type\": \"array\", \"items\": {\"type\": \"object\", \"required\": "
               "[\"id\"],"
               "\"properties\": {\"id\": {\"description\": \"Its key.\"},"
               "\"n\": {\"anyOf\": [{\"type\": \"number\"}, {\"const\": null}]}}}}}}},"
               "{\"name\": \"look\", \"description\": \"Looks.\", \"effect\": \"read\"}]"),
        parsed("{}"));
    CHECK_HAS(&out, "def charge(cents: int, lines: list[{\"id\": Any, \"n\": NotRequired[float | "
                    "Literal[None]]}], note: str | None = ..., mode: Literal[\"a\", True] = \"a\"):"
                    "  # write\n"
                    "    \"\"\"Charges a \"card\\\"\n"
                    "    cents: The sum. (minimum 1)\n"
                    "    lines[i][\"id\"]: Its key.\n"
                    "    \"\"\"\n\n"
                    "def look(**arguments):\n"
                    "    \"\"\"Looks.\"\"\"\n");
    CHECK_HAS(&out, "ToolError");
}

static void test_references(void)
{
    scoped_buf struct buf out = {0};
    prompt_system(
        &out, parsed("{}"),
        parsed("[{\"name\": \"plant\", \"effect\": \"read\", \"parameters\": {\"required\": "
               "[\"tree\"],"
               "\"properties\": {\"tree\": {\"$ref\": \"#/$defs/Tree\"},"
               "\"size\": {\"allOf\": [{\"$ref\": \"#/$defs/Size\"}], \"default\": 1}},"
               "\"$defs\": {\"Size\": {\"enum\": [1, 2]}, \"Tree\": {\"type\": \"object\","
               "\"required\": [\"twigs\"], \"properties\": {\"twigs\": {\"type\": \"array\","
               "\"items\": {\"$ref\": \"#/$defs/Tree\"}}}}}}}]"),
        parsed("{}"));
    CHECK_HAS(&out, "def plant(tree: {\"twigs\": list[Any]}, size: Literal[1, 2] = 1):\n");
}

static void test_task(void)
{
    scoped_buf struct buf variables = {0};
    scoped_buf struct buf out = {0};

    prompt_task(&out, parsed("\"Add\\u0000.\""), (struct json){0});
    CHECK_STR(out.data, "Add\xEF\xBF\xBD.");

    json_open(&variables, NULL, '{');
    json_put_double(&variables, "rate", 0.5);
    json_open(&variables, "rows", '[');
    for (int i = 0; i < 10000; i++)
        json_put_str(&variables, NULL, "ééé");
    json_close(&variables, ']');
    json_close(&variables, '}');
    prompt_task(&out, parsed("\"\""), json_of(&variables));
    CHECK_HAS(&out, "- rate (float): 0.5\n- rows (list of 10000 items): [\"ééé\",");
    CHECK(out.len < 500 && utf8_valid(out.data, out.len));
}

static void observe(struct buf *out, const char *outcome)
{
    buf_free(out);
    prompt_observation(
        out, &(struct observation){
                 .outcome = parsed(outcome),
                 .writes = parsed("[{\"target\": \"charge\", \"arguments\": {\"cents\": 5}}]"),
                 .steps_left = 5,
             });
}

static void test_observations(void)
{
    scoped_buf struct buf out = {0};

    observe(&out, "{\"stdout\": \"a\\u0000b\", \"stderr\": \"c\\n\", \"result_text\": \"4\"}");
    CHECK_HAS(&out, "Observation:\na\xEF\xBF\xBD"
                    "b\nStderr:\nc\nLast value:\n4\n");

    observe(&out, "{\"error\": {\"code\": \"exception\", \"message\": \"E: x\", \"traceback\": "
                  "\"line 1\\nE: x\\n\"}}");
    CHECK_HAS(&out, "Error:\nline 1\nE: x\nThese writes");

    observe(&out, "{\"killed\": true, \"error\": {\"code\": \"step_wall_limit\", \"message\": "
                  "\"over 30 s\"}}");
    CHECK_HAS(&out, "over 30 s\nThe step took too long");
    CHECK_HAS(&out, "are gone");
    CHECK_HAS(&out, "- charge {\"cents\":5}");

    observe(&out, "{\"error\": {\"code\": \"reply_cut_short\"}}");
    CHECK_HAS(&out, "length limit");

    buf_free(&out);
    prompt_observation(&out,
                       &(struct observation){.outcome = JSON_LITERAL("{\"notice\":\"Gone: rows\"}"),
                                             .steps_left = 1});
    CHECK_HAS(&out, "printed nothing");
    CHECK_HAS(&out, "Gone: rows\n");
    CHECK_HAS(&out, "one step left");

    /* A model that imitates our own observations is caught. */
    scoped_reply struct reply reply = {0};
    scoped_free char *text = xprintf("```python\na\n```\n%s```python\nb\n```", out.data);
    reply_parse(text, strlen(text), false, &reply);
    CHECK_STR(buf_str(&reply.code), "a");
}

static void test_flood(void)
{
    scoped_buf struct buf flood = {0};
    scoped_buf struct buf out = {0};

    for (int i = 0; i < 100000; i++)
        buf_puts(&flood, "€");
    scoped_free char *outcome =
        xprintf("{\"stdout\": \"head%stail\", \"stderr\": \"warned\", \"result_text\": \"%s\","
                "\"error\": {\"code\": \"exception\", \"message\": \"E: %s!\"}}",
                flood.data, flood.data, flood.data);
    observe(&out, outcome);
    CHECK(out.len > 13 * KIB && out.len < 16 * KIB && utf8_valid(out.data, out.len));
    CHECK_HAS(&out, "head€");
    CHECK_HAS(&out, "€tail\nStderr:\nwarned\n");
    CHECK_HAS(&out, "€!\n");
}

int main(void)
{
    test_system();
    test_signatures();
    test_references();
    test_task();
    test_observations();
    test_flood();
    return 0;
}
