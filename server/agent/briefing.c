#include "server/agent/briefing.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "server/agent/calls/calling.h"
#include "server/agent/signature.h"
#include "server/agent/template.h"
#include "server/agent/tool_index.h"

static char *own_template(struct json agent, const char *name)
{
    return json_strdup(json_get(json_get(agent, "prompts"), name));
}

static void list_tools(struct buf *out, struct json agent, struct json tools)
{
    scoped_buf struct buf callable = {0};

    if (json_is(json_get(agent, "style"), "code")) {
        json_each (tool, tools)
            if (!tool_is_deferred(tool))
                signature_write(out, tool);
        return;
    }
    calling_put_tools(&callable, NULL, tools, json_get(agent, "answer_schema"));
    json_each (tool, json_of(&callable)) {
        json_minify(out, tool);
        buf_putc(out, '\n');
    }
}

static void usual_system(struct buf *out, struct json agent, struct json tools, struct json runtime,
                         bool native)
{
    scoped_free char *instructions = json_strdup(json_get(agent, "instructions"));
    scoped_free char *steps = xprintf("%d", (int)json_int(json_get(agent, "max_steps"), 0));
    scoped_buf struct buf text = {0};

    if (json_is(json_get(agent, "style"), "tool_calling")) {
        template_fill(out, PROMPT("calling"), SLOTS("{max_steps}", steps));
        list_tools(&text, agent, tools);
        if (!native)
            template_fill(out, PROMPT("calling_as_text"), SLOTS("{tools}", buf_str(&text)));
        if (instructions && *instructions)
            template_fill(out, PROMPT("instructions"), SLOTS("{instructions}", instructions));
        return;
    }
    prompt_system(out, agent, tools, runtime);
    json_minify(&text, json_get(agent, "answer_schema"));
    if (json_present(json_get(agent, "answer_schema")))
        template_fill(out, PROMPT("answer_schema"), SLOTS("{schema}", text.data));
    if (json_true(json_get(agent, "vision")))
        buf_puts(out, PROMPT("vision"));
    if (json_true(json_get(agent, "structured_replies")))
        buf_puts(out, PROMPT("structured"));
}

void briefing_system(struct buf *out, struct json agent, struct json tools, struct json runtime,
                     bool native)
{
    scoped_free char *own = own_template(agent, "system");
    scoped_free char *instructions = json_strdup(json_get(agent, "instructions"));
    scoped_buf struct buf usual = {0};
    scoped_buf struct buf listed = {0};

    usual_system(own ? &usual : out, agent, tools, runtime, native);
    if (!own)
        return;
    list_tools(&listed, agent, tools);
    template_fill(out, own,
                  SLOTS("{default}", buf_str(&usual), "{tools}", buf_str(&listed), "{instructions}",
                        instructions ? instructions : ""));
}

void briefing_task(struct buf *out, struct json agent, struct json task, struct json variables)
{
    scoped_free char *own = own_template(agent, "task");
    scoped_buf struct buf usual = {0};

    prompt_task(&usual, task, variables);
    template_fill(out, own ? own : "{task}", SLOTS("{task}", buf_str(&usual)));
}

void briefing_ask_plan(struct buf *out, struct json agent)
{
    scoped_free char *own = own_template(agent, "planning");

    buf_puts(out, own ? own : PROMPT("planning"));
}

void briefing_plan(struct buf *out, const char *plan)
{
    template_fill(out, PROMPT("plan"), SLOTS("{plan}", plan));
}

void briefing_ask_best_effort(struct buf *out, struct json agent)
{
    scoped_free char *own = own_template(agent, "best_effort");

    buf_puts(out, own ? own : PROMPT("best_effort"));
}

void briefing_dropped(struct buf *out, int last)
{
    scoped_free char *number = xprintf("%d", last);

    template_fill(out, PROMPT("dropped"), SLOTS("{last}", number));
}

void briefing_answer(struct buf *out, const char *problem)
{
    if (problem)
        template_fill(out, PROMPT("answer_refused"), SLOTS("{problem}", problem));
    else
        buf_puts(out, PROMPT("answer_delivered"));
}

void briefing_answer_held(struct buf *out)
{
    buf_puts(out, PROMPT("answer_held"));
}

void briefing_message(struct buf *out, struct json text)
{
    scoped_free char *said = json_strdup(text);

    template_fill(out, PROMPT("message"), SLOTS("{text}", said));
}

/* What to say of a call that has no result of its own. */
static char *common_result(struct json outcome, const char *verdict)
{
    struct json error = json_get(outcome, "error");
    scoped_free char *message = json_strdup(json_get(error, "message"));

    if (verdict)
        return xstrdup(verdict);
    if (json_is(json_get(error, "code"), "no_code"))
        return xstrdup(PROMPT("no_call"));
    return message ? xprintf("Error: %s", message) : xstrdup("Done.");
}

void briefing_results(struct buf *text, struct buf *results, struct json calls,
                      const struct observation *observation)
{
    const char *verdict = observation->verdict;
    struct json outcome = observation->outcome, result = {0};
    struct json list = json_get(outcome, verdict ? "call_results" : "result");
    if (observation->recorded_results.text)
        list = observation->recorded_results;
    scoped_free char *common = common_result(outcome, verdict);
    scoped_buf struct buf notes = {0};
    size_t left = json_count(calls);
    bool more = true;

    prompt_notes(&notes, observation);
    if (observation->steps_left == 1)
        buf_puts(&notes, PROMPT("last_call"));
    buf_puts(text, left ? "" : common);
    json_open(results, NULL, '[');
    json_each (call, calls) {
        more = more && json_next(list, NULL, &result);
        scoped_free char *name = json_strdup(json_get(call, "name"));
        scoped_free char *own = more ? json_strdup(result) : NULL;
        bool noted = --left == 0 && notes.len;
        scoped_free char *said =
            xprintf("%s%s%s", own ? own : common, noted ? "\n" : "", noted ? notes.data : "");
        buf_printf(text, "Result of %s: %s\n", name ? name : "", own ? own : common);
        json_put_str(results, NULL, said);
    }
    json_close(results, ']');
    buf_add(text, notes.data, notes.len);
}
