/* A model's text, read as code and as tool calls. */
#include "server/agent/calls/calling.h"
#include "server/agent/calls/text_calls.h"
#include "server/agent/reply.h"
#include "tests/fuzz/fuzz.h"

#define TOOLS                                                                              \
    "[{\"name\":\"look\"},{\"name\":\"charge\",\"parameters\":{\"properties\":{\"cents\":" \
    "{\"type\":\"integer\"},\"note\":{\"type\":\"string\"},\"parts\":{\"type\":\"array\"," \
    "\"items\":{\"$ref\":\"#\"}}}}}]"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct json tools = JSON_LITERAL(TOOLS);
    struct json schema = size % 3 ? (struct json){0} : JSON_LITERAL("{\"type\":\"object\"}");
    scoped_reply struct reply reply = {0};
    scoped_buf struct buf found = {0}, calls = {0}, results = {0}, text = {0}, answer = {0};

    reply_parse((const char *)data, size, size % 2, &reply);
    CHECK(reply.said.len > 0);
    const char *words = buf_str(&reply.words);
    CHECK(text_calls_find(&found, &(struct call_search){words, tools, schema, 1, size % 2}) <=
          reply.words.len);
    check_written(&found);
    calling_put_ordered(&calls, json_of(&found));
    calling_as_python(&text, json_of(&calls), tools, schema);
    calling_as_text(&text, json_of(&calls));
    calling_put_results(&results, json_of(&calls), tools,
                        JSON_LITERAL("[{\"target\":\"look\",\"arguments\":{},\"result\":1}]"));
    check_written(&results);
    calling_put_plain_answer(&answer, words, reply.words.len, schema);
    check_written(&answer);
    calling_answer_as_python(&text, json_of(&answer));
    return 0;
}
