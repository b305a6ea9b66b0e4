/* From complete checks to what becomes of the call, and the words for it. */
#include "server/policy/rules/rules.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "base/text.h"

#include <inttypes.h>
#include <stdio.h>

#define MAX_SHOWN 300

static bool is_spared(struct json check)
{
    return json_get(check, "values").text && !json_get(check, "unseen").text;
}

/* To 15 digits, so that 0.1 and 0.2 do not pass 0.3. */
static double new_total(struct json check)
{
    char text[32];

    snprintf(text, sizeof(text), "%.15g",
             json_double(json_get(check, "sum"), 0) + json_double(json_get(check, "amount"), 0));
    return strtod(text, NULL);
}

static enum rule_action action_of(struct json check)
{
    struct json rule = json_get(check, "rule");
    struct json over = json_get(json_get(rule, "total"), "over");

    if (is_spared(check) ||
        (over.text && !json_get(check, "doubt").text && new_total(check) <= json_double(over, 0)))
        return RULE_ALLOW;
    return json_is(json_get(rule, "action"), "ask") ? RULE_ASK : RULE_DENY;
}

static void add_short(struct buf *out, struct json value)
{
    scoped_buf struct buf text = {0};

    json_minify(&text, value);
    text_shorten(out, buf_str(&text), text.len, MAX_SHOWN);
}

static void explain_source(struct buf *out, struct json check, bool for_reviewer)
{
    struct json unless = json_get(json_get(check, "rule"), "unless_from");
    const char *separator = " does not come from: ";

    buf_puts(out, "the value of ");
    json_decode(json_get(unless, "argument"), out);
    if (for_reviewer) {
        buf_puts(out, ", ");
        add_short(out, json_get(check, "unseen"));
        buf_putc(out, ',');
    }
    rule_each (source, json_get(unless, "sources")) {
        buf_puts(out, separator);
        json_decode(source, out);
        separator = ", ";
    }
}

static void explain_total(struct buf *out, struct json check, bool for_reviewer)
{
    struct json total = json_get(json_get(check, "rule"), "total"), of = json_get(total, "of");
    int64_t window = json_int(json_get(total, "window_seconds"), 0);

    buf_puts(out, json_present(of) ? "the total of " : "the number of calls");
    json_decode(of, out);
    buf_puts(out, " for this ");
    json_decode(json_get(total, "per"), out);
    if (window)
        buf_printf(out, " in %" PRId64 " seconds", window);
    buf_puts(out, " would be ");
    if (for_reviewer)
        buf_printf(out, "%.15g, which is ", new_total(check));
    buf_printf(out, "over %.15g", json_double(json_get(total, "over"), 0));
}

static void explain(struct buf *out, struct json check, enum rule_action action)
{
    struct json rule = json_get(check, "rule"), doubt = json_get(check, "doubt");
    bool asks = action == RULE_ASK;

    buf_puts(out, out->len ? "\nThe rule \"" : "The rule \"");
    json_decode(json_get(rule, "name"), out);
    buf_puts(out, asks ? "\" asks for approval: " : "\" denied this call: ");
    size_t start = out->len;
    json_decode(doubt, out);
    if (!doubt.text && json_present(json_get(rule, "when"))) {
        buf_puts(out, "the arguments match ");
        add_short(out, json_get(rule, "when"));
    }
    if (json_get(check, "unseen").text) {
        buf_puts(out, out->len > start ? "; and " : "");
        explain_source(out, check, asks);
    }
    if (!doubt.text && json_get(check, "counter").text) {
        buf_puts(out, out->len > start ? "; and " : "");
        explain_total(out, check, asks);
    }
    buf_puts(out, out->len > start ? "." : "it covers every such call.");
    buf_puts(out, json_present(json_get(rule, "description")) ? " " : "");
    json_decode(json_get(rule, "description"), out);
}

static void put_amounts(struct buf *out, struct json checks)
{
    scoped_map struct map seen = {0};

    json_each (check, checks) {
        scoped_free char *counter = json_strdup(json_get(check, "counter"));
        if (!counter || is_spared(check) || map_count_up(&seen, counter) > 1)
            continue;
        if (!out->len)
            json_open(out, NULL, '{');
        json_put(out, counter, json_get(check, "amount"));
    }
    if (out->len)
        json_close(out, '}');
}

void rules_judge(struct json checks, struct verdict *verdict)
{
    json_each (check, checks) {
        enum rule_action action = action_of(check);
        verdict->action = action > verdict->action ? action : verdict->action;
    }
    put_amounts(&verdict->amounts, checks);
    if (verdict->action == RULE_ALLOW)
        return;
    json_open(&verdict->rules, NULL, '[');
    json_each (check, checks) {
        if (action_of(check) != verdict->action)
            continue;
        json_put(&verdict->rules, NULL, json_get(json_get(check, "rule"), "name"));
        explain(&verdict->message, check, verdict->action);
    }
    json_close(&verdict->rules, ']');
}

void verdict_free(struct verdict *verdict)
{
    buf_free(&verdict->rules);
    buf_free(&verdict->message);
    buf_free(&verdict->amounts);
}
