#include "server/machine/proposal.h"

#include "base/json/write.h"
#include "server/agent/calls/calling.h"
#include "server/agent/calls/text_calls.h"
#include "server/agent/reply.h"

#include <string.h>

bool step_was_cut_short(const struct step *step)
{
    return json_is(json_get(step->reply, "finish_reason"), "length");
}

bool step_was_unfinished(const struct step *step)
{
    return json_is(json_get(step->reply, "finish_reason"), "unfinished");
}

/* A model that ignores the format and writes a code block is understood all the same. */
static void read_structured(struct reply *reply)
{
    struct json object = calling_whole_json(buf_str(&reply->words), reply->words.len);
    scoped_buf struct buf code = {0};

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

/* Writes the native calls, or failing those the ones in the text, which then leave its words. */
static void put_calls(struct buf *out, const struct record *record, struct json native,
                      struct reply *reply, int step, bool cut_short)
{
    const struct call_search search = {buf_str(&reply->words), record->tools,
                                       json_get(record->agent, "answer_schema"), step, cut_short};
    scoped_buf struct buf found = {0};
    size_t len = json_at(native, 0).text ? 0 : text_calls_find(&found, &search);

    calling_put_ordered(out, found.len ? json_of(&found) : native);
    if (json_at(json_of(&found), 0).text)
        buf_truncate(&reply->words, len);
}

/* Fills `calls`, and if the reply has any, `beside` with the words that go with them. */
static void read_calls(const struct record *record, const struct step *step, struct reply *reply,
                       struct buf *calls, struct buf *beside)
{
    struct json schema = json_get(record->agent, "answer_schema");
    scoped_buf struct buf answer = {0};

    buf_free(&reply->code);
    put_calls(calls, record, json_get(step->reply, "tool_calls"), reply, step->number,
              step_was_cut_short(step));
    if (json_at(json_of(calls), 0).text) {
        calling_as_python(&reply->code, json_of(calls), record->tools, schema);
        json_put_buf(beside, NULL, &reply->words);
        buf_truncate(&reply->said, 0);
        buf_add(&reply->said, buf_str(&reply->words), reply->words.len);
        calling_as_text(&reply->said, json_of(calls));
    } else if (reply->words.len && !step_was_cut_short(step) && !step_was_unfinished(step)) {
        calling_put_plain_answer(&answer, reply->words.data, reply->words.len, schema);
        calling_answer_as_python(&reply->code, json_of(&answer));
    }
}

void proposal_put_best_effort(struct buf *answer, const struct record *record,
                              const struct model_reply *reply, bool cut_short)
{
    struct json schema = json_get(record->agent, "answer_schema");
    scoped_reply struct reply parsed = {0};
    scoped_buf struct buf calls = {0};

    reply_parse(buf_str(&reply->text), reply->text.len, cut_short, &parsed);
    put_calls(&calls, record, json_of(&reply->tool_calls), &parsed, 0, cut_short);
    if (json_at(json_of(&calls), 0).text)
        calling_put_final_answer(answer, json_of(&calls), schema);
    else if (parsed.words.len && !cut_short && strcmp(reply->finish_reason, "unfinished") != 0)
        calling_put_plain_answer(answer, parsed.words.data, parsed.words.len, schema);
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
        read_calls(record, step, &reply, &calls, &beside);
    else if (json_true(json_get(record->agent, "structured_replies")))
        read_structured(&reply);
    return EVENT_OPEN(EVENT_STEP_PROPOSED, .step = step->number,
                      .tool_calls =
                          json_at(json_of(&calls), 0).text ? json_of(&calls) : (struct json){0},
                      .text.json = json_of(&beside), .by.str = "model",
                      .code.buf = reply.code.len ? &reply.code : NULL, .said.buf = &reply.said,
                      .reasoning.buf = reply.reasoning.len ? &reply.reasoning : NULL);
}
