#include "server/agent/calls/calling.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "server/agent/calls/text_calls.h"
#include "server/agent/reply.h"
#include "tests/unit/check.h"

/* In this file ' stands for ", and ^ for '. */
#define TOOLS                                                                                    \
    "[{'name':'now','parameters':{'properties':{}}},{'name':'charge','parameters':{'properties'" \
    ":{'cents':{'type':'integer'},'note':{'type':'string'},'tags':{'type':'array'},'rush':"      \
    "{'type':'boolean'}}}}]"
#define ARGS "{'cents': 5}"
#define CALL "{'name': 'charge', 'arguments': " ARGS "}"
#define TAGGED "<tool_call>" CALL "</tool_call>"
#define ANSWER "<tool_call>{'name': 'final_answer', 'arguments': {'answer': 1}}</tool_call>"
#define PAID "charge{'cents':5}"
#define BACK UNREADABLE_CALL

static int failures;

static char *spell(const char *text)
{
    char *copy = xstrdup(text);

    for (char *at = copy; *at; at++)
        *at = *at == '\'' ? '"' : *at == '^' ? '\'' : *at;
    return copy;
}

static struct json parsed(const char *text)
{
    struct json value = {0};

    CHECK(!*text || json_parse(text, strlen(text), &value, IGNORE_ERROR) == 0);
    return value;
}

static void check_same(const char *given, const char *got, const char *wanted)
{
    scoped_free char *spelt = spell(wanted);

    if (strcmp(got, spelt) == 0)
        return;
    fprintf(stderr, "%s\n   got: %s\nwanted: %s\n\n", given, got, spelt);
    failures++;
}

/* `wanted` has each call as a name and its arguments, with spaces between calls. */
static void check_calls(const char *text, bool cut_short, const char *wanted)
{
    scoped_free char *written = spell(text), *tools = spell(TOOLS);
    scoped_buf struct buf found = {0}, got = {0};
    scoped_reply struct reply reply = {0};

    reply_parse(written, strlen(written), cut_short, &reply);
    text_calls_find(&found, &(struct call_search){buf_str(&reply.words), parsed(tools),
                                                  .cut_short = cut_short});
    json_each (call, json_of(&found)) {
        buf_puts(&got, got.len ? " " : "");
        json_decode(json_get(call, "name"), &got);
        if (!json_is(json_get(call, "name"), BACK))
            json_decode(json_get(call, "arguments"), &got);
    }
    check_same(written, buf_str(&got), wanted);
}

static const char *const spellings[] = {
    TAGGED,
    "<tool_call>\n" CALL,
    "```json\n" CALL "\n```",
    "<|python_tag|>{'type': 'function', 'name': 'charge', 'parameters': " ARGS "}",
    "{^name^: ^charge^, ^arguments^: {^cents^: 5,},}",
    "{'tool_calls': [{'id': 'a', 'function': " CALL "}]}",
    "{'type': 'tool_use', 'name': 'charge', 'input': " ARGS "}",
    "{'action': 'charge', 'action_input': " ARGS "}",
    "{'tool_uses': [{'recipient_name': 'functions.charge', 'parameters': " ARGS "}]}",
    "<tool_call>{'name': 'charge', 'cents': 5}</tool_call>",
    "[TOOL_CALLS] [" CALL "]",
    "[TOOL_REQUEST]" CALL "[END_TOOL_REQUEST]",
    "functools[" CALL "]",
    "<|START_ACTION|>[{'tool_name': 'charge', 'parameters': " ARGS "}]<|END_ACTION|>",
    "<|tools_prefix|>[{'charge': " ARGS "}]<|tools_suffix|>",
    "[TOOL_CALLS]charge[ARGS]" ARGS,
    "[TOOL_CALLS]charge[CALL_ID]a1b2c3d4e[ARGS]" ARGS,
    "[TOOL_CALLS]charge" ARGS,
    "charge[ARGS]" ARGS,
    "charge" ARGS,
    "charge " ARGS,
    "charge\n" ARGS,
    ">>>charge\n" ARGS,
    "functions.charge(" ARGS ")",
    "[Calling tool: charge(" ARGS ")]",
    "Action: charge\nAction Input: " ARGS,
    "**Action:** `charge`\n**Action Input:**\n```json\n" ARGS "\n```",
    "✿FUNCTION✿: charge\n✿ARGS✿: " ARGS,
    "<function=charge>" ARGS "</function>",
    "<function=charge" ARGS "</function>",
    "<function=charge(" ARGS ")></function>",
    "<function>charge</function>" ARGS,
    "<tool_call>charge\n" ARGS "</tool_call>",
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>charge\n```json\n" ARGS
    "\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>charge<｜tool▁sep｜>" ARGS "<｜tool▁call▁end｜>",
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.charge:0"
    "<|tool_call_argument_begin|>" ARGS "<|tool_call_end|><|tool_calls_section_end|>",
    "<|tool_call>call:charge{cents:5}<tool_call|>",
    "call:charge{cents:5}",
    "[charge(cents=5)]",
    "charge(5)",
    "<|tool_call_start|>[charge(cents=5)]<|tool_call_end|>",
    "```tool_code\nprint(default_api.charge(cents=5))\n```",
    "```python\ncharge(cents = 5)\n```",
    "<tool_call>\n<function=charge>\n<parameter=cents>\n5\n</parameter>\n</function>\n</tool_call>",
    "<function=charge>\n<parameter=cents>\n5\n</function>",
    "<seed:tool_call><function=charge><parameter=cents>5</parameter></function></seed:tool_call>",
    "<tool_call>charge\n<arg_key>cents</arg_key>\n<arg_value>5</arg_value>\n</tool_call>",
    "<function_calls><invoke name='charge'><parameter name='cents'>5</parameter></invoke>"
    "</function_calls>",
    "<｜DSML｜tool_calls>\n<｜DSML｜invoke name='charge'>\n<｜DSML｜parameter name='cents' "
    "string='false'>5</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    "<invoke><tool_name>charge</tool_name><parameters><cents>5</cents></parameters></invoke>",
    "<tool_call><name>charge</name><arguments>" ARGS "</arguments></tool_call>",
    "<use_mcp_tool><server_name>pay</server_name><tool_name>charge</tool_name><arguments>" ARGS
    "</arguments></use_mcp_tool>",
    "<function name='charge'><param name='cents'><![CDATA[5]]></param></function>",
    "<charge>\n<cents>5</cents>\n</charge>",
    "<charge cents='5'/>",
};

static const char *const results[] = {
    "<tool_response>{'receipt': 1}</tool_response>",
    "<function_results>1</function_results>",
    "[TOOL_RESULTS]1[/TOOL_RESULTS]",
    "<｜tool▁outputs▁begin｜>1",
    "<|im_end|>\n<|im_start|>user\n1",
    "Observation: 1",
    "Result of charge: 1",
    "```tool_output\n1\n```",
    "{'receipt': 1}",
};

static void test_every_spelling(void)
{
    for (size_t i = 0; i < countof(spellings); i++) {
        const char *call = spellings[i];
        scoped_free char *twice = xprintf("I pay.\n%s\n%s\n" ANSWER, call, call);
        scoped_free char *drafted = xprintf("<think>%s</think>No.", call);
        check_calls(call, false, PAID);
        check_calls(twice, false, PAID " " PAID " final_answer{'answer':1}");
        check_calls(drafted, false, "");
        for (size_t j = 0; j < countof(results); j++) {
            scoped_free char *text = xprintf("%s\n%s\n%s\n" ANSWER, call, results[j], call);
            check_calls(text, false, PAID);
        }
        /* Wherever it is cut, it is never made with less than its arguments. */
        for (size_t len = strchr(call, '5') + 1 - call; len > 0; len--) {
            scoped_free char *start = xmemdup(call, len), *cut = spell(start),
                             *tools = spell(TOOLS);
            scoped_buf struct buf found = {0};
            text_calls_find(&found, &(struct call_search){cut, parsed(tools), .cut_short = true});
            if (json_count(json_of(&found)))
                check_same(cut, strstr(found.data, BACK) ? BACK : found.data, BACK);
        }
    }
}

static const char *const examples[][2] = {
    {"<|channel|>analysis<|message|>" CALL "<|end|><|start|>assistant<|channel|>commentary "
     "to=functions.charge <|constrain|>json<|message|>" ARGS "<|call|>",
     PAID},
    {" to=functions.charge<|channel|>commentary json<|message|>" ARGS, PAID},
    {"<|channel|>analysis to=functions.charge<|message|>" ARGS "<|call|><|start|>functions.charge "
     "to=assistant<|channel|>commentary<|message|>{}<|end|>" TAGGED,
     PAID},
    {"analysisPay.assistantcommentary to=functions.charge json" ARGS, PAID},
    {"I will pay.charge" ARGS, PAID},
    {"[charge(cents=5), now()]", PAID " now{}"},
    {"First:\n" TAGGED "\nAnd then:\n" TAGGED, PAID " " PAID},
    {TAGGED "\nPaid, with receipt 8841.\n" ANSWER, PAID},
    {"<tool_call>now</tool_call>", "now{}"},
    {"<function=now></function>", "now{}"},
    {"[TOOL_CALLS]refund[ARGS]{}", "refund{}"},
    {"{'name': 'refund', 'parameters': {}}", "refund{}"},
    {"<final_answer>\nIt is 4.\n</final_answer>", "final_answer{'answer':'It is 4.'}"},
    {"final_answer({^a^: [True, None]})", "final_answer{'answer':{'a':[true,null]}}"},
    {"<function=charge><parameter=note>007</parameter><parameter=tags>[^a^]</parameter>"
     "<parameter=rush>True</parameter></function>",
     "charge{'note':'007','tags':['a'],'rush':true}"},
    {"<function=charge><parameter=note>\n12\n</parameter></function>", "charge{'note':'12'}"},
    {"<function=charge><parameter=note>\n <b>&\n\n</parameter></function>",
     "charge{'note':' <b>&\\n'}"},
    {"call:charge{note:<|'|>a, 'b'<|'|>}", "charge{'note':'a, \\'b\\''}"},
    {"charge{'note': '\\ud83d\\ude00 </think> <|end|>', 'cents': 12345678901234567890}",
     "charge{'note':'😀 </think> <|end|>','cents':12345678901234567890}"},
    {"It ends in {. " TAGGED, PAID},

    {"{'name': 'charge', 'parameters': " ARGS, BACK},
    {"Paying: {'parameters': {'cents': 5 'x'}, 'name': 'charge'}", BACK},
    {"{\\'name\\': \\'charge\\'}", BACK},
    {"{“name”: “charge”, “arguments”: {}}", BACK},
    {"{name: 'charge', arguments: {cents: 5}}", BACK},
    {"```json\n{'name': 'char", BACK},
    {"{'name': 'charge', 'cents': 5}", BACK},
    {"{'final_answer': 4}", BACK},
    {"<tool_call>", BACK},
    {"name: charge\narguments:\n  cents: 5", BACK},
    {"I pay.\r\n```yaml\r\ntool: 'charge'\r\nargs:\r\n  cents: 5\r\n```\r\n" ANSWER, BACK},
    {"tool_calls:\n- function:\n    name: functions.charge\n    id: 1\n    parameters: {cents: 5}",
     BACK},
    {"arguments:\n  cents: 5\nname: charge\nid: 1", BACK},
    {"action: charge\ncents: 5", BACK},
    {"tool: now", BACK},
    {"name: refund\narguments:\n  cents: 5", BACK},
    {"- charge:\n    cents: 5", BACK},
    {"final_answer: It is 4.", BACK},
    {TAGGED "\nname: charge\narguments:\n  cents: 6", PAID " " BACK},
    {"<tool_call>pay five</tool_call>" TAGGED, BACK},
    {TAGGED "<tool_call>{'name': 'ch", PAID " " BACK},
    {"[TOOL_CALLS]charge", BACK},
    {"Let me pay. charge(cents=5)", BACK},
    {"Now running charge " ARGS "\n", BACK},
    {"functions.charge:0" ARGS, BACK},
    {"charge(cents=5 * 100)", BACK},
    {"```python\nr = charge(cents=5)\nprint(r)\n```", BACK},
    {"Action: charge\nAction Input: five", BACK},
    {"```python\ncharge(cents=5)\n```\nThat is how.", BACK},
    {"<function=charge><parameter=cents>5", BACK},
    {"<｜DSML｜pay>\n<cents>5</cents>", BACK},

    {"The charge {was} made.", ""},
    {"name: charge\nstatus: done", ""},
    {"name: charge\ndescription: Pays.\nparameters:\n  cents: integer", ""},
    {"name: build\nargs:\n  - make", ""},
    {"charge:\n  receipt: 1", ""},
    {"The tool that I used has the name: charge", ""},
    {"charge(s) are due now (today).", ""},
    {"Use `charge(cents=5)` or charge(cents=5) to pay.", ""},
    {"You call charge(cents=5) to pay.", ""},
    {"charge: " ARGS, ""},
    {"charge\n{'receipt': 1}", ""},
    {"Models write <tool_call> tags, or `<tool_call>`.", ""},
    {"{'name': 'Paris', 'input': 1, 'size': 2}", ""},
    {"{'name': 'charge', 'status': 'done'}", ""},
    {"{'name': 'charge', 'description': 'Pays.', 'parameters': {'properties': {}}}", ""},
    {"<name>charge</name> [NOTE] a < b", ""},
};

static void test_words(void)
{
    static const char *const cases[][2] = {
        {" A\r\n", " A\r\n"},
        {"<think>\n\n</think>\n\nA", "A"},
        {"<think>x</think>", ""},
        {"<think>x", ""},
        {"<think>x</think>```python\na\n```\nOutput: 1", "```python\na\n```\nOutput: 1"},
        {"<|channel|>analysis<|message|>x<|end|><|start|>assistant<|channel|>final<|message|>A"
         "<|return|>",
         "A"},
        {"```\n<|im_start|>user\nHi<|im_end|>\n```\nA",
         "```\n<|im_start|>user\nHi<|im_end|>\n```\nA"},
    };

    for (size_t i = 0; i < countof(cases); i++) {
        scoped_reply struct reply reply = {0};
        reply_parse(cases[i][0], strlen(cases[i][0]), false, &reply);
        CHECK_STR(buf_str(&reply.words), cases[i][1]);
    }
}

static void test_quoted_values(void)
{
    static const char *const cases[][3] = {
        {"{'type':'integer'}", "'48'", "48"},
        {"{'type':'number'}", "' -1.5e3 '", "-1.5e3"},
        {"{'type':'boolean'}", "'False'", "false"},
        {"{'type':['integer','null']}", "'null'", "null"},
        {"{'enum':[1,2]}", "'2'", "2"},
        {"{'anyOf':[{'$ref':'#/$defs/N'},{'type':'null'}],'$defs':{'N':{'type':'integer'}}}", "'4'",
         "4"},
        {"{'type':'array','items':{'type':'integer'}}", "'[1, \\'2\\']'", "[1,2]"},
        {"{'properties':{'a':{'type':'object'},'b':{'type':'string'}}}", "{'a':'{}','b':'1'}",
         "{'a':{},'b':'1'}"},
        {"{'type':['string','integer']}", "'48'", "'48'"},
        {"{'anyOf':[{'type':'integer'},{}]}", "'48'", "'48'"},
        {"{'type':'integer'}", "'007'", "'007'"},
        {"{'type':'integer'}", "'4 8'", "'4 8'"},
        {"{'type':'integer'}", "'true'", "'true'"},
        {"", "'48'", "'48'"},
    };

    for (size_t i = 0; i < countof(cases); i++) {
        scoped_free char *schema = spell(cases[i][0]), *value = spell(cases[i][1]);
        scoped_free char *arguments = xprintf("{\"answer\":%s}", value);
        scoped_buf struct buf calls = {0}, answer = {0};
        json_open(&calls, NULL, '[');
        json_open(&calls, NULL, '{');
        json_put_str(&calls, "name", "functions.final_answer<|channel|>commentary");
        json_put_str(&calls, "arguments", arguments);
        json_close(&calls, '}');
        json_close(&calls, ']');
        calling_put_final_answer(&answer, json_of(&calls), parsed(schema));
        check_same(schema, buf_str(&answer), cases[i][2]);
    }
}

static void test_fences(void)
{
    static const char *const cases[][2] = {
        {"```json\n[1]", "[1]"},
        {"```JSON\r\n[1]\r\n``", "[1]"},
        {"```json [1]```", "[1]"},
        {"~~~\n[1]\n~~~", "[1]"},
        {"[1]\n```", "[1]"},
        {"Here:\n````json\n['```']\n````\nDone.", "['```']"},
        {"```json\n[1", ""},
        {"```python\n[1]\n```", ""},
        {"```json\n[1]\n```\nor\n```json\n[2]\n```", ""},
    };

    for (size_t i = 0; i < countof(cases); i++) {
        scoped_free char *text = spell(cases[i][0]);
        struct json value = calling_whole_json(text, strlen(text));
        scoped_free char *got = xmemdup(value.text ?: "", value.len);
        check_same(text, got, cases[i][1]);
    }
}

static void test_references_follow_the_schema(void)
{
    scoped_free char *schema =
        spell("{'$id':'x','properties':{'const':{'$ref':'#'},'$ref':{'const':{'$ref':'#'}},"
              "'b':{'anyOf':[{'$ref':'#/$defs/B'}]}},'$defs':{'B':{'$ref':'#/properties/const'}}}");
    scoped_buf struct buf tools = {0}, shown = {0};

    calling_put_tools(&tools, NULL, (struct json){0}, parsed(schema));
    json_minify(&shown, json_get(json_at(json_of(&tools), 0), "parameters"));
    check_same(schema, buf_str(&shown),
               "{'type':'object','properties':{'answer':{'properties':{'const':{'$ref':"
               "'#/properties/answer'},'$ref':{'const':{'$ref':'#'}},'b':{'anyOf':[{'$ref':"
               "'#/$defs/B'}]}}}},'required':['answer'],'$defs':{'B':{'$ref':"
               "'#/properties/answer/properties/const'}}}");
}

int main(void)
{
    test_every_spelling();
    for (size_t i = 0; i < countof(examples); i++)
        check_calls(examples[i][0], false, examples[i][1]);
    check_calls("<function=charge><parameter=cents>5</parameter>", true, BACK);
    test_words();
    test_quoted_values();
    test_fences();
    test_references_follow_the_schema();
    return failures != 0;
}
