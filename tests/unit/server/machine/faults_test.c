/* Breaks an invariant at every event and before every command of a run, and of its replay. The
 * linker sends record_append() and record_append_copy() here, so that any event can be refused. */
#include "base/mem.h"
#include "tests/unit/check.h"
#include "tests/unit/server/machine/runs.h"

#define TASK                                                                            \
    "\"task\":\"t\",\"prompt\":{\"system\":\"s\",\"task\":\"t\"},\"agent\":{\"model\":" \
    "\"default\","                                                                      \
    "\"max_steps\":3,\"planning_interval\":2,\"policy\":{\"approval\":\"writes\"}}"
#define CALL(id, target) \
    "{\"type\":\"call\",\"id\":" #id ",\"target\":\"" target "\",\"arguments\":{},\"clock\":{}}"

/* What goes wrong, counted from 1. */
static struct plan {
    int refused_event;
    bool for_good; /* Later events of that type are refused too. */
    int broken_command;
} plan;
static int events_seen, refused_type;

struct world {
    struct record *record;
    struct machine *machine;
    bool sandbox, sub_agent, ledger_locked;
    int frames_sent, writes, commands;
    const struct call *in_flight[2];
    int in_flight_count;
};

static bool refuses(enum event_type type, struct error *err)
{
    if (++events_seen == plan.refused_event)
        refused_type = type;
    else if (!plan.for_good || (int)type != refused_type || type == EVENT_RUN_FINISHED)
        return false;
    return error_set(err, ERR_INTERNAL, "internal_error", "%s", event_type_names[type]) < 0;
}

typedef int append(struct record *record, enum event_type type, int64_t at, struct json data,
                   struct error *err);
append __real_record_append, __wrap_record_append, __real_record_append_copy,
    __wrap_record_append_copy;

int __wrap_record_append(struct record *record, enum event_type type, int64_t at, struct json data,
                         struct error *err)
{
    return refuses(type, err) ? -1 : __real_record_append(record, type, at, data, err);
}

int __wrap_record_append_copy(struct record *record, enum event_type type, int64_t at,
                              struct json data, struct error *err)
{
    return refuses(type, err) ? -1 : __real_record_append_copy(record, type, at, data, err);
}

static int64_t now(void *arg)
{
    return 1000;
}

static void send_frame(struct world *world, const char *frame)
{
    machine_on_frame(world->machine, (struct json){frame, strlen(frame)}, NULL, 0);
}

/* The first step reads and writes at once, then calls a sub-agent. The second gives the answer. */
static void play_worker(struct world *world, struct json frame)
{
    if (json_is(json_get(frame, "type"), "start")) {
        CHECK(world->record->sandbox.text);
    } else if (json_int(json_get(frame, "step"), 0) == 2) {
        send_frame(world, "{\"type\":\"done\",\"step\":2,\"final\":true,\"result\":1}");
    } else if (json_is(json_get(frame, "type"), "exec")) {
        CHECK(world->record->steps[0]->start.text);
        send_frame(world, CALL(1, "lookup"));
        send_frame(world, CALL(2, "charge"));
    } else if (json_is(json_get(frame, "type"), "result")) {
        CHECK(call_settled(record_call(world->record, json_int(json_get(frame, "id"), 0))));
        if (++world->frames_sent > 1)
            send_frame(world, world->frames_sent == 2 ? CALL(3, "helper")
                                                      : "{\"type\":\"done\",\"step\":1}");
    }
}

static void report_sub_agent(struct world *world, const struct call *call)
{
    scoped_free char *report =
        xprintf("{\"child\":\"%s\",\"status\":\"succeeded\",\"result\":1}", call->sub_agent);

    world->sub_agent = false;
    machine_on_sub_agent_ended(world->machine, (struct json){report, strlen(report)});
}

static void carry_out(struct world *world, const struct machine_command *command)
{
    static const struct model_reply reply = {.text = {"```py\n1\n```", 11},
                                             .finish_reason = "stop"};

    if (command->type == COMMAND_MODEL_START) {
        machine_on_reply(world->machine, &reply, NULL);
    } else if (command->type == COMMAND_PREVIEW_START) {
        machine_on_preview(world->machine, JSON_LITERAL("{\"code\":\"2\",\"preview\":{}}"), NULL);
    } else if (command->type == COMMAND_SANDBOX_START) {
        world->sandbox = true;
        machine_on_sandbox_delayed(world->machine, "no room");
        machine_on_sandbox_ready(world->machine, JSON_LITERAL("{}"));
    } else if (command->type == COMMAND_SANDBOX_SEND) {
        play_worker(world, json_of(&command->data));
    } else if (command->type == COMMAND_SANDBOX_STOP) {
        world->sandbox = false;
    } else if (command->type == COMMAND_LEDGER_ASK) {
        world->ledger_locked = true;
        machine_on_ledger(world->machine, &(struct ledger_answer){command->question->serial}, NULL);
    } else if (command->type == COMMAND_LEDGER_RELEASE) {
        world->ledger_locked = false;
    } else if (command->type == COMMAND_CALL_START) {
        CHECK(!command->call->write || command->call->status == CALL_SENT);
        world->writes += command->call->write;
        CHECK(world->in_flight_count < 2);
        world->in_flight[world->in_flight_count++] = command->call;
    } else if (command->type == COMMAND_CALL_STOP && world->in_flight_count &&
               world->in_flight[0] == command->call) {
        world->in_flight[0] = world->in_flight[--world->in_flight_count];
    } else if (command->type == COMMAND_SUB_AGENT_START) {
        world->sub_agent = true;
    } else if (command->type == COMMAND_SUB_AGENT_CANCEL) {
        report_sub_agent(world, command->call);
    }
}

static void approve(struct world *world)
{
    struct json id = json_get(world->record->waiting, "id");
    scoped_free char *body =
        xprintf("{\"id\":%.*s,\"decision\":\"approve\"}", (int)id.len, id.text);
    struct error err;

    int status = machine_decide(world->machine, (struct json){body, strlen(body)}, "a", true, &err);
    CHECK((status < 0) == (refused_type == EVENT_RUN_DECIDED));
}

/* Does one thing. Returns false when nothing is left. */
static bool take_turn(struct world *world)
{
    if (++world->commands == plan.broken_command && !record_ended(world->record))
        machine_break(world->machine, "broken on purpose");
    if (world->record->status == RUN_QUEUED)
        machine_start(world->machine);
    struct machine_command *command = machine_next_command(world->machine);
    if (command) {
        carry_out(world, command);
        machine_command_free(command);
    } else if (world->record->status == RUN_WAITING) {
        approve(world);
    } else if (world->in_flight_count) {
        CHECK(!record_ended(world->record));
        machine_on_call_done(
            world->machine, world->in_flight[--world->in_flight_count],
            &(struct tool_outcome){TOOL_SUCCEEDED, JSON_LITERAL("1"), .write = WRITE_DONE});
    } else if (world->sub_agent) {
        report_sub_agent(world, world->record->calls[2]);
    } else if (machine_evictable(world->machine)) {
        machine_evict(world->machine);
    } else {
        return false;
    }
    return true;
}

static int count_in_ledger(const struct record *record, enum event_type type)
{
    int count = 0;

    for (int64_t seq = 1; seq <= record->event_count; seq++)
        count += record->events[seq - 1].type == type && record_changes_ledger(record, seq);
    return count;
}

/* Runs to its end under the plan, and checks what must hold however it went. */
static struct record *run(const struct record *original, struct plan wanted, int *turns)
{
    const struct catalog catalog = test_catalog();
    scoped_free char *members =
        original ? xprintf("\"kind\":\"replay\",\"replay\":{\"of\":\"a\",\"head\":\"%s\"}," TASK,
                           original->events[original->event_count - 1].hash)
                 : xstrdup("\"kind\":\"run\"," TASK);
    scoped_record struct record *restored = record_new(RUN_ID);
    struct error err;

    plan = (struct plan){0};
    struct world world = {test_record(members)};
    plan = wanted;
    events_seen = 0;
    refused_type = -1;
    world.machine = machine_new(&(struct machine_parts){.record = world.record,
                                                        .tape = original,
                                                        .catalog = &catalog,
                                                        .durable = INT64_MAX,
                                                        .now = now});
    while (take_turn(&world))
        CHECK(world.commands < 100);
    CHECK(record_ended(world.record) && machine_idle(world.machine) && !world.sandbox);
    CHECK(!world.ledger_locked);
    /* Every write that left is in the journal and the ledger, and none left twice. */
    CHECK(world.writes <= 1 &&
          (original || world.writes == count_in_ledger(world.record, EVENT_CALL_SENT)));
    CHECK(!world.writes || refused_type == EVENT_CALL_FINISHED ||
          (world.record->calls[1]->status == CALL_SUCCEEDED &&
           world.record->write_counts[WRITE_DONE] == 1));
    CHECK(!world.writes || world.record->calls[1]->status != CALL_SENT || plan.for_good);
    for (int64_t seq = 1; seq <= world.record->event_count; seq++) {
        struct stored_event event = record_event(world.record, seq);
        CHECK(record_restore(restored, &event, &err) == 0);
    }
    machine_free(world.machine);
    *turns = world.commands;
    return world.record;
}

static void check_failed(const struct record *record, const char *cause)
{
    struct json error = json_get(record->finished, "error");
    scoped_free char *message = json_strdup(json_get(error, "message"));

    CHECK(record->status == RUN_FAILED && json_is(json_get(error, "code"), "internal_error"));
    CHECK(strstr(message, cause));
}

static struct record *break_everywhere(const struct record *original)
{
    int turns, unused, broken = 0;
    struct record *whole = run(original, (struct plan){0}, &turns);
    int events = events_seen;

    CHECK(whole->status == RUN_SUCCEEDED && whole->call_count == 3 && events > 20);
    for (int i = 0; i < 2 * events; i++) {
        scoped_record struct record *record =
            run(original, (struct plan){i / 2 + 1, i % 2}, &unused);
        check_failed(record, event_type_names[refused_type]);
    }
    for (int turn = 1; turn <= turns; turn++) {
        scoped_record struct record *record =
            run(original, (struct plan){.broken_command = turn}, &unused);
        if (record->status != RUN_SUCCEEDED) {
            check_failed(record, "broken on purpose");
            broken++;
        }
    }
    /* These come after the end: the sandbox's stop, and finding nothing to do. Before them, that of
     * a task is frozen and evicted. */
    CHECK(broken == turns - (original ? 2 : 4));
    return whole;
}

/* Its id has been taken by another run, as by an import after a deletion. */
static void test_replay_of_another_run(const struct record *other)
{
    const struct catalog catalog = test_catalog();

    plan = (struct plan){0};
    scoped_record struct record *record =
        test_record("\"kind\":\"replay\",\"replay\":{\"of\":\"a\",\"head\":\"0\"}," TASK);
    struct machine *machine = machine_new(
        &(struct machine_parts){.record = record, .tape = other, .catalog = &catalog, .now = now});
    machine_start(machine);
    CHECK(json_is(json_get(json_get(record->finished, "error"), "code"), "journal_damaged"));
    machine_free(machine);
}

int main(void)
{
    scoped_record struct record *original = break_everywhere(NULL);
    scoped_record struct record *replay = break_everywhere(original);

    CHECK(json_is(json_get(replay->finished, "verdict"), "identical"));
    test_replay_of_another_run(original);
    return 0;
}
