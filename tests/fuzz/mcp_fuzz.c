/* An MCP server's messages, one a line. Each is also read as a configuration's entry. */
#include "base/json/fields.h"
#include "server/schema/schema.h"
#include "server/tools/mcp/command_secrets.h"
#include "server/tools/mcp/entry.h"
#include "server/tools/mcp/link.h"
#include "server/tools/mcp/shapes.h"
#include "tests/fuzz/fuzz.h"

static void read_tool(struct json tool)
{
    scoped_free char *own = json_strdup(json_get(tool, "name"));
    scoped_buf struct buf parameters = {0};

    if (!own)
        return;
    scoped_free char *plain = mcp_python_name("", own);
    scoped_free char *distinct = mcp_distinct_name("", own);
    CHECK(is_python_name(plain) && is_python_name(distinct) && strlen(distinct) <= 64);
    mcp_put_parameters(&parameters, NULL, json_get(tool, "inputSchema"), IGNORE_ERROR);
    check_written(&parameters);
    CHECK(schema_check(json_of(&parameters), "", IGNORE_ERROR) == 0);
}

static void read_message(struct json message)
{
    struct json result = mcp_result(message), tools = json_get(result, "tools");
    scoped_buf struct buf answer = {0};
    scoped_buf struct buf value = {0};
    scoped_buf struct buf text = {0};

    if (mcp_answer_request(message, &answer))
        check_written(&answer);
    if (!mcp_is_response(message))
        return;
    CHECK(!result.text || !mcp_broke_off(message));
    CHECK(result.text || !mcp_continuation(message).text);
    json_each (tool, tools)
        read_tool(tool);
    mcp_add_text(&text, result);
    mcp_put_value(&value, result);
    check_written(&value);
}

static void read_entry(struct json entry)
{
    scoped_buf struct buf translated = {0};
    struct secrets secrets = {0};
    struct json args = json_get(entry, "args");

    if (mcp_entry_translate(&translated, entry, "", &secrets, IGNORE_ERROR) == 0)
        check_written(&translated);
    json_each (arg, args) {
        scoped_free char *word = json_strdup(arg);
        command_secrets_in_arguments(&secrets, (char *[]){"--token", word, NULL});
    }
    secrets_free(&secrets);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    for (struct input input = input_of(data, size); input.at < input.end;) {
        struct json message = input_json(&input);
        read_message(message);
        read_entry(message);
    }
    return 0;
}
