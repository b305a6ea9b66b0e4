/*
 * Seeded schedules of writes.h. In each, every run ends, the service's effects are those that the
 * program intends, and nobody is asked unless a fault calls for it.
 * Usage: [SCHEDULES [FIRST]]. One schedule alone prints its journals.
 */
#include "base/log.h"
#include "base/mem.h"
#include "server/journal/seal.h"
#include "server/request/projects.h"
#include "server/runner/live.h"
#include "storage/db.h"
#include "storage/tables/runs.h"
#include "tests/unit/check.h"
#include "tests/unit/server/runner/writes.h"

#include <signal.h>
#include <sqlite3.h>
#include <sys/param.h>
#include <unistd.h>

#define SCHEDULES 200
#define COVERING_SCHEDULES 3000
#define MAX_ACTIONS 100000

#define TOOL(name, settings)                                                      \
    "\"" name "\":{\"name\":\"" name "\",\"description\":\"\",\"parameters\":{}," \
    "\"effect\":\"write\"" settings "}"

/* clang-format off */
static const char tools[] = "{"
    TOOL("charge", "") ","
    TOOL("upsert", ",\"idempotent\":true") ","
    TOOL("reserve", ",\"idempotent\":true,\"idempotency_window_seconds\":30") ","
    TOOL("notify", ",\"errors_in_doubt\":true") ","
    TOOL("ship", ",\"identity\":[\"order\"]") ","
    TOOL("enrol", ",\"identity\":[\"order\"],\"identity_scope\":\"project\"") "}";
/* clang-format on */

static const char ceiling[] = "{\"step_wall_seconds\":600,\"allow_hosts\":[\"plain.example\","
                              "{\"host\":\"keyed.example\",\"idempotent\":true},"
                              "{\"host\":\"busy.example\",\"refusal_statuses\":[503]}]}";

/* A schedule has one kind of fault, none, or several. */
enum {
    NO_FAULT = FAULT_REWORDING,
    SEVERAL_FAULTS,
};

static struct kind {
    const char *name;
    bool needs_nobody;
    int schedules, faults, waited, doubts, approvals;
} kinds[] = {
    [FAULT_REFUSAL] = {"refusal", true},
    [FAULT_5XX_BEFORE] = {"5xx before the work"},
    [FAULT_5XX_AFTER] = {"5xx after the work"},
    [FAULT_HANG_UP_BEFORE] = {"hang-up before the work"},
    [FAULT_HANG_UP_AFTER] = {"hang-up after the work"},
    [FAULT_SLOW_REPLY] = {"slow reply", true},
    [FAULT_CRASH] = {"server crash"},
    [FAULT_DATABASE] = {"database error", true},
    [FAULT_LOST_SANDBOX] = {"lost sandbox", true},
    [FAULT_KILLED_STEP] = {"killed step"},
    [FAULT_TYPO] = {"step that raises", true},
    [FAULT_MODEL_ERROR] = {"model error"},
    [FAULT_CANCEL] = {"cancel"},
    [NO_FAULT] = {"none", true},
    [SEVERAL_FAULTS] = {"several, and other words"},
};

/* COVERING_SCHEDULES must come upon each of these. */
static struct {
    const char *name;
    int count;
} covered[] = {
    {"deliberate repeats"},
    {"abandoned calls"},
    {"resends"},
    {"warnings of a repeat"},
    {"failed sub-agents"},
    {"forks"},
    {"concurrent forks"},
    {"follow-ups of a success"},
    {"follow-ups of a failure"},
    {"keys that the code used twice"},
    {"rejections"},
    {"doubts ended by another run"},
    {"waits for unknown_outcome"},
    {"waits for other_unknown"},
    {"waits for near_match"},
    {"waits for reworded"},
    {"waits for killed_step"},
    {"waits for key_reused"},
    {"waits for new_write"},
};

/* These have found faults, or are the first to fail without some rule of the guard. */
static const uint64_t kept_seeds[] = {233, 261, 333, 351,  365,  368,   496,
                                      679, 838, 881, 1444, 2047, 29312, 57778};

static bool verbose;
static char failure[64];

void writes_count(const char *what)
{
    size_t i = 0;

    while (strcmp(covered[i].name, what) != 0)
        CHECK(++i < countof(covered));
    covered[i].count++;
}

bool writes_strikes(struct world *world, enum fault fault, uint32_t odds)
{
    if (!(world->faults >> fault & 1) || !world->faults_left || sim_chance(&world->sim, odds))
        return false;
    world->faults_left--;
    if (verbose)
        fprintf(stderr, "fault: %s\n", kinds[fault].name);
    return true;
}

static void *prepare_rows(void *arg, const char *project, const struct record *record,
                          int64_t after)
{
    return NULL;
}

static int store_rows(struct db *db, void *rows, struct error *err)
{
    return 0;
}

static void note_ending(struct world *world, const struct record *record)
{
    struct json code = json_get(json_get(record->finished, "error"), "code");

    world->has_endings = true;
    if (record->status != RUN_FAILED)
        return;
    /* A parent fails if its sub-agent was stopped while a write was in doubt. */
    if (!json_is(code, "model_error") && !json_is(code, "effect_in_doubt")) {
        fprintf(stderr, "%.*s\n", (int)record->finished.len, record->finished.text);
        CHECK(!"a run failed with no cause");
    }
    if (json_present(record->parent))
        writes_count("failed sub-agents");
}

static void on_committed(void *arg, void *rows, const struct commit_report *report)
{
    struct world *world = arg;

    for (int64_t i = report ? report->after : 0; report && !report->err && i < report->through;
         i++) {
        const struct journal_event *event = &report->record->events[i];
        if (verbose)
            fprintf(stderr, "%jd %s %s %.*s\n", (intmax_t)event->at, report->record->id + 24,
                    event_type_names[event->type], (int)event->data.len, event->data.text);
        world->has_waits |= event->type == EVENT_RUN_WAITING;
        if (event->type == EVENT_RUN_WAITING)
            writes_check_wait(world, report->record, event->data);
        else if (event->type == EVENT_RUN_FINISHED)
            note_ending(world, report->record);
        else if (event->type == EVENT_CALL_ABANDONED && report->after)
            writes_count("abandoned calls");
        else if (event->type == EVENT_RUN_DECIDED &&
                 json_is(json_get(event->data, "decision"), "resolved"))
            writes_count("doubts ended by another run");
    }
}

static void on_replied(void *arg, const char *model, const struct model_reply *reply, int64_t ms)
{
}

static void on_sandboxes_changed(void *arg, int change)
{
}

static void boot(struct world *world, const struct runner_parts *parts)
{
    struct error err;

    world->sim.dead = world->sim.unlucky = false;
    world->has_waits = world->has_endings = true;
    world->runner = runner_new(parts, &err);
    CHECK(world->runner);
}

static void halt(struct world *world)
{
    world->sim.dead = true;
    runner_free(world->runner);
}

static void cause_faults(struct world *world, const struct runner_parts *parts)
{
    struct sim *sim = &world->sim;

    if (sim->unlucky ? sim_chance(sim, 100) == 0 : writes_strikes(world, FAULT_DATABASE, 20))
        sim->unlucky = !sim->unlucky;
    if (writes_strikes(world, FAULT_CRASH, sim->calls.count ? 12 : 150)) {
        halt(world);
        /* Within the window of `reserve`, or long after it. */
        sim->now += sim_chance(sim, 2) ? 1000 : 120000;
        boot(world, parts);
    }
}

static void act(struct sim *sim)
{
    static sim_action *const actions[] = {
        sim_advance_job,      sim_fire_timer,        writes_reply,   sim_advance_job,
        writes_run_worker,    writes_serve,          sim_fire_timer, sim_answer_preview,
        writes_act_as_client, writes_act_as_operator};
    uint32_t first = sim_chance(sim, countof(actions));

    sim->now += sim_chance(sim, 4) == 0;
    for (size_t i = 0; i < countof(actions); i++)
        if (actions[(first + i) % countof(actions)](sim))
            return;
    int64_t next = MIN(writes_next_timeout(sim), writes_next_reply(sim));
    sim_wait(sim);
    sim->now = MIN(sim->now, next);
}

static void refuse_unfinished(void *arg, const char *run, const char *project)
{
    CHECK(!"a run has not ended");
}

static void check_turn(const struct world *world)
{
    struct error err;

    for (int status = RUN_QUEUED; status <= RUN_WAITING; status++)
        CHECK(runs_with_status(world->sim.db, run_status_names[status], refuse_unfinished, NULL,
                               &err) == 0);
    for (int i = 0; i < ORDERS; i++) {
        const struct order *order = &world->orders[i];
        if (order->effects != order->intended)
            fprintf(stderr, "order %d at %s was lost\n", i, order->place->target);
        CHECK(order->effects == order->intended);
    }
}

static struct kind *choose_faults(struct world *world)
{
    struct sim *sim = &world->sim;
    uint32_t kind = sim_chance(sim, 2) ? SEVERAL_FAULTS : sim_chance(sim, SEVERAL_FAULTS);

    world->faults = kind < NO_FAULT ? 1U << kind : 0;
    world->faults_left = 1 + (int)sim_chance(sim, 4);
    if (kind == SEVERAL_FAULTS) {
        for (uint32_t count = 2 + sim_chance(sim, 4); count; count--)
            world->faults |= 1U << sim_chance(sim, FAULT_REWORDING);
        world->faults |= (sim_chance(sim, 4) ? 1U : 0U) << FAULT_REWORDING;
        world->faults_left += 4;
    }
    return &kinds[kind];
}

static void simulate(uint64_t seed, const struct sim *empty, struct runner_parts parts)
{
    scoped_free struct world *world = xalloc(sizeof(*world));
    const struct runner_observer observer = {prepare_rows, store_rows,           on_committed,
                                             on_replied,   on_sandboxes_changed, world};
    struct sim *sim = &world->sim;
    struct error err;

    snprintf(failure, sizeof(failure), "in schedule %ju\n", (uintmax_t)seed);
    *sim = *empty;
    sim->seed = seed * 0x9E3779B97F4A7C15;
    sim->environment.arg = sim;
    parts.environment = &sim->environment;
    parts.observer = &observer;
    parts.max_active_runs = 1 + (int)sim_chance(sim, 4);
    world->operator_is_slow = sim_chance(sim, 2);
    CHECK(db_run(sim->db, &err, "BEGIN", "") == 0);
    struct kind *kind = choose_faults(world);
    kind->faults += world->faults_left;
    writes_choose_orders(world);
    boot(world, &parts);
    for (world->turns = sim_chance(sim, 5) ? 1 : TURNS; world->turn < world->turns; world->turn++) {
        writes_begin_turn(world);
        for (int actions = 0; !world->clients[0].satisfied || !world->clients[1].satisfied;
             actions++) {
            CHECK(actions < MAX_ACTIONS);
            cause_faults(world, &parts);
            act(sim);
            CHECK(!kind->needs_nobody || world->doubts + world->approvals == 0);
        }
        check_turn(world);
    }
    halt(world);
    CHECK(db_run(sim->db, &err, "ROLLBACK", "") == 0);

    kind->schedules++;
    kind->faults -= world->faults_left;
    kind->waited += world->doubts + world->approvals > 0;
    kind->doubts += world->doubts;
    kind->approvals += world->approvals;
    for (size_t i = 0; i < countof(world->clients); i++)
        buf_free(&world->clients[i].body);
    for (int i = 0; i < world->send_count; i++) {
        free(world->sends[i].key);
        free(world->sends[i].effect_id);
        free(world->sends[i].bytes);
    }
}

static bool has_covered_all(void)
{
    for (size_t i = 0; i < countof(covered); i++)
        if (!covered[i].count)
            return false;
    return true;
}

static void report(void)
{
    printf("%-26s%10s%10s%12s%10s%10s\n", "Fault", "Schedules", "Faults", "With waits", "Doubts",
           "Approvals");
    for (const struct kind *kind = kinds; kind < kinds + countof(kinds); kind++)
        printf("%-26s%10d%10d%12d%10d%10d\n", kind->name, kind->schedules, kind->faults,
               kind->waited, kind->doubts, kind->approvals);
    for (size_t i = 0; i < countof(covered); i++)
        printf("%s: %d\n", covered[i].name, covered[i].count);
    fflush(stdout);
}

static void on_abort(int number)
{
    if (write(STDERR_FILENO, failure, strlen(failure)) < 0)
        _exit(1);
}

int main(int argc, char **argv)
{
    uint64_t schedules = argc > 1 ? strtoul(argv[1], NULL, 10) : SCHEDULES;
    uint64_t first = argc > 2 ? strtoul(argv[2], NULL, 10) : 1;
    struct catalog whole = {.models = JSON_LITERAL("{\"default\":{}}"),
                            .first_tools = &(struct toolset){{tools, sizeof(tools) - 1}},
                            .sandbox = JSON_LITERAL(SIM_SANDBOX)};
    struct sim empty = {.now = 1000000, .counts = &(struct sim_counts){0}};
    scoped_buf struct buf pem = {0};
    struct error err;

    verbose = schedules == 1;
    signal(SIGABRT, on_abort);
    log_set_level(LOG_LEVEL_ERROR + 1);
    CHECK(sqlite3_config(SQLITE_CONFIG_SINGLETHREAD) == SQLITE_OK);
    sim_open(&empty);
    struct runner_sandbox sandbox = *empty.environment.sandbox;
    writes_use_worker(&sandbox);
    empty.environment.sandbox = &sandbox;
    empty.environment.model = &writes_model;
    empty.environment.tools = &writes_tools;
    CHECK(policy_read_ceiling((struct json){ceiling, sizeof(ceiling) - 1}, &whole.ceiling, &err) ==
          0);
    CHECK(seal_key_generate(&pem, &err) == 0);
    struct seal_key *key = seal_key_parse(&pem);
    struct projects *projects = projects_new((struct json){0}, &whole, &err);
    CHECK(projects);
    const struct runner_parts parts = {NULL, NULL, projects, key, live_new()};
    uint64_t seed = first;
    /* A change to the runner deals the schedules anew, so the usual share has no fixed end. */
    while (seed < first + schedules ||
           (argc == 1 && seed <= COVERING_SCHEDULES && !has_covered_all()))
        simulate(seed++, &empty, parts);
    for (size_t i = 0; argc == 1 && i < countof(kept_seeds); i++)
        simulate(kept_seeds[i], &empty, parts);
    *failure = '\0';
    report();
    CHECK(has_covered_all() || argc > 2 || seed <= COVERING_SCHEDULES);
    live_free(parts.live);
    projects_free(projects);
    seal_key_free(key);
    sim_close(&empty);
    return 0;
}
