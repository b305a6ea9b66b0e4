/*
 * The real runner and scheduler, with several runs at once, against callers, an operator and every
 * kind of fault. Usage: [SEEDS [FIRST]].
 */
#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/request/projects.h"
#include "server/runner/live.h"
#include "storage/tables/journal.h"
#include "storage/tables/runs.h"
#include "tests/unit/check.h"
#include "tests/unit/server/runner/sim_queueing.h"

#define SEEDS 40
#define SLOTS 2
#define UNLUCKY_TURNS 4000
#define MAX_TURNS 400000
/* The first task calls the last two, as sub-agents. */
#define CALLERS (SIM_TASKS - 2)

#define TOOL(name, effect, idempotent, schema)                                            \
    "\"" name "\":{\"name\":\"" name "\",\"description\":\"\",\"parameters\":" schema "," \
    "\"effect\":\"" effect "\",\"idempotent\":" idempotent "}"

/* A run that is granted `search` has all its inputs fed off the loop. */
static const char tools[] =
    "{" TOOL("charge", "write", "false", "{}") "," TOOL("upsert", "write", "true", "{}") "," TOOL(
        "lookup", "read", "false", "{}") "," TOOL("search", "read", "false",
                                                  "{\"pattern\":\"a\"}") "}";

struct caller {
    struct world *world;
    struct buf request;
    char key[16];
    const char *project;
    bool revoked;      /* It cancels from the callback that acknowledges its run, as a chat does. */
    bool cancels;      /* At some other moment. */
    char run[ID_SIZE]; /* Once acknowledged. */
    bool cancel_acknowledged;
    int asking;
    struct sim_mail *mail; /* NULL unless it sends any. */
};

struct world {
    struct sim sim;
    struct runner_observer observer;
    struct runner_parts parts;
    struct runner *runner;
    struct caller callers[CALLERS];
    int unanswered, sandboxes;
    bool stopping, stopped;
    bool news; /* The operator has something to look at. */
    char locked[ID_SIZE];
};

static struct {
    struct sim_counts faults;
    struct sim_mail_counts mail;
    int waits_for_keys;
    int crashes, restarts, cancels, revocations, decisions, repeats, locks, delays, sub_agents,
        broken, restored, unrestored;
} totals;

static struct record *load(struct world *world, const char *run)
{
    struct error err;
    struct record *record = journal_load(world->sim.db, run, &err);

    CHECK(record);
    return record;
}

/* Returns whether the caller hears of success. */
static bool note_answer(struct world *world, const struct error *err)
{
    CHECK(world->unanswered-- > 0 && !world->sim.in_callback);
    CHECK(!err || error_is_ours(err) || err->kind == ERR_CONFLICT ||
          ((world->stopping || world->sim.dead) && strcmp(err->code, "shutting_down") == 0));
    return !err && !world->sim.dead;
}

static void on_cancelled(void *arg, const char *run, const struct error *err)
{
    struct caller *caller = arg;

    caller->asking--;
    if (!note_answer(caller->world, err))
        return;
    scoped_record struct record *record = load(caller->world, run);
    CHECK(record_ended(record) || record->stopping.text);
    caller->cancel_acknowledged = true;
    totals.cancels++;
}

static void cancel(struct caller *caller)
{
    caller->asking++;
    caller->world->unanswered++;
    runner_cancel(caller->world->runner, &(struct run_request){caller->run, .author = "caller"},
                  on_cancelled, caller);
}

static void on_created(void *arg, const char *run, const struct error *err)
{
    struct caller *caller = arg;

    caller->asking--;
    if (!note_answer(caller->world, err))
        return;
    record_free(load(caller->world, run));
    CHECK(!*caller->run || strcmp(caller->run, run) == 0);
    totals.repeats += *caller->run != '\0';
    memcpy(caller->run, run, strlen(run) + 1);
    if (caller->revoked) {
        totals.revocations++;
        cancel(caller);
    }
}

static void create(struct caller *caller)
{
    caller->asking++;
    caller->world->unanswered++;
    runner_create(caller->world->runner,
                  &(struct run_request){NULL, json_of(&caller->request), "caller", caller->key,
                                        .project = caller->project},
                  on_created, caller);
}

struct posting {
    struct caller *caller;
    int item;
};

static void on_posted(void *arg, const char *run, const struct error *err)
{
    scoped_free struct posting *posting = arg;
    struct caller *caller = posting->caller;

    caller->asking--;
    if (note_answer(caller->world, err)) {
        scoped_record struct record *record = load(caller->world, run);
        CHECK(record->mailbox.signal_count + record->mailbox.message_count >= posting->item);
        caller->mail->acknowledged += posting->item > caller->mail->acknowledged;
    } else if (err && err->kind == ERR_CONFLICT) {
        CHECK(strcmp(err->code, "run_ended") == 0 && posting->item > caller->mail->acknowledged);
        caller->mail->refused = true;
    }
}

static void post(struct caller *caller)
{
    struct posting *posting = xnew(struct posting, caller, caller->mail->acknowledged + 1);
    scoped_buf struct buf body = {0};
    char key[16];
    runner_action *send =
        sim_mail_write(posting->item, &body, key) ? runner_message : runner_signal;

    caller->asking++;
    caller->world->unanswered++;
    send(caller->world->runner, &(struct run_request){caller->run, json_of(&body), "caller", key},
         on_posted, posting);
}

/* Callers ask until they are answered, and some are impatient. */
static bool call(struct sim *sim)
{
    struct world *world = (struct world *)sim;
    struct caller *caller = &world->callers[sim_chance(sim, CALLERS)];

    if (caller->asking > (sim_chance(sim, 4) == 0) || sim_chance(sim, 8))
        return false;
    if (!*caller->run)
        create(caller);
    else if (!caller->cancel_acknowledged &&
             (caller->revoked || (caller->cancels && sim_chance(sim, 6) == 0)))
        cancel(caller);
    else if (caller->mail && !caller->mail->refused && caller->mail->acknowledged < SIM_MAIL &&
             sim_chance(sim, 3) == 0)
        post(caller);
    else
        return false;
    return true;
}

static void on_decided(void *arg, const char *run, const struct error *err)
{
    struct world *world = arg;

    totals.decisions += note_answer(world, err);
    world->news |= err && err->kind != ERR_CONFLICT;
}

/* The operator sees only what is on disk, and looks the truth up in the tool's own books. */
static void decide(void *arg, const char *run, const char *project)
{
    struct world *world = arg;
    scoped_record struct record *record = load(world, run);
    const struct call *call = record_awaited_call(record);
    scoped_buf struct buf body = {0};

    if (record->waiting.text && !record_in_outage(record) && record_need(record) != NEEDS_DECISION)
        return;
    json_open(&body, NULL, '{');
    json_put(&body, "id", json_get(record->waiting, "id"));
    if (json_is(json_get(record->waiting, "reason"), "effect_in_doubt")) {
        struct json earlier = json_get(json_get(record->waiting, "earlier"), "arguments");
        struct json doubted = earlier.text ? earlier : call->arguments;
        int name = (int)json_int(json_get(doubted, "name"), 0);
        bool happened = world->sim.tasks[json_int(json_get(doubted, "program"), 0)].writes[name];
        json_put_str(&body, "decision", happened ? "happened" : "retry");
        if (happened)
            json_put_int(&body, "result", sim_result(name));
    } else {
        json_put_str(&body, "decision", "approve");
    }
    json_close(&body, '}');
    for (uint32_t clicks = 1 + sim_chance(&world->sim, 2); clicks; clicks--) {
        world->unanswered++;
        runner_decide(world->runner,
                      &(struct run_request){run, json_of(&body), "operator", .may_review = true},
                      on_decided, world);
    }
}

static bool operate(struct sim *sim)
{
    struct world *world = (struct world *)sim;
    struct error err;

    if (!world->news || sim_chance(sim, 8))
        return false;
    world->news = false;
    CHECK(runs_with_status(sim->db, "waiting", decide, world, &err) == 0);
    return true;
}

static void *prepare_rows(void *arg, const char *project, const struct record *record,
                          int64_t after)
{
    return xalloc(1); /* So that the sanitizer sees it if a commit goes unreported. */
}

static int store_rows(struct db *db, void *rows, struct error *err)
{
    CHECK(rows);
    return 0;
}

static void on_committed(void *arg, void *rows, const struct commit_report *report)
{
    struct world *world = arg;

    free(rows);
    if (!report || report->err)
        return;
    world->news |= report->record->status == RUN_WAITING;
    totals.delays += json_present(report->record->delay);
}

static void on_replied(void *arg, const char *model, const struct model_reply *reply, int64_t ms)
{
    CHECK(ms >= 0);
}

static void on_sandboxes_changed(void *arg, int change)
{
    ((struct world *)arg)->sandboxes += change;
}

static void boot(struct world *world)
{
    struct error err;

    world->stopping = world->stopped = world->sim.dead = false;
    world->news = true;
    *world->locked = '\0';
    while (!(world->runner = runner_new(&world->parts, &err)))
        CHECK(world->sim.unlucky);
}

/* Nothing more reaches the disk or a caller, and nothing is left behind. */
static void halt(struct world *world)
{
    struct sim *sim = &world->sim;

    sim->dead = true;
    runner_free(world->runner);
    CHECK(!world->unanswered && !world->sandboxes);
    CHECK(!sim->jobs.count && !sim->timers.count && !sim->replies.count && !sim->calls.count &&
          !sim->sandboxes.count && !sim->previews.count);
}

static void on_stopped(void *arg)
{
    ((struct world *)arg)->stopped = true;
}

static void toggle_lock(struct world *world)
{
    const char *family = world->callers[sim_chance(&world->sim, CALLERS)].run;
    struct error busy;

    if (*world->locked) {
        runner_unlock_family(world->runner, world->locked);
        *world->locked = '\0';
    } else if (world->sim.unlucky && *family &&
               runner_lock_family(world->runner, family, &busy) == 0) {
        memcpy(world->locked, family, ID_SIZE);
        totals.locks++;
    }
}

/* Spells begin only while the world is unlucky, and all end. */
static void cause_faults(struct world *world)
{
    struct sim *sim = &world->sim;

    if (sim_chance(sim, sim->disk_full ? 150 : 1500) == 0)
        sim->disk_full = sim->unlucky && !sim->disk_full;
    if (sim_chance(sim, sim->scarce ? 150 : 1000) == 0)
        sim->scarce = sim->unlucky && !sim->scarce;
    if (sim_chance(sim, 100) == 0)
        toggle_lock(world);
    if (sim->unlucky && !world->stopping && sim_chance(sim, 3000) == 0) {
        world->stopping = true;
        runner_stop(world->runner, on_stopped, world);
    }
    if (world->stopped || (sim->unlucky && sim_chance(sim, 1200) == 0)) {
        ++*(world->stopped ? &totals.restarts : &totals.crashes);
        halt(world);
        sim->now += 60000;
        boot(world);
    }
}

static void act(struct world *world)
{
    static sim_action *const actions[] = {
        sim_advance_job, sim_fire_timer,     sim_reply, sim_advance_job, sim_run_worker,
        sim_answer_call, sim_answer_preview, call,      sim_fire_timer,  operate};
    struct sim *sim = &world->sim;
    uint32_t first = sim_chance(sim, countof(actions));

    sim->now += sim_chance(sim, 4) == 0;
    for (size_t i = 0; i < countof(actions); i++)
        if (actions[(first + i) % countof(actions)](sim))
            return;
    sim_wait(sim);
}

static void count_run(void *count, const char *run, const char *project)
{
    ++*(int *)count;
}

/* Every run has ended and left memory, with only the runner's own two timers left. */
static bool is_over(struct world *world)
{
    int unfinished = 0;
    struct error err;

    for (int i = 0; i < CALLERS; i++)
        if (!*world->callers[i].run)
            return false;
    if (world->sim.unlucky || world->unanswered || world->sim.timers.count > 2)
        return false;
    for (int status = RUN_QUEUED; status <= RUN_WAITING; status++)
        CHECK(runs_with_status(world->sim.db, run_status_names[status], count_run, &unfinished,
                               &err) == 0);
    return !unfinished;
}

/* Checks that each of the program's writes took place, and returns what its answer must be. */
static int64_t check_books(const struct sim *sim, const struct sim_task *task)
{
    int64_t state = 0;

    for (int i = 0; i < task->program.step_count; i++) {
        const struct sim_step *step = &task->program.steps[i];
        int64_t gained = 0;
        for (int thread = 0; thread < SIM_THREADS; thread++) {
            for (const struct sim_call *made = step->threads[thread]; made->target; made++) {
                bool is_agent = strcmp(made->target, "helper") == 0;
                if (sim_call_waits(made))
                    continue;
                gained +=
                    is_agent ? check_books(sim, &sim->tasks[made->name]) : sim_result(made->name);
                totals.sub_agents += is_agent;
                CHECK(task->writes[made->name] ==
                      (!is_agent && strcmp(made->target, "lookup") != 0));
            }
        }
        if (step->ending != SIM_HANGS)
            state = (state * 31 + gained + i + 1) % 1000003;
    }
    return state;
}

static void check_outcome(struct world *world, int number)
{
    const struct caller *caller = &world->callers[number];
    scoped_record struct record *record = load(world, caller->run);

    for (int64_t i = 0; i < record->event_count; i++)
        totals.unrestored += record->events[i].type == EVENT_RESUME_FAILED;
    totals.restored += json_is(json_get(record->resumed, "way"), "restored");
    sim_mail_check(&world->sim.tasks[number].mail, record, &totals.mail);
    if (record->status == RUN_CANCELLED && (caller->revoked || caller->cancels))
        return;
    if (world->sim.tasks[number].poisoned) {
        CHECK(json_is(json_get(json_get(record->finished, "error"), "code"), "internal_error"));
        totals.broken++;
        return;
    }
    if (record->status != RUN_SUCCEEDED)
        fprintf(stderr, "%.*s\n", (int)record->finished.len, record->finished.text);
    CHECK(record->status == RUN_SUCCEEDED);
    CHECK(json_int(json_get(record->finished, "answer"), -1) ==
          check_books(&world->sim, &world->sim.tasks[number]));
}

static void make_callers(struct world *world)
{
    static const char *const approvals[] = {"never", "never", "writes", "every_step"};
    struct sim *sim = &world->sim;

    for (int i = 0; i < SIM_TASKS; i++) {
        sim_program_generate(&sim->tasks[i].program, &sim->seed);
        sim->tasks[i].program.number = i;
        if (sim_chance(sim, 3) == 0)
            sim_program_add_waits(&sim->tasks[i].program, &sim->seed);
    }
    sim->tasks[0].program = (struct sim_program){
        1,
        {{.threads = {{{"helper", CALLERS}},
                      {{"charge", 0}, {"helper", CALLERS + 1}},
                      {{"wait_for_signal", 3}, {"sleep", 2}, {"charge", 1}}}}}};
    for (int i = 0; i < CALLERS; i++) {
        struct caller *caller = &world->callers[i];
        *caller =
            (struct caller){world, .project = i % 3 ? "default" : "other",
                            .revoked = sim_chance(sim, 6) == 0, .cancels = sim_chance(sim, 6) == 0};
        caller->mail = sim_chance(sim, 2) ? &sim->tasks[i].mail : NULL;
        sim->tasks[i].poisoned = sim_chance(sim, 12) == 0;
        snprintf(caller->key, sizeof(caller->key), "key-%d", i);
        scoped_free char *granted =
            xprintf("\"tools\":[\"charge\",\"upsert\",\"lookup\",\"sleep\",\"wait_for_signal\"%s]",
                    sim_chance(sim, 2) ? ",\"search\"" : "");
        buf_printf(&caller->request,
                   "{\"task\":\"%d\",\"agent\":{%s,"
                   "\"agents\":[{\"name\":\"helper\",\"description\":\"Helps.\",%s}],"
                   "\"policy\":{\"approval\":\"%s\",\"step_wall_seconds\":5}}}",
                   i, granted, granted, approvals[sim_chance(sim, countof(approvals))]);
        sim_add_queueing(sim, &caller->request);
    }
}

static void simulate(uint64_t seed, const struct runner_parts *parts)
{
    scoped_free struct world *world = xalloc(sizeof(*world));

    world->sim = (struct sim){seed, .now = 1000000, .unlucky = true, .counts = &totals.faults};
    world->observer = (struct runner_observer){prepare_rows, store_rows,           on_committed,
                                               on_replied,   on_sandboxes_changed, world};
    world->parts = *parts;
    world->parts.environment = &world->sim.environment;
    world->parts.observer = &world->observer;
    sim_open(&world->sim);
    make_callers(world);
    boot(world);
    for (int turn = 0; turn % 64 || !is_over(world); turn++) {
        CHECK(turn < MAX_TURNS);
        CHECK(world->sim.replies.count + world->sim.previews.count <= SLOTS);
        world->sim.unlucky = turn < UNLUCKY_TURNS;
        cause_faults(world);
        act(world);
    }
    for (int i = 0; i < CALLERS; i++) {
        check_outcome(world, i);
        buf_free(&world->callers[i].request);
    }
    totals.waits_for_keys += sim_check_queueing(&world->sim);
    halt(world);
    sim_close(&world->sim);
}

int main(int argc, char **argv)
{
    uint64_t seeds = argc > 1 ? strtoul(argv[1], NULL, 10) : SEEDS;
    uint64_t first = argc > 2 ? strtoul(argv[2], NULL, 10) : 1;
    struct catalog whole = {.models = JSON_LITERAL("{\"default\":{\"outage_wait_seconds\":86400}}"),
                            .first_tools = &(struct toolset){{tools, sizeof(tools) - 1}},
                            .sandbox = JSON_LITERAL(SIM_SANDBOX)};
    scoped_buf struct buf pem = {0};
    struct error err;

    log_set_level(LOG_LEVEL_ERROR + 1);
    CHECK(policy_read_ceiling((struct json){0}, &whole.ceiling, &err) == 0);
    CHECK(seal_key_generate(&pem, &err) == 0);
    struct seal_key *key = seal_key_parse(&pem);
    struct projects *projects =
        projects_new(JSON_LITERAL("{\"other\":{\"max_active_runs\":1,\"models\":[\"default\"],"
                                  "\"tools\":[\"charge\",\"upsert\",\"lookup\",\"search\"]}}"),
                     &whole, &err);
    CHECK(projects);
    struct runner_parts parts = {NULL, NULL, projects, key, live_new(), SLOTS, .keep = {60000, 1}};
    for (uint64_t seed = first; seed < first + seeds; seed++) {
        fprintf(stderr, "seed %ju\n", (uintmax_t)seed);
        simulate(seed, &parts);
    }
    live_free(parts.live);
    projects_free(projects);
    seal_key_free(key);

#define SEEN(count) CHECK(printf("%s: %d\n", #count, totals.count) && (totals.count || argc > 2))
    SEEN(crashes);
    SEEN(restarts);
    SEEN(cancels);
    SEEN(revocations);
    SEEN(decisions);
    SEEN(repeats);
    SEEN(locks);
    SEEN(waits_for_keys);
    SEEN(delays);
    SEEN(sub_agents);
    SEEN(broken);
    SEEN(restored);
    SEEN(unrestored);
    SEEN(mail.signals);
    SEEN(mail.put_back);
    SEEN(mail.timeouts);
    SEEN(mail.sleeps);
    SEEN(mail.interrupts);
    SEEN(mail.messages);
    SEEN(mail.held_answers);
    SEEN(mail.parkings);
    SEEN(faults.failed_commits);
    SEEN(faults.failed_reads);
    SEEN(faults.off_loop);
    SEEN(faults.refused_starts);
    SEEN(faults.lost_sandboxes);
    SEEN(faults.outages);
    return 0;
}
