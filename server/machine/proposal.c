#include "server/machine/proposal.h"

#include "base/json/write.h"
#include "server/agent/calling.h"
#include "server/agent/reply.h"

#include <string.h>

bool step_was_cut_short(const struct step *step)
{
    return json_is(json_get(step->reply, "finish_reason"), "length");
}

/* A model that ignores the format and writes a code block is understood all the same. */
static void read_structured(struct reply *reply, const struct buf *text)
{
    struct json object = calling_whole_json(buf_str(text), text->len);
    scoped_buf struct buf code = {0};

    if (!object.text)
        object = calling_whole_json(reply->said.data, reply->said.len);
    json_decode(json_get(object, "code"), &code);
    if (!code.len)
        return;
    scoped_reply struct reply fenced = {0};
    if (strncmp(code.data, "```", 3) == 0)
        reply_parse(code.data, code.len, false, &fenced);
    const struct buf *source = fenced.code.len ? &fenced.code : &code;
    buf_truncate(&reply->code, 0);
    buf_add(&reply->code, source->data, source->len);
    buf_truncate(&code, 0);
    buf_add(&code, object.text, object.len);
    buf_truncate(&reply->said, 0);
    buf_add(&reply->said, code.data, code.len);
}

/* Fills `calls` if the reply has any, and `beside` with the words that go with native ones. */
static void read_calls(const struct record *record, const struct step *step, struct reply *reply,
                       const struct buf *text, struct buf *calls, struct buf *beside)
{
    struct json native = json_get(step->reply, "tool_calls");
    scoped_buf struct buf found = {0};
    scoped_buf struct buf answer = {0};
    /* The reader of code replies cuts text that looks like an observation, which here is content.
     */
    const struct buf *words = reply->reasoning.len ? &reply->said : text;
    bool silent = strspn(buf_str(words), " \t\r\n") == words->len;

    buf_free(&reply->code);
    if (!json_at(native, 0).text)
        calling_find_in_text(&found, buf_str(&reply->said), reply->said.len, record->tools,
                             step->number);
    calling_put_ordered(calls, found.len ? json_of(&found) : native);
    if (json_at(json_of(calls), 0).text) {
        calling_as_python(&reply->code, json_of(calls), record->tools);
        if (found.len)
            return;
        json_put_buf(beside, NULL, words);
        if (silent)
            buf_free(&reply->said);
        calling_as_text(&reply->said, json_of(calls));
    } else if (!silent && !step_was_cut_short(step)) {
        calling_put_plain_answer(&answer, words->data, words->len,
                                 json_get(record->agent, "answer_schema"));
        calling_answer_as_python(&reply->code, json_of(&answer));
    }
}

struct buf proposal_from_reply(const struct record *record, const struct step *step)
{
    scoped_buf struct buf text = {0};
    scoped_buf struct buf calls = {0};
    scoped_buf struct buf beside = {0};
    scoped_reply struct reply reply = {0};

    json_decode(json_get(step->reply, "text"), &text);
    reply_parse(buf_str(&text), text.len, step_was_cut_short(step), &reply);
    if (record_calls_tools(record))
        read_calls(record, step, &reply, &text, &calls, &beside);
    else if (json_true(json_get(record->agent, "structured_replies")))
        read_structured(&reply, &text);
    return EVENT_OPEN(EVENT_STEP_PROPOSED, .step = step->number,
                      .tool_calls =
                          json_at(json_of(&calls), 0).text ? json_of(&calls) : (struct json){0},
                      .text.json = json_of(&beside), .by.str = "model",
                      .code.buf = reply.code.len ? &reply.code : NULL, .said.buf = &reply.said,
                      .reasoning.buf = reply.reasoning.len ? &reply.reasoning : NULL);
}
