#include "server/agent/reply.h"

#include "base/mem.h"
#include "tests/unit/check.h"

#define PY(code) "```python\n" code "\n```\n"

struct example {
    const char *text;
    const char *code;
    const char *said;      /* Not checked if NULL. */
    const char *reasoning; /* Likewise. */
};

static const struct example reasoning[] = {
    {"<think>" PY("no()") "</think>Go.\n" PY("a"), "a", "Go.\n```python\na\n```",
     "```python\nno()\n```"},
    {"<THINKING>\n<code>\nno()\n</THINKING>\n<code>\na\n</code>", "a"},
    {"Hm. <reasoning>" PY("no()") "</reasoning> So:\n" PY("a"), "a"},
    {"[THINK]" PY("no()") "[/THINK]" PY("a"), "a"},
    {"<think>one</think>" PY("a") "<think>two" PY("no()") "</think>" PY("b"), "a\nb", NULL,
     "one\ntwo```python\nno()\n```"},
    {"<think>\n" PY("no()"), "", "(no reply)"},
    {PY("a") "<think>or\n" PY("no()"), "a"},
    {"Try\n" PY("no()") "No.\n</think>\n" PY("a"), "a", "```python\na\n```"},
    {PY("no()") "Observation: 3\nNo.</think>" PY("a"), "a"},
    {"```python\nno(\n</think>\n" PY("a"), "a"},
    {"```text\nhm\n</think>\n" PY("a"), "a"},
    {"<think>x</thinking>" PY("a"), "a"},
    {"<think></think>\n" PY("no()") "\n</think>\n" PY("a"), "a"},
    {"<think>x</think>\n" PY("a") "\n</think>\n", "a"},
    {"<longcat_think>" PY("no()") "</longcat_think>" PY("a"), "a"},
    {PY("no()") "<|/think|>" PY("a"), "a"},
    {"<thinking><reflection>x</reflection>" PY("no()") "</thinking>" PY("a"), "a"},
    {"<think>It ends at `</think>`." PY("no()") "</think>" PY("a"), "a"},
    {PY("a = '<think>x</think>'"), "a = '<think>x</think>'", NULL, ""},
    {PY("a = '''\n</think>\n<think>\n'''"), "a = '''\n</think>\n<think>\n'''"},
    {"I strip the <think> tag.\n" PY("a"), "a"},
    {"I strip the <think> tag.\n" PY("a = '</think>'"), "a = '</think>'"},
    {"I strip the <think> tag.\n" PY("a = '<think>x</think>y'"), "a = '<think>x</think>y'"},
    {PY("a") "That strips </think> tags and `</think>`.", "a"},
    {"<think>" PY("s = 'x</think>y'") PY("no()") "</think>" PY("a"), "a"},
};

#define ANALYSIS "<|channel|>analysis<|message|>"
#define NEXT "<|end|><|start|>assistant"
#define FINAL "<|channel|>final<|message|>"

static const struct example channels[] = {
    {ANALYSIS PY("no()") NEXT FINAL PY("a") "<|return|>", "a", "```python\na\n```",
     "```python\nno()\n```"},
    {"<|start|>assistant" ANALYSIS "x" NEXT ANALYSIS PY("no()") NEXT FINAL PY("a"), "a"},
    {ANALYSIS "```python\nno(" FINAL "```python\na<|return|>", "a"},
    {ANALYSIS "x</think>" PY("no()") "<|end|>" PY("a"), "a"},
    {ANALYSIS "It ends at `<|end|>`." PY("no()") NEXT FINAL PY("a"), "a"},
    {ANALYSIS PY("no()"), "", "(no reply)"},
    {"<|channel|>analysis\n" PY("no()") "<|channel|>final\n" PY("a"), "a"},
    {"<|channel|>commentary<|message|>" PY("no()") NEXT FINAL PY("a"), "a"},
    {"<|channel|>analysis to=python code<|message|>" PY("no()") "<|call|>", ""},
    {PY("no()") "No." NEXT FINAL PY("a"), "a", "```python\na\n```"},
    {FINAL PY("a") NEXT ANALYSIS PY("no()"), "a"},
    {"analysisTry\n" PY("no()") "No.assistantfinal" PY("a"), "a", "```python\na\n```"},
    {"analysisTry\n" PY("no()"), ""},
    {"analysis of it:\n" PY("a"), "a"},
    {"<|channel>thought\n" PY("no()") "<channel|>" PY("a"), "a"},
    {"thought\n" PY("no()") "<channel|>" PY("a"), "a"},
    {"◁think▷" PY("no()") "◁/think▷" PY("a"), "a"},
    {"<|START_THINKING|>" PY("no()") "<|END_THINKING|><|START_RESPONSE|>" PY("a"), "a"},
    {"<|begin_of_thought|>" PY("no()") "<|end_of_thought|><|begin_of_solution|>" PY("a"), "a"},
    {"<mm:think>" PY("no()") "</mm:think>" PY("a"), "a"},
    {"<details type=\"reasoning\" done=\"true\">" PY("no()") "</details>" PY("a"), "a"},
    {"Here is my thought process:\n" PY("no()") "Here is my response:\n" PY("a"), "a"},
    {"Here is my thought process:\n" PY("a"), "a"},
    {PY("no()") "[BEGIN FINAL RESPONSE]\n" PY("a") "[END FINAL RESPONSE]", "a"},
    {"```thinking\n" PY("no()") "```\n" PY("a"), "a", "```python\na\n```"},
    {PY("a") "<|end|>", "a"},
    {PY("a") "<|im_end|>\n<|im_start|>user\nMore." PY("no()"), "a", "```python\na\n```"},
    {PY("a = '" ANALYSIS "'"), "a = '" ANALYSIS "'"},
    {"It ends at <|im_end|>, or `<|eot_id|>`.\n" PY("a"), "a"},
};

static const struct example fences[] = {
    {"~~~python\na\n~~~", "a"},
    {"~~~~ py\na = ~~~b\n~~~~\nDone.", "a = ~~~b"},
    {"`````python\na\n`````\nDone.", "a"},
    {"````python\na\n```\nDone.", "a"},
    {"``` Python3  \na\n```  \n", "a"},
    {"```python3.11\na\n```", "a"},
    {"```PY title=\"x.py\"\na\n```", "a"},
    {"```{python}\na\n```", "a"},
    {"```{.python .numberLines}\na\n```", "a"},
    {"```python:main.py\na\n```", "a"},
    {"```python main.py\na\n```", "a"},
    {"```python a = 1\nb\n```", "a = 1\nb"},
    {"```python a(1)```", "a(1)"},
    {"Here: ```py a(1)``` and that is all.", "a(1)"},
    {"```a(1)```", "a(1)"},
    {"```import os\na\n```", "import os\na"},
    {"Now I run ```python\na\n```", "a"},
    {"Code: ```\na\n```", "a"},
    {"I use ```python fences, closed by ```\n" PY("a"), "a"},
    {"```python\na(1)```\nDone.", "a(1)"},
    {"```python\na(1) # one```\nDone.", "a(1) # one"},
    {"```python\na\n```Done", "a"},
    {"```python\na\n``````python\nb\n```", "a\nb"},
    {"1. Run:\n   ```python\n   if a:\n       b = '''\n   x'''\n   ```\n",
     "if a:\n    b = '''\nx'''"},
    {"- ```python\n  a\n  b\n  ```", "a\nb"},
    {"\t```python\n\tif a:\n\t\tb\n\t```", "if a:\n\tb"},
    {"  ```python\nif a:\n  b\n  ```", "if a:\n  b"},
    {PY("# c\n  a = '''\n  x'''\n  b"), "# c\na = '''\n  x'''\nb"},
    {"```\na\n```", "a"},
    {"```\nit's output\n```\n" PY("a") "```\n3\n```", "a"},
    {"```pycon\n>>> if a:\n...     b\n...\nit's 3\n>>> c\n```", "if a:\n    b\n\nc"},
    {PY("a") "Then\n" PY("b") "<code>\nc\n</code>", "a\nb\nc"},
    {"```yaml\na: 'x\n```\nand\n```text\n<code>\nno()\n</code>\n```\n" PY("a"), "a"},
    {PY("a") "```json\n{}\n```\n" PY("b"), "a\nb"},
    {"```bash ls```\n" PY("a"), "a"},
    {"```bash\nls\n" PY("a"), "a"},
    {"````text\n" PY("no()") "````\n" PY("a"), "a"},
    {"~~~text\n" PY("no()") "~~~\n" PY("a"), "a"},
    {"```markdown\n" PY("no()") "```\n" PY("a"), "a"},
    {"```pytest\nno()\n```", ""},
    {"x\r\n```python\r\na = '''\r\n'''\r\n```\r\n", "a = '''\n'''"},
    {"x\r```python\ra\rb\r```\r", "a\nb"},
    {"\xEF\xBB\xBF```\na\n```", "a"},
};

static const struct example tags[] = {
    {"<code>a(1)</code>", "a(1)"},
    {"<code>a('</code>')</code>", "a('</code>')"},
    {"<code>a(1)</code><end_code>", "a(1)"},
    {"Go. <code>a = 1\nb</code> Done.", "a = 1\nb"},
    {"Thought: easy. <code>a(1)</code>", "a(1)"},
    {"<pre><CODE class=\"python\">\na\n</CODE></pre>", "a"},
    {"<code>\n```python\na\n```\n</code>", "a"},
    {"<code>```\na\n```</code>\n" PY("b"), "a\nb"},
    {"```python\n<code>\na\n</code>\n```", "a"},
    {"Use <code>no()</code> here, or <code>x</code>\n" PY("a"), "a"},
    {"I could call <code>no()</code>\n" PY("a"), "a"},
    {"<code>no()</code> would fail.\n" PY("a"), "a"},
    {"I will call <code>no()</code>.", ""},
    {"It goes in a <code> tag, `<code>`:\n<code>\na\n</code>", "a"},
    {"It goes between <code> and </code>.\n<code>\na\n</code>", "a"},
    {"```py\na\n```<end_code>", "a"},
    {"```py\na\n<end_code>\nDone.", "a"},
};

static const struct example damage[] = {
    {"```python\na", "a"},
    {"<code>\na\n", "a"},
    {"```python\na\n``", "a"},
    {"```python\na\n`\n", "a"},
    {"```python\na(1)``", "a(1)"},
    {"```python\na\n'''", "a"},
    {"~~~python\na\n~~", "a"},
    {"<code>\na\n</code", "a"},
    {"<code>\na(1)</co \n", "a(1)"},
    {"<code>\na\n</", "a"},
    {"<code>\na\n<", "a"},
    {"<code>\na(1)<", "a(1)"},
    {"<code>\na\n<end_co", "a"},
    {"<code>\na\n<code>", "a"},
    {"<code>\na\n```\nDone.", "a"},
    {"```python\na\n</code>\nDone.", "a"},
    {"```python\na\n```python\nb\n```", "a\nb"},
    {"```python\na\nThought: more.\n" PY("b"), "a\nb"},
    {"<code>\nb = (1\n<code\n)\n</code>", "b = (1\n<code\n)"},
};

static const struct example literals[] = {
    {PY("a = '```'\nb = \"\"\"\n```python\nno()\n```\n\"\"\""),
     "a = '```'\nb = \"\"\"\n```python\nno()\n```\n\"\"\""},
    {PY("a = '\\'```' # it's ```\nb"), "a = '\\'```' # it's ```\nb"},
    {PY("a = 'x\\\n```'"), "a = 'x\\\n```'"},
    {PY("# ```python\n# Observation: 3\n# '''\na") PY("b = ''''''"),
     "# ```python\n# Observation: 3\n# '''\na\nb = ''''''"},
    {"<code>\na = '''\n</code>\nObservation: 3\n''' # </code>\n</code>",
     "a = '''\n</code>\nObservation: 3\n''' # </code>"},
    {"```python\na = '''\n```\n'''", "a = '''\n```\n'''"},
    {PY("a = 'oops") "It's done.", "a = 'oops"},
    {PY("a = '''oops") "Done.", "a = '''oops"},
    {PY("Result: int = 3\noutput: list = []") PY("b"), "Result: int = 3\noutput: list = []\nb"},
    {"```python\nResult: int = 3\nb", "Result: int = 3\nb"},
    {PY("a = \"k=1\\nm=2\" + r'c:\\new'"), "a = \"k=1\\nm=2\" + r'c:\\new'"},
};

static const struct example others[] = {
    {"", "", "(no reply)"},
    {" \r\n", "", "(no reply)"},
    {"It is 3.", "", "It is 3."},
    {"```python\n```", ""},
    {"final_answer({\n'a': 1})\n", "final_answer({\n'a': 1})"},
    {"<think>x</think>`final_answer(3)`", "final_answer(3)"},
    {"I will call final_answer(3)", ""},
    {"Observation: that failed.\n" PY("a"), "a"},
    {PY("a") "Observations like this help.\nOutput:\n" PY("b"), "a\nb"},
    {"```python\na\nObservation: 3\n" PY("no()"), "a", "```python\na"},
    {"```python\na\nObservation:\n```\n3\n```\n" PY("no()"), "a"},
    {"```python\na\n```Observation: 3\n" PY("no()"), "a"},
    {"<code>a(1)</code> Observation: 3\n" PY("no()"), "a(1)"},
    {PY("a") "Observation: 3\n<think>x</think>" PY("no()"), "a"},
};

static void check_examples(const struct example *examples, size_t count)
{
    int failures = 0;
    for (const struct example *example = examples; example < examples + count; example++) {
        scoped_reply struct reply reply = {0};
        reply_parse(example->text, strlen(example->text), false, &reply);
        if (strcmp(buf_str(&reply.code), example->code) != 0) {
            fprintf(stderr, "reply:\n%s\ngave:\n%s\n\n", example->text, buf_str(&reply.code));
            failures++;
        }
        if (example->said)
            CHECK_STR(buf_str(&reply.said), example->said);
        if (example->reasoning)
            CHECK_STR(buf_str(&reply.reasoning), example->reasoning);
    }
    CHECK(failures == 0);
}

static void check_code(const char *text, bool cut_short, const char *code)
{
    scoped_reply struct reply reply = {0};
    reply_parse(text, strlen(text), cut_short, &reply);
    CHECK_STR(buf_str(&reply.code), code);
}

static void test_invented_observations(void)
{
    static const char *const spellings[] = {
        "Observation: 3",
        "observation:\n3",
        "**Observation:** 3",
        "**Observation**: 3",
        "**Observation**\n3",
        "### Observation\n3",
        "Observation 1: 3",
        "[Observation]\n3",
        "Observation (step 1): 3",
        "<observation>3</observation>",
        "<tool_response>\n3",
        "Output:\n```\n3\n```",
        "Output: 3",
        "```output\n3\n```",
        "Execution logs:\n3",
        "Last value:\n3",
        "```text\nObservation: 3\n```",
        "- Result: 3",
    };
    for (size_t i = 0; i < countof(spellings); i++) {
        scoped_free char *text = xprintf(PY("a") "\n%s\n" PY("no()"), spellings[i]);
        check_examples(&(struct example){text, "a", "```python\na\n```"}, 1);
    }
}

static void test_cut_short(void)
{
    check_code("```python\na = 1", true, "");
    check_code(PY("a") "```python\nb", true, "");
    check_code(PY("a") "```python\n", true, "");
    check_code("```python\na = '''\n```\nb", true, "");
    check_code("```python\nif a <", true, "");
    check_code("```python\nResult: int = 3\nb", true, "");
    check_code("final_answer(f(1)", true, "");
    check_code(PY("a") "This will", true, "a");
    check_code(PY("a") "```\nit prin", true, "a");
    check_code(PY("a") "Observation: 3\n```python\nb", true, "a");
    check_code("<code>\na\n</cod", true, "a");
}

#define PICK(seed, choices) ((choices)[draw(seed, countof(choices))])

/* Whatever its strings and comments hold, and however it is wrapped, code comes back unchanged. */
static void test_round_trip(void)
{
    static const char *const lines[] = {
        "a = 1",
        "if a < b:\n    c = ~a",
        "s = '```'",
        "s = \"</code>\"",
        "# it's ```",
        "s = '''\n```\n```python\n'''",
        "s = \"\"\"\nObservation: '\n</think>\n~~~\"\"\"",
        "# <think>",
        "s = '\\\\' + '#' + \"\\\"\"",
        "result: int = 3",
    };
    static const char *const wrappers[][2] = {
        {"```python\n", "\n```\n"},
        {"~~~~py\n", "\n~~~~"},
        {"<code>\n", "\n</code>"},
        {"```\n", "\n```"},
        {"<code>\n```py\n", "\n```\n</code>"},
    };
    static const char *const before[] = {"", "It's easy.\n", "<think>" PY("no()") "</think>",
                                         "```sh\nls\n```\n"};
    static const char *const after[] = {"", "\nThat's it.", "\nObservation: 1\n" PY("no()")};
    uint64_t seed = 1;

    for (int round = 0; round < 5000; round++) {
        scoped_buf struct buf code = {0};
        scoped_buf struct buf rendered = {0};
        for (uint32_t count = 1 + draw(&seed, 5); count > 0; count--)
            buf_printf(&code, "%s%s", code.len ? "\n" : "", PICK(&seed, lines));
        const char *const *wrapper = PICK(&seed, wrappers);
        const char *start = PICK(&seed, before);
        scoped_free char *text =
            xprintf("%s%s%s%s%s", start, wrapper[0], code.data, wrapper[1], PICK(&seed, after));
        check_code(text, false, code.data);
        reply_render_code(&rendered, code.data, code.len);
        check_code(rendered.data, false, code.data);
    }
}

static const char *const pieces[] = {
    "```",    "`",      "~~~",     "python",   "text",     "md",
    "\n",     "\r",     " ",       "'",        "\"\"\"",   "\\",
    "#",      "<code>", "</code>", "<think>",  "</think>", "</reasoning>",
    ANALYSIS, FINAL,    "<|end|>", "thinking", "{\"a\":",  "Observation:",
    "Output", "a(",     ")",       ">>> ",     "<",        "- ",
    ".",      "[",      "\xFF",    "",
};

static void check_invariants(const struct buf *text, bool cut_short)
{
    scoped_reply struct reply reply = {0};
    reply_parse(buf_str(text), text->len, cut_short, &reply);
    CHECK(reply.said.len > 0 && strlen(reply.said.data) == reply.said.len);
    CHECK(strlen(buf_str(&reply.code)) == reply.code.len && !strchr(buf_str(&reply.code), '\r'));
    CHECK(reply.code.len <= 4 * text->len);
}

static void add_pieces(struct buf *text, uint64_t *seed, uint32_t count)
{
    while (count-- > 0) {
        const char *piece = PICK(seed, pieces);
        buf_add(text, piece, *piece ? strlen(piece) : 1); /* The empty one stands for a NUL. */
    }
}

static void test_noise(void)
{
    uint64_t seed = 2;
    for (int round = 0; round < 20000; round++) {
        scoped_buf struct buf text = {0};
        add_pieces(&text, &seed, draw(&seed, 30));
        check_invariants(&text, round % 2);
    }
}

int main(void)
{
    check_examples(reasoning, countof(reasoning));
    check_examples(channels, countof(channels));
    check_examples(fences, countof(fences));
    check_examples(tags, countof(tags));
    check_examples(damage, countof(damage));
    check_examples(literals, countof(literals));
    check_examples(others, countof(others));
    test_invented_observations();
    test_cut_short();
    test_round_trip();
    test_noise();
    return 0;
}
