#include "tests/unit/server/runner/crash_world.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "server/machine/machine.h"
#include "server/runner/commit.h"
#include "storage/db.h"
#include "storage/schema.h"
#include "storage/tables/journal.h"
#include "storage/tables/ledger.h"
#include "tests/unit/check.h"

#define TOOL(name, effect, idempotent)                              \
    "\"" name "\":{\"name\":\"" name                                \
    "\",\"description\":\"\",\"parameters\":{\"type\":\"object\"}," \
    "\"effect\":\"" effect "\",\"idempotent\":" idempotent "}"

#define KEEP_MS 60000

/* What a crash loses. */
struct process {
    struct record *record;
    int64_t started_at;
    struct ledger_question *question; /* Yet to be answered. */
    struct machine *machine;
    int model_step; /* Which step the model is writing, or 0. */
    bool previewing, starting;
    struct sim_worker worker; /* Its program is NULL when there is no sandbox. */
    const struct call *calls[SIM_THREADS];
    int64_t mail_seq; /* Once this event is durable, the next item is acknowledged; or 0. */
};

struct world {
    struct crash_outside *outside;
    struct catalog catalog;
    struct toolset toolset;
    const struct record *source;
    struct record *disk;
    struct db *db; /* Has the ledger of the source and the disk. */
    bool disk_stuck;
    struct process process;
};

static uint32_t chance(struct world *world, uint32_t bound)
{
    return draw(&world->outside->seed, bound);
}

static int64_t now(void *arg)
{
    return ((struct crash_outside *)arg)->now;
}

static void store_next(struct record *to, const struct record *from)
{
    struct stored_event event = record_event(from, to->event_count + 1);
    struct error err;

    CHECK(record_restore(to, &event, &err) == 0);
}

static void store_run(struct db *db, const struct record *record)
{
    struct commit *commit = commit_new(record, 0, NULL);
    struct error err;

    CHECK(commit_store(db, "default", commit, &err) == 0);
    commit_free(commit);
}

static void store_last_event(struct db *db, const struct record *record)
{
    struct stored_event event = record_event(record, record->event_count);
    struct error err;

    CHECK(journal_append(db, &event, &err) == 0);
    struct ledger_rows *rows = ledger_rows_new(record, record->event_count - 1);
    CHECK(ledger_rows_store(db, rows, &err) == 0);
    ledger_rows_free(rows);
}

/* Making a database takes longer than a run, so all share one, and each is rolled back. */
static struct db *begin_database(void)
{
    static struct db *db;
    struct error err;

    if (!db) {
        db = db_open(":memory:", true, &err);
        CHECK(db && schema_migrate(db, &err) == 0);
    }
    CHECK(db_run(db, &err, "BEGIN", "") == 0);
    return db;
}

static void boot(struct world *world)
{
    struct process *process = &world->process;

    *process =
        (struct process){.record = record_new(world->disk->id), .started_at = world->outside->now};
    while (process->record->event_count < world->disk->event_count)
        store_next(process->record, world->disk);
    process->machine = machine_new(&(struct machine_parts){
        process->record, json_present(world->disk->replay) ? world->source : NULL, &world->catalog,
        world->disk->event_count, now, world->outside, KEEP_MS});
}

static void halt(struct process *process)
{
    machine_free(process->machine);
    record_free(process->record);
    free(process->question);
}

static int name_of(const struct call *call)
{
    return (int)json_int(json_get(call->arguments, "name"), 0);
}

static void put_result(struct buf *out, const char *key, const struct call *call)
{
    json_put_int(out, key, name_of(call) * 7 + 1);
}

/* The tool receives a write. Only `upsert` knows a key that it has seen before. */
static void take_effect(struct crash_outside *outside, const struct call *call)
{
    char *key = outside->keys[name_of(call)];

    if (!call->write || (json_is(call->target, "upsert") && strcmp(key, call->effect_id) == 0))
        return;
    CHECK(++outside->writes[name_of(call)] == 1);
    memcpy(key, call->effect_id, ID_SIZE);
}

static void crash(struct world *world)
{
    for (int i = 0; i < SIM_THREADS; i++)
        if (world->process.calls[i] && chance(world, 2))
            take_effect(world->outside, world->process.calls[i]);
    halt(&world->process);
    world->outside->crashes++;
    world->outside->now += 3600000;
    boot(world);
}

static const struct call **find_call(struct process *process, const struct call *call)
{
    for (int i = 0; i < SIM_THREADS; i++)
        if (process->calls[i] == call)
            return &process->calls[i];
    return NULL;
}

static void start_call(struct world *world, const struct call *call)
{
    const struct call **free_place = find_call(&world->process, NULL);

    /* Its intent is on disk, no outcome is, and no other write is on its way. */
    CHECK(call->number <= world->disk->call_count && free_place);
    CHECK(world->disk->calls[call->number - 1]->status ==
          (call->write ? CALL_SENT : CALL_REQUESTED));
    for (int i = 0; i < SIM_THREADS; i++)
        CHECK(!call->write || !world->process.calls[i] || !world->process.calls[i]->write);
    *free_place = call;
    world->outside->tool_requests++;
    world->outside->resends += call->sends > 1;
}

static void carry_out(struct world *world, const struct machine_command *command)
{
    struct process *process = &world->process;
    const struct call **sent = find_call(process, command->call);

    switch (command->type) {
    case COMMAND_MODEL_START:
        process->model_step = (int)json_count(json_get(json_of(&command->data), "messages")) / 2;
        CHECK(process->model_step == world->disk->step_count + 1);
        world->outside->model_requests++;
        sim_mail_note_request(&world->outside->mail, json_of(&command->data));
        break;
    case COMMAND_MODEL_STOP:
        process->model_step = 0;
        break;
    case COMMAND_PREVIEW_START:
    case COMMAND_PREVIEW_STOP:
        process->previewing = command->type == COMMAND_PREVIEW_START;
        break;
    case COMMAND_SANDBOX_START:
        CHECK(!process->starting && !process->worker.program);
        process->starting = true;
        break;
    case COMMAND_SANDBOX_SEND:
        CHECK(process->worker.program);
        sim_worker_receive(&process->worker, json_of(&command->data), world->outside->now);
        break;
    case COMMAND_SANDBOX_STOP:
        process->starting = false;
        process->worker = (struct sim_worker){0};
        break;
    case COMMAND_CALL_START:
        start_call(world, command->call);
        break;
    case COMMAND_SUB_AGENT_START:
    case COMMAND_SUB_AGENT_CANCEL:
        CHECK(!"the generated programs call no sub-agent");
        break;
    case COMMAND_CHECKPOINT_STORE:
        CHECK(!"this worker takes no checkpoints");
        break;
    case COMMAND_RESULTS_READ:
        CHECK(!"these records are restored whole");
        break;
    case COMMAND_LEDGER_ASK:
    case COMMAND_LEDGER_RELEASE:
        free(process->question);
        process->question = command->question ? xalloc(sizeof(*process->question)) : NULL;
        if (process->question)
            *process->question = *command->question;
        break;
    case COMMAND_CALL_STOP:
        CHECK(!command->call->write);
        if (sent)
            *sent = NULL;
        break;
    }
}

/* Each action does one thing that could happen next, and says whether it did. */

static bool commit_one(struct world *world)
{
    if (world->disk_stuck || world->disk->event_count == world->process.record->event_count)
        return false;
    store_next(world->disk, world->process.record);
    store_last_event(world->db, world->disk);
    machine_on_durable(world->process.machine, world->disk->event_count);
    world->outside->mail.acknowledged += world->disk->event_count == world->process.mail_seq;
    return true;
}

static bool answer_question(struct world *world)
{
    struct process *process = &world->process;
    scoped_free struct ledger_question *question = process->question;
    struct error err;

    if (!question)
        return false;
    struct ledger_answer answer = {question->serial};
    process->question = NULL;
    /* No other run is live, so there is no write in flight to wait for. */
    CHECK(!*question->awaited);
    CHECK(ledger_ask(world->db, "default", question, process->started_at, &answer, &err) == 0);
    machine_on_ledger(process->machine, &answer, NULL);
    ledger_answer_free(&answer);
    return true;
}

static bool give_slot(struct world *world)
{
    if (machine_active(world->process.machine) || world->process.record->status > RUN_RUNNING)
        return false;
    machine_start(world->process.machine);
    return true;
}

static bool answer_model(struct world *world)
{
    struct model_reply reply = {.finish_reason = "stop"};

    if (!world->process.model_step)
        return false;
    buf_printf(&reply.text, "```python\n%d\n```", world->process.model_step);
    world->process.model_step = 0;
    machine_on_reply(world->process.machine, &reply, NULL);
    buf_free(&reply.text);
    return true;
}

static bool answer_preview(struct world *world)
{
    if (!world->process.previewing)
        return false;
    world->process.previewing = false;
    machine_on_preview(world->process.machine, JSON_LITERAL("{\"preview\":{}}"), NULL);
    return true;
}

static bool run_worker(struct world *world)
{
    struct process *process = &world->process;
    scoped_buf struct buf frame = {0};

    if (process->starting) {
        process->starting = false;
        process->worker.program = world->outside->program;
        machine_on_sandbox_ready(process->machine, world->catalog.sandbox);
        return true;
    }
    if (!sim_worker_speak(&process->worker, &world->outside->seed, &frame))
        return false;
    machine_on_frame(process->machine, json_of(&frame), NULL, 0);
    return true;
}

static bool answer_call(struct world *world)
{
    uint32_t first = chance(world, SIM_THREADS);
    scoped_buf struct buf result = {0};

    for (uint32_t i = 0; i < SIM_THREADS; i++) {
        const struct call **place = &world->process.calls[(first + i) % SIM_THREADS];
        const struct call *call = *place;
        if (!call)
            continue;
        bool times_out = call->write && chance(world, 6) == 0;
        if (!times_out || chance(world, 2))
            take_effect(world->outside, call);
        put_result(&result, NULL, call);
        *place = NULL;
        machine_on_call_done(world->process.machine, call,
                             &(struct tool_outcome){times_out ? TOOL_UNKNOWN : TOOL_SUCCEEDED,
                                                    json_of(&result),
                                                    {.code = "timeout"},
                                                    times_out ? WRITE_UNKNOWN : WRITE_DONE});
        return true;
    }
    return false;
}

/* The operator sees only what is on disk, and looks the truth up in the tool's own books. */
static bool decide(struct world *world)
{
    struct json waiting = world->disk->waiting;
    const struct call *call = record_awaited_call(world->disk);
    scoped_buf struct buf body = {0};
    struct error err;

    if (!waiting.text || !json_same(waiting, world->process.record->waiting))
        return false;
    if (chance(world, 2) && machine_evictable(world->process.machine)) {
        machine_evict(world->process.machine);
        return true;
    }
    if (record_need(world->disk) != NEEDS_DECISION)
        return false;
    json_open(&body, NULL, '{');
    json_put(&body, "id", json_get(waiting, "id"));
    if (json_is(json_get(waiting, "reason"), "effect_in_doubt")) {
        bool happened = world->outside->writes[name_of(call)];
        json_put_str(&body, "decision", happened ? "happened" : "retry");
        if (happened)
            put_result(&body, "result", call);
        world->outside->doubts++;
    } else if (world->outside->approves) {
        json_put_str(&body, "decision", "approve");
        world->outside->approvals++;
    } else {
        machine_cancel(world->process.machine, "operator");
        return true;
    }
    json_close(&body, '}');
    CHECK(machine_decide(world->process.machine, json_of(&body), "operator", true, &err) == 0);
    CHECK(machine_decide(world->process.machine, json_of(&body), "operator", true, &err) < 0);
    return true;
}

/* The next item, or one that has been sent before. */
static void send_mail(struct world *world)
{
    struct sim_mail *mail = &world->outside->mail;
    struct process *process = &world->process;
    int item = chance(world, 4) ? mail->acknowledged + 1 : 1 + (int)chance(world, SIM_MAIL);
    scoped_buf struct buf body = {0};
    char key[16];
    struct error err;

    if (item > SIM_MAIL || item > mail->acknowledged + 1)
        return;
    bool is_message = sim_mail_write(item, &body, key);
    if ((is_message ? machine_take_message : machine_take_signal)(
            process->machine, json_of(&body), &(struct sender){"caller", key}, &err) < 0)
        CHECK(item > mail->acknowledged && strcmp(err.code, "run_ended") == 0);
    else if (item > mail->acknowledged && process->record->event_count == world->disk->event_count)
        mail->acknowledged++;
    else if (item > mail->acknowledged && process->mail_seq <= world->disk->event_count)
        process->mail_seq = process->record->event_count;
}

static bool act_as_caller(struct world *world)
{
    struct machine *machine = world->process.machine;
    int64_t deadline = machine_deadline(machine);

    if (world->outside->cancels && chance(world, 150) == 0)
        machine_cancel(machine, "caller");
    else if (chance(world, 20) == 0)
        send_mail(world);
    else if (deadline && deadline <= world->outside->now && chance(world, 2))
        machine_on_time(machine);
    else
        return false;
    return true;
}

/* The sandbox's node goes away, while the server and its calls go on. */
static bool lose_sandbox(struct world *world)
{
    if (!world->process.starting && !world->process.worker.program)
        return false;
    world->outside->losses++;
    machine_on_sandbox_closed(world->process.machine, &(struct error){.code = "sandbox_lost"});
    return true;
}

static void act(struct world *world)
{
    static bool (*const actions[])(struct world *) = {commit_one, give_slot,      answer_model,
                                                      run_worker, answer_preview, answer_call,
                                                      decide,     answer_question};
    struct machine *machine = world->process.machine;
    uint32_t first = chance(world, countof(actions));

    world->outside->now++;
    for (struct machine_command *command; (command = machine_next_command(machine));) {
        carry_out(world, command);
        machine_command_free(command);
    }
    if (chance(world, 300) == 0) {
        machine_suspend(machine);
        return;
    }
    bool acted = (chance(world, 80) == 0 && lose_sandbox(world)) ||
                 (world->outside->sends_mail && act_as_caller(world));
    for (size_t i = 0; i < countof(actions) && !acted; i++)
        acted = actions[(first + i) % countof(actions)](world);
    if (acted || world->disk_stuck)
        return;
    /* Nothing can happen but time, so a run with no deadline would hang. */
    CHECK(machine_deadline(machine) > 0);
    int64_t before = world->outside->now;
    if (machine_deadline(machine) > world->outside->now)
        world->outside->now = machine_deadline(machine);
    /* Mail comes just in time, or just too late. */
    if (world->outside->sends_mail && chance(world, 2)) {
        world->outside->now += (int64_t)chance(world, 3) - (machine_deadline(machine) > before + 1);
        send_mail(world);
    }
    machine_on_time(machine);
}

struct record *crash_run(struct crash_outside *outside, origin_function *make, struct json body,
                         const struct record *source, int64_t crash_at)
{
    struct world world = {outside, .source = source, .db = begin_database()};
    char id[ID_SIZE];
    struct error err;

    CHECK(policy_read_ceiling((struct json){0}, &world.catalog.ceiling, &err) == 0);
    world.catalog.models = JSON_LITERAL("{\"default\":{}}");
    world.catalog.sandbox = JSON_LITERAL("{\"python\":\"3\"}");
    world.catalog.first_tools = &world.toolset;
    world.toolset.tools = JSON_LITERAL("{" TOOL("charge", "write", "false") "," TOOL(
        "upsert", "write", "true") "," TOOL("lookup", "read", "false") "}");
    id_new("run", id);
    world.disk =
        make(&(struct origin){id, outside->now, "test", body, &world.catalog, source}, &err);
    CHECK(world.disk);
    if (source)
        store_run(world.db, source);
    store_run(world.db, world.disk);
    boot(&world);

    /* Where to crash must not change what happens before it, so it has a generator of its own. */
    uint64_t fate = (uint64_t)crash_at;
    for (int turns = 0; !record_ended(world.disk); turns++) {
        CHECK(turns < 100000);
        if (crash_at && world.disk->event_count >= crash_at) {
            /* Things may go on for a while with nothing more reaching the disk. */
            world.disk_stuck = true;
            for (uint32_t more = draw(&fate, 4); more; more--)
                act(&world);
            world.disk_stuck = false;
            crash(&world);
            crash_at = draw(&fate, 3) ? 0 : world.disk->event_count + 1 + draw(&fate, 8);
        }
        act(&world);
    }
    halt(&world.process);
    CHECK(db_run(world.db, &err, "ROLLBACK", "") == 0);
    return world.disk;
}
