/* A model's text, read as code and as tool calls. */
#include "server/agent/calling.h"
#include "server/agent/reply.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct json tools = JSON_LITERAL("[{\"name\":\"charge\"}]");
    scoped_reply struct reply reply = {0};
    scoped_buf struct buf found = {0};
    scoped_buf struct buf calls = {0};
    scoped_buf struct buf text = {0};
    scoped_buf struct buf answer = {0};

    reply_parse((const char *)data, size, size % 2, &reply);
    CHECK(reply.said.len > 0);
    calling_find_in_text(&found, (const char *)data, size, tools, 1);
    check_written(&found);
    calling_put_ordered(&calls, json_of(&found));
    calling_as_python(&text, json_of(&calls), tools);
    calling_as_text(&text, json_of(&calls));
    calling_put_plain_answer(&answer, (const char *)data, size, JSON_LITERAL("{}"));
    check_written(&answer);
    calling_answer_as_python(&text, json_of(&answer));
    return 0;
}
