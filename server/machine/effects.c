#include "server/agent/tool_index.h"
#include "server/machine/internal.h"

#include "base/mem.h"
#include "server/policy/exchange.h"
#include "server/schema/schema.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define MAX_READS_IN_FLIGHT 64

struct open_call *effects_open(struct machine *machine, struct call *call)
{
    struct open_call *open = xalloc(sizeof(*open));

    open->call = call;
    open->kind = tool_kind_of(broker_tool(machine, call->target));
    TAILQ_INSERT_TAIL(&machine->open_calls, open, link);
    machine->open_count++;
    return open;
}

static void close_call(struct machine *machine, struct open_call *open)
{
    TAILQ_REMOVE(&machine->open_calls, open, link);
    machine->open_count--;
    free(open);
}

struct open_call *effects_find(const struct machine *machine, const struct call *call)
{
    struct open_call *open;

    TAILQ_FOREACH (open, &machine->open_calls, link)
        if (open->call == call)
            return open;
    return NULL;
}

bool effects_in_flight(const struct machine *machine)
{
    const struct open_call *open;

    TAILQ_FOREACH (open, &machine->open_calls, link)
        if (open->in_flight)
            return true;
    return false;
}

void effects_free(struct machine *machine)
{
    for (struct open_call *open = TAILQ_FIRST(&machine->open_calls), *next; open; open = next) {
        next = TAILQ_NEXT(open, link);
        free(open);
    }
}

static void stop_read(struct machine *machine, struct open_call *open)
{
    if (open->in_flight && !open->call->write) {
        machine_queue_stop(machine, COMMAND_CALL_STOP, open->call);
        open->in_flight = false;
    }
}

void effects_stop_reads(struct machine *machine)
{
    struct open_call *open;

    TAILQ_FOREACH (open, &machine->open_calls, link)
        stop_read(machine, open);
}

static struct json todays_tool(const struct machine *machine, const struct open_call *open)
{
    scoped_free char *name = json_strdup(open->call->target);

    return open->kind == TOOL_KIND_OUTSIDE
               ? json_get(catalog_toolset(machine->parts.catalog)->tools, name)
               : broker_tool(machine, open->call->target);
}

struct write_settings effects_settings(const struct machine *machine, const struct open_call *open)
{
    const struct call *call = open->call;

    if (exchange_is_target(call->target))
        return write_settings_of_host(call->target, call->arguments, machine->policy.allow_hosts,
                                      machine->parts.catalog->ceiling.allow_hosts);
    return write_settings_of_tool(broker_tool(machine, call->target), todays_tool(machine, open));
}

const struct identity *effects_identity(const struct machine *machine, struct open_call *open)
{
    const struct call *call = open->call;

    if (!*open->identity.place) {
        scoped_free char *name = json_strdup(call->target);
        struct json bound = json_get(json_get(machine->record->agent, "bind"), name);
        /* Any key can name a tool of its own, and so must not meet a configured tool's records. */
        scoped_buf struct buf as_caller = {0};
        if (open->kind == TOOL_KIND_CALLER) {
            json_open(&as_caller, NULL, '[');
            json_put_str(&as_caller, NULL, "caller");
            json_put(&as_caller, NULL, bound);
            json_close(&as_caller, ']');
            bound = json_of(&as_caller);
        }
        open->identity = identity_of(call->target, call->arguments, bound,
                                     effects_settings(machine, open).identity);
        identity_add_subject(&open->identity, machine->record->subject);
    }
    return &open->identity;
}

void effects_finish(struct machine *machine, struct open_call *open,
                    struct EVENT_CALL_FINISHED_fields fields)
{
    const struct call *call = open->call;
    scoped_buf struct buf identity = {0}, waited = {0};

    fields.step = call->step->number;
    fields.call = call->number;
    if (!fields.rules.text)
        fields.rules = call->rules;
    if (!fields.source.str)
        fields.source.str = "live";
    if (!fields.effect_id.str && *call->effect_id) {
        fields.effect_id.str = call->effect_id;
        fields.family.json = call->effect_family;
    }
    /* A fork goes on with a wait that was cut short. */
    if (call->wait_until && !fields.waited.text) {
        buf_printf(&waited, "{\"until\":%" PRId64 "}", call->wait_until);
        fields.waited = json_of(&waited);
    }
    if (call->write) {
        identity_write(&identity, effects_identity(machine, open));
        fields.identity = json_of(&identity);
    } else {
        fields.outcome.str = NULL;
    }
    struct buf data = EVENT_CALL_FINISHED_open(&fields);
    machine_emit(machine, EVENT_CALL_FINISHED, &data);
}

/* Whatever has left may have taken place, unless its reply says otherwise. */
void effects_conclude(struct machine *machine, struct open_call *open, enum call_status status,
                      const char *code, const char *message)
{
    effects_finish(machine, open,
                   (struct EVENT_CALL_FINISHED_fields){
                       .status.str = call_status_names[status],
                       .outcome.str = *open->call->effect_id ? "unknown" : "refused",
                       .error = {code, message}});
}

void effects_conclude_like(struct machine *machine, struct open_call *open,
                           const struct call *other)
{
    effects_finish(
        machine, open,
        (struct EVENT_CALL_FINISHED_fields){.status.str = call_status_names[other->status],
                                            .outcome.str = "refused",
                                            .error.json = json_get(other->outcome, "error")});
}

void effects_start(struct machine *machine, struct open_call *open, const char *effect_id,
                   struct json arguments)
{
    struct machine_command *command = machine_queue_command(machine, COMMAND_CALL_START, NULL);

    open->in_flight = true;
    command->call = open->call;
    snprintf(command->effect_id, sizeof(command->effect_id), "%s", effect_id);
    json_put_optional(&command->data, NULL, arguments);
}

int effects_check_exchange(const struct machine *machine, const struct call *call,
                           struct json arguments, struct error *err)
{
    const struct exchange_grants grants = {
        .hosts = machine->policy.allow_hosts,
        .ceiling = machine->parts.catalog->ceiling.allow_hosts,
        .secrets = json_get(machine->record->agent, "secrets"),
        .vault = machine->parts.catalog->secrets,
    };

    return exchange_check(call->target, arguments, call->write, &grants, err);
}

static int check_today(const struct machine *machine, const struct call *call, const char *name,
                       struct json pinned, struct json today, struct error *err)
{
    const struct catalog *catalog = machine->parts.catalog;
    struct json servers = catalog_toolset(catalog)->servers;
    scoped_free char *server = json_strdup(json_get(pinned, "server"));
    scoped_free char *fault =
        server ? json_strdup(json_get(json_get(servers, server), "error")) : NULL;
    scoped_free char *host = json_strdup(json_get(today, "host"));
    struct json todays_server = json_get(today, "server");
    struct host_port to;

    if (fault)
        return error_set(
            err, ERR_FORBIDDEN, "tool_unavailable",
            "The MCP server %s failed when Reprise started, and is being tried again: %s", server,
            fault);
    /* A Python tool runs in the sandbox, so only a forged call names one. */
    if (!today.text || (!call->write && !json_is(json_get(today, "effect"), "read")) ||
        json_is(json_get(today, "type"), "python") ||
        (server && todays_server.text && !json_is(todays_server, server)))
        return error_set(err, ERR_FORBIDDEN, "tool_unavailable",
                         "The tool %s is no longer configured as it was when the run began", name);
    if (host && !(host_port_parse(host, strlen(host), &to) &&
                  hosts_allow(machine->policy.allow_hosts, &to, "GET") &&
                  hosts_allow(catalog->ceiling.allow_hosts, &to, "GET")))
        return error_set(err, ERR_FORBIDDEN, "host_not_allowed",
                         "%s() needs %s in the allow_hosts of the run and of the ceiling", name,
                         host);
    return 0;
}

int effects_check_grant(struct machine *machine, struct open_call *open, struct error *err)
{
    const struct call *call = open->call;
    scoped_free char *name = json_strdup(call->target);
    struct json pinned = broker_tool(machine, call->target);
    struct json today = todays_tool(machine, open);

    if (open->granted)
        return 0;
    if (exchange_is_target(call->target)) {
        open->granted = effects_check_exchange(machine, call, call->arguments, err) == 0;
        return open->granted ? 0 : -1;
    }
    if (!pinned.text)
        return error_set(err, ERR_FORBIDDEN, "tool_not_granted", "This run may not call %s", name);
    if (check_today(machine, call, name, pinned, today, err) < 0)
        return -1;
    /* Today's schema: it is what the tool now expects, and an imported run's is not trusted. */
    if (schema_validate(json_get(today, "parameters"), call->arguments, err) < 0)
        return error_set(err, err->kind, err->code, "%s(): %s", name, err->message);
    open->granted = true;
    open->needs_approval =
        json_true(json_get(pinned, "approval")) || json_true(json_get(today, "approval"));
    return 0;
}

const struct catalog *machine_catalog(const struct machine *machine)
{
    return machine->parts.catalog;
}

void machine_set_catalog(struct machine *machine, const struct catalog *catalog)
{
    struct open_call *open;

    machine->parts.catalog = catalog;
    TAILQ_FOREACH (open, &machine->open_calls, link)
        open->granted = false;
}

int machine_check_send(struct machine *machine, const struct call *call, struct json arguments,
                       struct error *err)
{
    struct open_call *open = effects_find(machine, call);

    if (!open || open->granted)
        return 0;
    return exchange_is_target(call->target) ? effects_check_exchange(machine, call, arguments, err)
                                            : effects_check_grant(machine, open, err);
}

/* The caller's tool has run. */
static void take_reply(struct machine *machine, struct open_call *open)
{
    const struct call *call = open->call;
    bool raised = decision_is(call->decision, "raise");
    bool in_doubt = call->resent || effects_settings(machine, open).errors_in_doubt;
    scoped_free char *id =
        call->write && !*call->effect_id ? guard_new_effect_id(machine, open) : NULL;
    scoped_free char *message = json_strdup(json_get(call->decision, "error"));

    effects_finish(
        machine, open,
        (struct EVENT_CALL_FINISHED_fields){
            .effect_id.str = id,
            .status.str = raised ? "failed" : "succeeded",
            .outcome.str = !raised    ? "done"
                           : in_doubt ? "unknown"
                                      : "refused",
            .result = raised ? (struct json){0} : json_or_null(json_get(call->decision, "answer")),
            .error = {raised ? "tool_error" : NULL, message}});
}

/* Acts on a decision that needs nothing of the ledger. Returns whether there was one. */
static bool take_decision(struct machine *machine, struct open_call *open)
{
    const struct call *call = open->call;

    if (decision_is(call->decision, "answer") || decision_is(call->decision, "raise")) {
        take_reply(machine, open);
    } else if (decision_is(call->decision, "unknown")) {
        scoped_free char *message = json_strdup(json_get(call->decision, "error"));
        effects_conclude(machine, open, CALL_UNKNOWN, "tool_error", message);
    } else if (decision_is(call->decision, "reject") &&
               json_is(json_get(call->wait, "reason"), "credential")) {
        scoped_free char *cause = json_strdup(json_get(call->wait, "message"));
        scoped_free char *message = xprintf("%s No other was supplied.", cause ?: "");
        effects_conclude(machine, open, CALL_REJECTED, "credential_missing", message);
    } else if (decision_is(call->decision, "reject")) {
        scoped_free char *message = decision_rejection(call->decision, "The call");
        effects_conclude(machine, open, CALL_REJECTED, "rejected", message);
    } else if (decision_is(call->decision, "fail") && !machine->record->stopping.text) {
        machine_fail(machine, call->step->number, "effect_in_doubt",
                     "It is not known whether a write took place, and the decision was to fail");
    } else {
        return false;
    }
    return true;
}

static void ask_caller(struct machine *machine, const struct call *call)
{
    struct EVENT_RUN_WAITING_fields fields = {.reason.str = "call",
                                              .message.str = "The caller runs this tool itself."};

    if (call->status == CALL_SENT)
        fields.decisions = JSON_LITERAL("[\"answer\",\"raise\",\"claim\",\"unknown\"]");
    decisions_wait_with(machine, call, fields);
}

static void ask_index(struct machine *machine, struct open_call *open)
{
    const struct record *record = machine->record;
    const struct tool_index index = {record->tools, json_get(record->agent, "bind"),
                                     catalog_toolset(machine->parts.catalog)};
    scoped_buf struct buf text = {0}, result = {0};
    struct error err;

    if (tool_index_answer(&text, &index, broker_tool(machine, open->call->target),
                          open->call->arguments, &err) < 0) {
        effects_conclude(machine, open, CALL_FAILED, err.code, err.message);
        return;
    }
    json_put_buf(&result, NULL, &text);
    effects_finish(machine, open,
                   (struct EVENT_CALL_FINISHED_fields){.status.str = "succeeded",
                                                       .outcome.str = "done",
                                                       .result = json_of(&result)});
}

static void carry_out_read(struct machine *machine, struct open_call *open)
{
    if (machine->record->trial.text && trial_answer_read(machine, open))
        return;
    if (open->kind == TOOL_KIND_QUESTION)
        decisions_wait(machine, "question", open->call, "The agent asks a question.");
    else if (!rules_admit_read(machine, open))
        return;
    else if (open->kind == TOOL_KIND_CALLER)
        ask_caller(machine, open->call);
    else
        effects_start(machine, open, "", (struct json){0});
}

static void carry_out(struct machine *machine, struct open_call *open)
{
    const struct call *call = open->call, *warning = machine->record->warning;

    if (warning && warning->step == call->step && (call->write || open->kind == TOOL_KIND_AGENT))
        effects_conclude_like(machine, open, warning);
    else if (call->write)
        guard_advance(machine, open);
    else if (open->kind == TOOL_KIND_AGENT)
        sub_agents_begin(machine, open);
    else if (open->kind == TOOL_KIND_INDEX)
        ask_index(machine, open);
    else if (open->kind == TOOL_KIND_CALLBACK)
        callbacks_answer(machine, open);
    else if (tool_kind_waits(open->kind))
        (machine->record->trial.text ? trial_answer_wait : waits_begin)(machine, open);
    else
        carry_out_read(machine, open);
}

static void cancel(struct machine *machine, struct open_call *open)
{
    stop_read(machine, open);
    effects_conclude(machine, open, CALL_CANCELLED, "cancelled",
                     "The step ended before the call did");
}

/* `has_turn` says that no earlier write is open, or that there is room for another read. */
static void advance_requested(struct machine *machine, struct open_call *open, bool has_turn)
{
    struct error err;

    /* Starting a sub-agent takes no slot, so threads can start several while their run is parked.
     */
    bool may_act = open->kind != TOOL_KIND_AGENT ? machine->active && has_turn
                                                 : (machine->active || machine->record->parked) &&
                                                       sub_agents_may_begin(machine, open->call);

    /* It is sent from the journal, so no sandbox has to ask for it again. */
    bool approved = open->call->write && decision_is(open->call->decision, "approve") &&
                    !machine->record->stopping.text;
    bool wanted = approved || (open->awaited && !machine->execution.unmade);

    if (open->call->step->outcome.text && !approved)
        cancel(machine, open);
    else if (take_decision(machine, open) || !wanted || open->in_flight || open->call->wait_seq ||
             !may_act || machine->record->stopping.text)
        return;
    else if (effects_check_grant(machine, open, &err) < 0)
        effects_conclude(machine, open, CALL_DENIED, err.code, err.message);
    else if (*open->lacks.text)
        credentials_wait(machine, open);
    else
        carry_out(machine, open);
}

static void end_resend(struct machine *machine, const struct call *call, enum write_outcome outcome,
                       struct json result, struct event_error error)
{
    struct json family = json_get(call->doubted, "family");

    EMIT(machine, EVENT_WRITE_RESOLVED, .step = call->step->number, .call = call->number,
         .effect_id.json = json_get(call->doubted, "effect_id"),
         .family.json = json_is(family, machine->record->family) ? (struct json){0} : family,
         .outcome.str = write_outcome_names[outcome], .result = result, .error = error);
}

/* The journal says that a write has left, and nothing here is waiting for its reply. */
static void advance_sent(struct machine *machine, struct open_call *open)
{
    const struct call *call = open->call;
    const char *code = machine->fault ? "internal_error" : "server_crashed";
    const char *message = machine->fault ? "the write's outcome could not be recorded"
                                         : "the server stopped while the write was being sent";

    if (call->resending)
        end_resend(machine, call, WRITE_UNKNOWN, (struct json){0},
                   (struct event_error){code, message});
    else if (open->kind != TOOL_KIND_CALLER)
        effects_conclude(machine, open, CALL_UNKNOWN, code, message);
    else if (take_decision(machine, open))
        return;
    else if (call->step->outcome.text)
        cancel(machine, open);
    else if (machine->active)
        ask_caller(machine, call);
}

void effects_advance(struct machine *machine)
{
    bool write_open = false;
    int reads = 0;

    machine->retry_at = 0;
    for (struct open_call *open = TAILQ_FIRST(&machine->open_calls), *next; open; open = next) {
        const struct call *call = open->call;
        next = TAILQ_NEXT(open, link);
        if (call->status == CALL_REQUESTED && !*call->sub_agent && !call->resending)
            advance_requested(machine, open,
                              call->write ? !write_open : reads < MAX_READS_IN_FLIGHT);
        if (call->status == CALL_REQUESTED && *call->sub_agent)
            sub_agents_advance(machine, open);
        if ((call->status == CALL_SENT || call->resending) && !open->in_flight)
            advance_sent(machine, open);
        if (call->status == CALL_UNKNOWN && !take_decision(machine, open) && machine->active &&
            !machine->record->stopping.text)
            guard_advance(machine, open);
        if (!call_settled(call)) {
            /* One write at most has its turn. */
            if (open->not_before > machine_now(machine))
                machine->retry_at = open->not_before;
            write_open |= call->write;
            reads += !call->write && open->kind != TOOL_KIND_AGENT && !call->wait_seq;
            continue;
        }
        if (open->awaited)
            broker_answer(machine, open->frame_id, call);
        close_call(machine, open);
    }
}

void machine_on_call_done(struct machine *machine, const struct call *call,
                          const struct tool_outcome *reply)
{
    struct open_call *open = effects_find(machine, call);

    if (!open || !open->in_flight)
        return;
    open->in_flight = false;
    if (credentials_hold_back(machine, open, reply)) {
        machine_advance(machine);
        return;
    }
    const struct write_settings settings = effects_settings(machine, open);
    enum write_outcome outcome = write_outcome_of(reply, &settings);
    enum tool_status told = tool_status_of(reply, &settings);
    bool succeeded = told == TOOL_SUCCEEDED;
    enum call_status status = succeeded                            ? CALL_SUCCEEDED
                              : reply->error.kind == ERR_FORBIDDEN ? CALL_DENIED
                                                                   : CALL_FAILED;
    struct json result = succeeded ? json_or_null(reply->result) : (struct json){0};
    struct event_error error = {succeeded ? NULL : reply->error.code, reply->error.message};

    /* Only a success ends a doubt. Code that was told of a refusal would take it for the truth. */
    if (call->write && (told == TOOL_UNKNOWN || (call->resent && outcome == WRITE_REFUSED) ||
                        (call->sends > 1 && outcome != WRITE_DONE)))
        status = CALL_UNKNOWN;
    if (outcome != WRITE_DONE && (call->resent || call->resending))
        outcome = WRITE_UNKNOWN;
    if (status == CALL_UNKNOWN && succeeded)
        error = (struct event_error){"http_failed", "the resend was not accepted"};
    if (call->resending)
        end_resend(machine, call, outcome, result, error);
    else
        effects_finish(
            machine, open,
            (struct EVENT_CALL_FINISHED_fields){.status.str = call_status_names[status],
                                                .outcome.str = write_outcome_names[outcome],
                                                .result = result,
                                                .error = error});
    machine_advance(machine);
}
