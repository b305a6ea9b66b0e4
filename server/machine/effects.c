#include "server/machine/internal.h"

#include "base/mem.h"
#include "server/policy/exchange.h"
#include "server/schema/schema.h"

#include <string.h>

#define MAX_SENDS 4 /* Of an idempotent write, before a person is asked. */
#define FIRST_RESEND_MS 200
#define SIBLING_POLL_MS 20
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

/* The family must not wait for this write any longer, even if its outcome is never recorded. */
static void end_flight(struct machine *machine, struct open_call *open)
{
    if (open->in_flight && open->call->write)
        ledger_entry(machine->parts.ledger, open->call->effect_id)->in_flight = false;
    open->in_flight = false;
}

void effects_free(struct machine *machine)
{
    for (struct open_call *open = TAILQ_FIRST(&machine->open_calls), *next; open; open = next) {
        next = TAILQ_NEXT(open, link);
        end_flight(machine, open);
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

/* What the ledger knows a write by. Unlike a call's `match`, it overlooks no address. */
static char *write_digest(const struct call *call, char digest[DIGEST_SIZE])
{
    scoped_buf struct buf canonical = {0};
    scoped_buf struct buf arguments = {0};
    struct error unused; /* The broker has canonicalised the same values. */

    json_canonical(&canonical, call->target, &unused);
    json_canonical(&arguments, call->arguments, &unused);
    compare_level_numbers(&canonical, json_of(&arguments));
    sha256_hex(canonical.data, canonical.len, digest);
    return digest;
}

int effects_count_alike(const struct machine *machine, const struct call *call)
{
    char digest[DIGEST_SIZE];

    return ledger_count_alike(machine->parts.ledger, write_digest(call, digest));
}

/* Fills in the fields that name the call and its write. `effect_id` is "" if there is none. */
static void finish_call(struct machine *machine, const struct call *call, const char *effect_id,
                        struct EVENT_CALL_FINISHED_fields fields)
{
    char digest[DIGEST_SIZE];

    fields.step = call->step->number;
    fields.call = call->number;
    if (*effect_id) {
        fields.effect_id.str = effect_id;
        fields.digest.str = write_digest(call, digest);
    }
    struct buf data = EVENT_CALL_FINISHED_open(&fields);
    machine_emit(machine, EVENT_CALL_FINISHED, &data);
}

/* With part of its digest, so that a run restored from an old backup cannot give one write the key
 * that another had. */
static char *effect_id_for(const struct machine *machine, const struct call *call)
{
    char digest[DIGEST_SIZE];

    return xprintf("eff%s_%d_%.8s", strchr(machine->record->id, '_'), call->number,
                   write_digest(call, digest));
}

/* `reused` is the recorded write that answers the call, or NULL. */
static void succeed(struct machine *machine, const struct call *call, struct json result,
                    const struct ledger_entry *reused)
{
    /* A write that the caller ran was never sent, and enters the ledger only now. */
    scoped_free char *own = call->write ? effect_id_for(machine, call) : xstrdup("");

    finish_call(machine, call, reused ? reused->effect_id : own,
                (struct EVENT_CALL_FINISHED_fields){.status.str = "succeeded",
                                                    .source.str = reused ? "journal" : "live",
                                                    .result = json_or_null(result)});
}

static void conclude(struct machine *machine, const struct call *call, enum call_status status,
                     const char *code, const char *message)
{
    finish_call(machine, call, call->effect_id,
                (struct EVENT_CALL_FINISHED_fields){.status.str = call_status_names[status],
                                                    .source.str = "live",
                                                    .error = {code, message}});
}

static void send_call(struct machine *machine, struct open_call *open)
{
    const struct call *call = open->call;

    if (open->kind == TOOL_KIND_CALLER) {
        decisions_wait(machine, "call", call, "The caller runs this tool itself.");
        return;
    }
    if (call->write) {
        scoped_free char *effect_id = effect_id_for(machine, call);
        char digest[DIGEST_SIZE];
        if (!EMIT(machine, EVENT_CALL_SENT, .step = call->step->number, .call = call->number,
                  .effect_id.str = effect_id, .digest.str = write_digest(call, digest)))
            return;
        ledger_entry(machine->parts.ledger, effect_id)->in_flight = true;
    }
    open->in_flight = true;
    machine_queue_command(machine, COMMAND_CALL_START, NULL)->call = call;
}

static int check_exchange(const struct machine *machine, const struct call *call, struct error *err)
{
    const struct exchange_grants grants = {
        .hosts = machine->policy.allow_hosts,
        .ceiling = machine->parts.catalog->ceiling.allow_hosts,
        .secrets = json_get(machine->record->agent, "secrets"),
        .vault = machine->parts.catalog->secrets,
    };

    return exchange_check(call->target, call->arguments, call->write, &grants, err);
}

static int check_today(const struct machine *machine, const struct call *call, const char *name,
                       struct json pinned, struct json today, struct error *err)
{
    const struct catalog *catalog = machine->parts.catalog;
    struct json servers = catalog_toolset(catalog)->mcp_servers;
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

/* A call needs both the run's pinned grant and today's configuration. */
static int check_grant(struct machine *machine, struct open_call *open, struct error *err)
{
    const struct call *call = open->call;
    scoped_free char *name = json_strdup(call->target);
    struct json pinned = broker_tool(machine, call->target);
    struct json tools = catalog_toolset(machine->parts.catalog)->tools;
    struct json today = open->kind == TOOL_KIND_OUTSIDE ? json_get(tools, name) : pinned;

    if (open->granted)
        return 0;
    if (exchange_is_target(call->target)) {
        open->granted = check_exchange(machine, call, err) == 0;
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
    open->idempotent =
        json_true(json_get(pinned, "idempotent")) && json_true(json_get(today, "idempotent"));
    open->needs_approval =
        json_true(json_get(pinned, "approval")) || json_true(json_get(today, "approval"));
    return 0;
}

static void retry_at(struct machine *machine, int64_t when)
{
    if (!machine->retry_at || when < machine->retry_at)
        machine->retry_at = when;
}

/* Why a write that reuses nothing must be approved, or NULL. */
static const char *approval_reason(const struct machine *machine, const struct call *call,
                                   const struct ledger_entry *match)
{
    const struct record *record = machine->record;
    struct json writes = json_get(record->guard, "writes");
    scoped_free char *target = json_strdup(call->target);
    const struct step *killed = map_get(&record->killed_targets, target);

    if (match)
        return "The same write was sent before, and it is not known whether it took place.";
    if ((killed && record_guards_against(record, killed)) ||
        map_get(&record->inherited_targets, target))
        return "A step that was killed wrote to this target, and this write may repeat it in other "
               "words.";
    if (json_is(writes, "ask") || (record->guard.text && !json_present(writes) &&
                                   ledger_has_others(machine->parts.ledger, record->id)))
        return "This write matches none that the run's family has recorded.";
    return machine->policy.approval >= APPROVAL_WRITES
               ? "The policy asks for approval of every write."
               : NULL;
}

static void send_if_approved(struct machine *machine, struct open_call *open, const char *reason)
{
    if (!reason && open->needs_approval)
        reason = "This tool asks for approval of every call.";
    if (reason && !decision_is(open->call->decision, "approve"))
        decisions_wait(machine, "approval", open->call, reason);
    else
        send_call(machine, open);
}

/* An approval does not cover the same write if another run of the family has sent it since the
 * approval was requested. */
static bool approval_is_stale(const struct machine *machine, const struct call *call)
{
    return json_int(json_get(call->wait, "alike"), 0) != effects_count_alike(machine, call);
}

static void route_write(struct machine *machine, struct open_call *open)
{
    const struct record *record = machine->record;
    const struct call *call = open->call;
    const struct ledger_entry *match = NULL;
    char digest[DIGEST_SIZE];

    if (record->in_fork || record->killed_steps || record->inherited_effects.root)
        match = ledger_match(machine->parts.ledger, record, write_digest(call, digest));
    if (match && match->status == CALL_SUCCEEDED)
        succeed(machine, call, json_of(&match->result), match);
    else if (match && match->in_flight)
        retry_at(machine, machine_now(machine) + SIBLING_POLL_MS);
    else if (json_is(json_get(record->guard, "writes"), "deny"))
        conclude(machine, call, CALL_DENIED, "write_denied", "This run may not make new writes");
    else if (match && approval_is_stale(machine, call))
        decisions_wait(machine, "approval", call, approval_reason(machine, call, match));
    else
        send_if_approved(machine, open, approval_reason(machine, call, match));
}

/* Takes the answer of a person or of the caller, if there is one. */
static bool take_answer(struct machine *machine, const struct call *call)
{
    if (decision_is(call->decision, "answer")) {
        succeed(machine, call, json_get(call->decision, "answer"), NULL);
    } else if (decision_is(call->decision, "raise")) {
        scoped_free char *message = json_strdup(json_get(call->decision, "error"));
        conclude(machine, call, CALL_FAILED, "tool_error", message);
    } else if (decision_is(call->decision, "reject")) {
        scoped_free char *message = decision_rejection(call->decision, "The call");
        conclude(machine, call, CALL_REJECTED, "rejected", message);
    }
    return call_settled(call);
}

static void carry_out(struct machine *machine, struct open_call *open)
{
    const struct call *call = open->call;

    if (open->kind == TOOL_KIND_AGENT)
        sub_agents_begin(machine, open);
    else if (open->kind == TOOL_KIND_QUESTION)
        decisions_wait(machine, "question", call, "The agent asks a question.");
    /* A caller sees each call before it runs it, and needs a guard only in a fork or if it asks. */
    else if (open->kind == TOOL_KIND_CALLER && !machine->record->guard.text)
        send_call(machine, open);
    else if (call->write)
        route_write(machine, open);
    else
        send_if_approved(machine, open, NULL);
}

/* `has_turn` says that no earlier write is open, or that there is room for another read. */
static void advance_requested(struct machine *machine, struct open_call *open, bool has_turn)
{
    const struct call *call = open->call;
    struct error err;

    /* Starting a sub-agent takes no slot, so threads can start several while their run is parked.
     */
    bool may_act = open->kind != TOOL_KIND_AGENT ? machine->active && has_turn
                                                 : (machine->active || machine->record->parked) &&
                                                       sub_agents_may_begin(machine);

    if (call->step->outcome.text) {
        stop_read(machine, open);
        conclude(machine, call, CALL_CANCELLED, "cancelled", "The step ended before the call did");
    } else if (take_answer(machine, call) || !open->awaited || open->in_flight || !may_act ||
               machine->execution.unmade) {
        return;
    } else if (check_grant(machine, open, &err) < 0) {
        conclude(machine, call, CALL_DENIED, err.code, err.message);
    } else {
        carry_out(machine, open);
    }
}

static void advance_unknown(struct machine *machine, struct open_call *open)
{
    const struct call *call = open->call;
    struct error err;

    if (decision_is(call->decision, "happened")) {
        succeed(machine, call, json_get(call->decision, "result"), NULL);
    } else if (decision_is(call->decision, "fail")) {
        machine_fail(machine, call->step->number, "effect_in_doubt",
                     "It is not known whether a write took place, and the decision was to fail");
    } else if (!machine->active || machine->record->stopping.text) {
        return;
    } else if (check_grant(machine, open, &err) < 0) {
        decisions_wait(machine, "effect_in_doubt", call, err.message);
    } else if (decision_is(call->decision, "retry")) {
        send_call(machine, open);
    } else if (open->idempotent && call->sends > 0 && call->sends < MAX_SENDS) {
        int64_t due = call->finished_at + (FIRST_RESEND_MS << 2 * (call->sends - 1));
        if (due <= machine_now(machine))
            send_call(machine, open);
        else
            retry_at(machine, due);
    } else {
        scoped_free char *cause =
            json_strdup(json_get(json_get(call->outcome, "error"), "message"));
        scoped_free char *message =
            xprintf("It is not known whether this write took place: %s", cause);
        decisions_wait(machine, "effect_in_doubt", call, message);
    }
}

/* An HTTP client would time out while a person decides, and might send its write again. So its
 * sandbox goes at once, and the step runs again after the decision. */
static void drop_waiting_clients(struct machine *machine)
{
    const struct open_call *open;

    if (machine->record->status != RUN_WAITING)
        return;
    TAILQ_FOREACH (open, &machine->open_calls, link)
        if (open->awaited && exchange_is_target(open->call->target))
            execution_drop(machine);
}

void effects_advance(struct machine *machine)
{
    bool write_open = false;
    int reads = 0;

    machine->retry_at = 0;
    for (struct open_call *open = TAILQ_FIRST(&machine->open_calls), *next; open; open = next) {
        const struct call *call = open->call;
        next = TAILQ_NEXT(open, link);
        if (call->status == CALL_REQUESTED && !*call->sub_agent)
            advance_requested(machine, open,
                              call->write ? !write_open : reads < MAX_READS_IN_FLIGHT);
        if (call->status == CALL_REQUESTED && *call->sub_agent)
            sub_agents_advance(machine, open);
        if (call->status == CALL_SENT && !open->in_flight)
            conclude(machine, call, CALL_UNKNOWN,
                     machine->fault ? "internal_error" : "server_crashed",
                     machine->fault ? "the write's outcome could not be recorded"
                                    : "the server stopped while the write was being sent");
        if (call->status == CALL_UNKNOWN)
            advance_unknown(machine, open);
        if (!call_settled(call)) {
            write_open |= call->write;
            reads += !call->write && open->kind != TOOL_KIND_AGENT;
            continue;
        }
        if (open->awaited)
            broker_answer(machine, open->frame_id, call);
        close_call(machine, open);
    }
    drop_waiting_clients(machine);
}

void machine_on_call_done(struct machine *machine, const struct call *call,
                          const struct tool_outcome *outcome)
{
    /* A resend that did not get through leaves the first attempt's outcome unknown. */
    bool unknown =
        call->write && (outcome->status == TOOL_UNKNOWN || (call->sends > 1 && outcome->transient));
    struct open_call *open = effects_find(machine, call);

    if (!open || !open->in_flight)
        return;
    end_flight(machine, open);
    if (outcome->status == TOOL_SUCCEEDED)
        succeed(machine, call, outcome->result, NULL);
    else if (!unknown && outcome->error.kind == ERR_FORBIDDEN)
        conclude(machine, call, CALL_DENIED, outcome->error.code, outcome->error.message);
    else
        conclude(machine, call, unknown ? CALL_UNKNOWN : CALL_FAILED, outcome->error.code,
                 outcome->error.message);
    machine_advance(machine);
}
