/* Which rules may apply to a call, and what each needs to know. */
#include "server/policy/rules/rules.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "server/policy/exchange.h"
#include "server/policy/rules/request_fields.h"
#include "server/policy/rules/values.h"
#include "server/schema/schema.h"

#include <math.h>
#include <string.h>

#define MAX_VALUES 256
#define MAX_AMOUNT 1e300 /* Sums of these stay finite. */

struct selection {
    const struct ruled_call *call;
    const struct toolset *offered;
    struct request_fields request; /* For a host. */
    struct buf bypassed; /* Likewise: the tools and APIs whose address it has, as an array. */
    struct json server;  /* For a tool: today's API or MCP server, which a reload may change. */
    struct buf *out;
};

bool rule_next_item(struct json list, struct json *item)
{
    if (json_type(list) == JSON_ARRAY)
        return json_next(list, NULL, item);
    if (item->text || !json_present(list))
        return false;
    *item = list;
    return true;
}

void rules_digest_subject(struct json subject, char out[DIGEST_SIZE])
{
    *out = '\0';
    if (json_present(subject))
        sha256_hex(subject.text, subject.len, out);
}

static bool names_tool(struct json rule, struct json tool)
{
    scoped_free char *name = json_strdup(tool);

    rule_each (item, json_get(rule, "tool"))
        if (name && json_is(item, name))
            return true;
    return false;
}

static bool names_host(struct json rule, const struct request_fields *request)
{
    scoped_free char *pattern = json_strdup(json_get(rule, "path"));
    scoped_buf struct buf hosts = {0};

    json_open(&hosts, NULL, '[');
    rule_each (item, json_get(rule, "host"))
        json_put(&hosts, NULL, item);
    json_close(&hosts, ']');
    return hosts_allow(json_of(&hosts), &request->to, request->method) &&
           (!pattern || request_path_matches(request, pattern));
}

/* `doubt` says why the call's arguments cannot be relied on, if they cannot. */
static bool covers(const struct selection *selection, struct json rule, const char **doubt)
{
    const struct ruled_call *call = selection->call;

    if (!selection->request.fields.len)
        return names_tool(rule, call->target) || names_tool(rule, json_get(call->tool, "server")) ||
               names_tool(rule, selection->server);
    if (names_host(rule, &selection->request)) {
        *doubt = selection->request.doubt;
        return true;
    }
    *doubt = "the request goes round a tool that the rule covers, straight to its address";
    json_each (tool, json_of(&selection->bypassed))
        if (names_tool(rule, tool))
            return true;
    return false;
}

struct gathering {
    struct buf values;
    int count;
};

static bool gather(void *arg, struct json value)
{
    struct gathering *gathering = arg;

    if (json_type(value) == JSON_OBJECT) {
        json_each_member (key, member, value)
            if (values_at(member, "", gather, arg))
                return true;
    } else if (json_present(value)) {
        json_put(&gathering->values, NULL, value);
        gathering->count++;
    }
    return gathering->count > MAX_VALUES;
}

struct summing {
    double amount;
    int numbers, others;
};

static bool add_amount(void *arg, struct json value)
{
    struct summing *summing = arg;

    if (json_type(value) != JSON_NUMBER) {
        summing->others++;
        return false;
    }
    double amount = json_double(value, MAX_AMOUNT);
    summing->amount = fmin(summing->amount + (*value.text == '-' ? 0 : amount), MAX_AMOUNT);
    summing->numbers++;
    return false;
}

/* Returns why the rule applies whatever the sum is, or NULL. */
static const char *put_total(const struct selection *selection, const char *origin,
                             struct json rule, struct json arguments)
{
    const struct ruled_call *call = selection->call;
    struct json total = json_get(rule, "total");
    scoped_free char *name = json_strdup(json_get(rule, "name"));
    scoped_free char *of = json_strdup(json_get(total, "of"));
    scoped_free char *counter = xprintf("%s/%s/%s", origin, name, of ? of : "");
    int64_t window = json_int(json_get(total, "window_seconds"), 0);
    struct summing summing = {.amount = !of, .numbers = !of};
    char subject[DIGEST_SIZE];

    if (of)
        values_at(arguments, of, add_amount, &summing);
    rules_digest_subject(call->subject, subject);
    json_put_str(selection->out, "counter", counter);
    json_put_double(selection->out, "amount", summing.amount);
    json_put_int(selection->out, "since", window ? call->at - window * 1000 : 0);
    json_put_str(selection->out, "subject", subject);
    if (summing.others || !summing.numbers)
        return "the amount is absent, or is not a number";
    return !*subject && json_is(json_get(total, "per"), "subject") ? "the run has no subject"
                                                                   : NULL;
}

static void select_rule(const struct selection *selection, const char *origin, struct json rule)
{
    struct json arguments = selection->request.fields.len ? json_of(&selection->request.fields)
                                                          : selection->call->arguments;
    struct json when = json_get(rule, "when");
    struct buf *out = selection->out;
    const char *doubt = NULL;

    if (!covers(selection, rule, &doubt))
        return;
    scoped_free char *traced = json_strdup(json_get(json_get(rule, "unless_from"), "argument"));
    bool has_total = json_present(json_get(rule, "total"));
    /* A count of requests does not depend on what they hold. */
    if (doubt == selection->request.doubt && !json_present(when) && !traced &&
        !json_present(json_get(json_get(rule, "total"), "of")))
        doubt = NULL;
    int matches = doubt || !json_present(when) ? 1 : schema_matches(when, arguments);
    if (!matches)
        return;
    if (matches < 0)
        doubt = "the arguments are too large or too intricate to check";
    struct gathering gathering = {0};
    json_open(&gathering.values, NULL, '[');
    if (traced && !doubt && values_at(arguments, traced, gather, &gathering))
        doubt = "the argument has too many values to look for";
    json_close(&gathering.values, ']');
    scoped_buf struct buf values = gathering.values;
    if (traced && !doubt && !gathering.count)
        return;
    if (!out->len)
        json_open(out, NULL, '[');
    json_open(out, NULL, '{');
    json_put(out, "rule", rule);
    if (traced && !doubt)
        json_put(out, "values", json_of(&values));
    const char *uncounted = has_total ? put_total(selection, origin, rule, arguments) : NULL;
    if (doubt || uncounted)
        json_put_str(out, "doubt", doubt ? doubt : uncounted);
    json_close(out, '}');
}

static void find_bypassed(struct selection *selection)
{
    json_open(&selection->bypassed, NULL, '[');
    json_each_member (tool, address, selection->offered->addresses) {
        if (!request_goes_to(&selection->request, address))
            continue;
        json_put(&selection->bypassed, NULL, tool);
        json_put_optional(&selection->bypassed, NULL, json_get(address, "server"));
    }
    json_close(&selection->bypassed, ']');
}

void rules_select(struct buf *out, const struct rule_lists *lists, const struct toolset *offered,
                  const struct ruled_call *call)
{
    static const char *const origins[] = {"configuration", "project", "agent"};
    const struct json all[] = {lists->configuration, lists->project, lists->agent};
    struct selection selection = {call, offered, .out = out};
    enum tool_kind kind = tool_kind_of(call->tool);

    if ((kind != TOOL_KIND_OUTSIDE && kind != TOOL_KIND_CALLER) ||
        !(json_at(all[0], 0).text || json_at(all[1], 0).text || json_at(all[2], 0).text))
        return;
    if (request_fields_read(call->target, call->arguments, &selection.request)) {
        find_bypassed(&selection);
    } else if (kind == TOOL_KIND_OUTSIDE) {
        scoped_free char *name = json_strdup(call->target);
        selection.server = json_get(json_get(offered->addresses, name), "server");
    }
    for (size_t i = 0; i < countof(all); i++)
        json_each (rule, all[i])
            select_rule(&selection, origins[i], rule);
    if (out->len)
        json_close(out, ']');
    request_fields_free(&selection.request);
    buf_free(&selection.bypassed);
}

bool rule_checks_have(struct json checks, const char *member)
{
    json_each (check, checks)
        if (json_get(check, member).text)
            return true;
    return false;
}
