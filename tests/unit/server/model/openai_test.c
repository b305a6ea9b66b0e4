#include "server/model/adapt.h"

#include "base/json/fields.h"
#include "base/mem.h"
#include "base/text.h"
#include "tests/unit/check.h"

static struct model model;

/* The examples below have ' for ". */
static void unquote(struct buf *out, const char *text)
{
    for (; *text; text++)
        buf_putc(out, (char)(*text == '\'' ? '"' : *text));
}

static void expect_fault(int status, const char *text, enum fault fault, const char *rejected)
{
    scoped_buf struct buf body = {0};
    struct answer answer = {0};

    unquote(&body, text);
    openai_provider.read_body(&model, status, &body, &answer);
    scoped_free char *got =
        xprintf("%s %d %s", text, answer.fault, answer.rejected ? answer.rejected : "");
    scoped_free char *want = xprintf("%s %d %s", text, fault, rejected);
    CHECK_STR(got, want);
    answer_reset(&answer);
}

static void test_faults(void)
{
    expect_fault(429, "{'error':{'message':'Slow down'}}", FAULT_TRANSIENT, "");
    expect_fault(429, "[{'error':{'code':429,'message':'check your plan and billing details'}}]",
                 FAULT_TRANSIENT, "");
    expect_fault(429, "{'error':{'type':'insufficient_quota'}}", FAULT_PERMANENT, "");
    expect_fault(429, "{'error':{'message':'Request too large for m'}}", FAULT_PERMANENT, "");
    expect_fault(408, "", FAULT_TRANSIENT, "");
    expect_fault(409, "", FAULT_TRANSIENT, "");
    expect_fault(404, "Not found", FAULT_PERMANENT, "");
    expect_fault(200, "{'error':{'code':402,'message':'No credit'}}", FAULT_PERMANENT, "");
    expect_fault(200, "{'error':{'code':'503','message':'x'}}", FAULT_TRANSIENT, "");
    expect_fault(200, "{'error':{'type':'invalid_request_error'}}", FAULT_PERMANENT, "");
    expect_fault(200, "{'object':'error','message':'x','code':400}", FAULT_PERMANENT, "");
    expect_fault(200, "{'choices':[{'error':{'code':403,'message':'x'}}]}", FAULT_PERMANENT, "");
    expect_fault(200, "{'choices':[]}", FAULT_TRANSIENT, "");
    expect_fault(200, "{'error':null,'choices':[{'message':{'content':null}}]}", FAULT_NONE, "");
    expect_fault(500, "{'error':{'type':'exceed_context_size_error'}}", FAULT_OVERFLOW, "");
    expect_fault(400, "{'message':'max_tokens is unsupported past the maximum context length'}",
                 FAULT_OVERFLOW, "");
    expect_fault(400, "{'error':{'code':'unsupported_value','param':'temperature'}}",
                 FAULT_PERMANENT, "temperature");
    expect_fault(400, "{'error':'Unrecognized argument: stream_options. Use stream alone'}",
                 FAULT_PERMANENT, "stream_options");
    expect_fault(422, "{'detail':[{'type':'extra_forbidden','loc':['body','stream_options']}]}",
                 FAULT_PERMANENT, "stream_options");
    expect_fault(400, "{'error':{'message':'max_tokens is too large','param':'max_tokens'}}",
                 FAULT_PERMANENT, "");
    expect_fault(400, "{'error':{'message':'Unsupported stream','param':'messages'}}",
                 FAULT_PERMANENT, "");
    expect_fault(500, "{'error':'unexpected end of stream'}", FAULT_TRANSIENT, "");
}

static void expect_words(const char *const *messages, enum fault fault)
{
    for (; *messages; messages++) {
        scoped_free char *body = xprintf("{'error':{'message':'%s'}}", *messages);
        expect_fault(400, body, fault, "");
    }
}

static void test_overflow_in_any_words(void)
{
    expect_words(FIELDS("prompt too long; exceeded max context length by 9 tokens",
                        "The input (9 tokens) is longer than the context length (8 tokens).",
                        "Please reduce the length of the messages or completion.",
                        "The maximum prompt length is 8 but the request contains 9 tokens.",
                        "Input is too long for requested model.",
                        "Your request exceeded model token limit: 8 (requested: 9)",
                        "Prompt exceeds max length", "Range of input length should be [1, 8]",
                        "prompt token count of 9 exceeds the limit of 8",
                        "9 tokens were sent, and at most 8 are read",
                        "The conversation does not fit in the context",
                        "prompt (9) + max_tokens (9) exceeds the context (16)"),
                 FAULT_OVERFLOW);
    expect_words(FIELDS("tools[0].function.name: string too long",
                        "messages[2].tool_call_id: string too long",
                        "messages.0: image exceeds 5 MB maximum",
                        "max_output_tokens: the maximum is 4096 tokens",
                        "Rate limit of 9 input tokens exceeded",
                        "messages: at least one is required"),
                 FAULT_PERMANENT);
    expect_fault(429, "{'message':'Too many tokens, please wait'}", FAULT_TRANSIENT, "");
    expect_fault(500, "{'error':'context deadline exceeded'}", FAULT_TRANSIENT, "");
    expect_fault(400, "{'error':{'message':'x','failed_generation':''}}", FAULT_BAD_SAMPLE, "");
    expect_fault(500, "{'error':'error parsing tool call: raw=x'}", FAULT_BAD_SAMPLE, "");
    expect_fault(200, "{'error':{'code':'bio_policy','message':'x'}}", FAULT_REFUSAL, "");
}

static void test_adapting_ends(void)
{
    CHECK(adapt_parameter(&model, "stream"));
    CHECK(adapt_parameter(&model, "max_tokens"));
    CHECK_STR(model.parameters.data, "{\"temperature\":0,\"max_completion_tokens\":9}");
    CHECK(adapt_parameter(&model, "max_completion_tokens"));
    CHECK(!adapt_parameter(&model, "max_tokens"));
    CHECK_STR(model.parameters.data, "{\"temperature\":0}");
}

static void send_delta(const struct buf *content, struct answer *answer)
{
    scoped_free char *data =
        xprintf("{\"choices\":[{\"delta\":{\"content\":\"%s\"}}]}", buf_str(content));

    openai_provider.read_event(&model, &(struct sse_event){"message", data, strlen(data)}, answer);
}

static void test_text_survives_any_cut(uint64_t seed)
{
    /* Each is sent as these pieces, and a delta may end after any piece. */
    static const struct {
        const char *pieces[4], *meaning;
    } units[] = {
        {{"\\ud83d", "\\uDE00"}, "😀"},
        {{"\xF0", "\x9F", "\x98", "\x80"}, "😀"},
        {{"\\\\", "ud83d"}, "\\ud83d"},
        {{"\\uD83D", "a"}, "\xEF\xBF\xBD\x61"},
        {{"\\n"}, "\n"},
        {{"\xFF"}, "\xEF\xBF\xBD"},
        {{"\\\\"}, "\\"},
    };
    scoped_buf struct buf delta = {0};
    scoped_buf struct buf want = {0};
    struct answer answer = {0};

    for (int i = 0; i < 30; i++) {
        uint32_t unit = draw(&seed, countof(units));
        buf_puts(&want, units[unit].meaning);
        for (int piece = 0; piece < 4 && units[unit].pieces[piece]; piece++) {
            buf_puts(&delta, units[unit].pieces[piece]);
            while (draw(&seed, 3) == 0) {
                send_delta(&delta, &answer);
                buf_free(&delta);
            }
        }
    }
    send_delta(&delta, &answer);
    joined_finish(&answer.text);
    CHECK(!answer.fault && !answer.finish_reason);
    CHECK_STR(answer.text.text.data, want.data);
    answer_reset(&answer);
}

static void test_damaged_bodies_end_one_way_or_the_other(uint64_t seed)
{
    static const char bytes[] = "\"\\{}[],:0 n\xC3";
    scoped_buf struct buf body = {0};
    struct answer answer = {0};

    unquote(&body, "{'choices':[{'index':0,'message':{'content':[{'text':'a\\ud83d'}],'reasoning':"
                   "'é'},'finish_reason':'stop'}],'usage':{'prompt_tokens':1},'error':{}}");
    for (uint32_t left = draw(&seed, 3); left > 0; left--)
        body.data[draw(&seed, (uint32_t)body.len)] = bytes[draw(&seed, sizeof(bytes) - 1)];
    openai_provider.read_body(&model, 200, &body, &answer);
    joined_finish(&answer.text);
    CHECK(answer.fault ? answer.words.len > 0 : answer.finish_reason != NULL);
    CHECK(utf8_valid(answer.text.text.data, answer.text.text.len));
    answer_reset(&answer);
}

int main(void)
{
    openai_provider.configure(&model, JSON_LITERAL("{\"max_tokens\":9,\"temperature\":0}"));
    test_faults();
    test_overflow_in_any_words();
    for (uint64_t seed = 0; seed < 1000; seed++) {
        test_text_survives_any_cut(seed);
        test_damaged_bodies_end_one_way_or_the_other(seed);
    }
    test_adapting_ends();
    buf_free(&model.parameters);
    return 0;
}
