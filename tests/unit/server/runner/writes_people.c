/* The clients, who want their tasks done, and the operator, who reads the service's record. */
#include "tests/unit/server/runner/writes.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "storage/db.h"
#include "storage/tables/journal.h"
#include "storage/tables/runs.h"
#include "tests/unit/check.h"

static bool chance(struct world *world, uint32_t odds)
{
    return sim_chance(&world->sim, odds) == 0;
}

static struct record *load(struct world *world, const char *run)
{
    struct error err;
    struct record *record = journal_load(world->sim.db, run, &err);

    CHECK(record);
    return record;
}

/* The caller writes the body. */
static void prepare(struct world *world, struct client *client, runner_action *command, int runs)
{
    client->command = command;
    client->run_count = runs;
    client->satisfied = false;
    buf_free(&client->body);
    for (int i = 0; i < runs; i++)
        client->runs[i] = (struct attempt){world, ++world->serial};
}

static void follow_up(struct world *world, struct client *client)
{
    prepare(world, client, runner_follow_up, 1);
    buf_printf(&client->body, "{\"task\":\"job-%d%d\"}", world->turn, client->task);
    world->may_reword &= !client->has_forked;
}

static void fork_run(struct world *world, struct client *client, const struct record *source)
{
    static const char *const modes[] = {"", ",\"writes\":\"ask\"", ",\"writes\":\"live\""};
    uint32_t mode = sim_chance(&world->sim, countof(modes));
    int steps = source->step_count - source->earlier_steps;

    prepare(world, client, runner_fork, 1 + chance(world, 2));
    buf_printf(&client->body, "{\"from_step\":%d%s}",
               source->earlier_steps + 1 +
                   (steps ? (int)sim_chance(&world->sim, (uint32_t)steps) : 0),
               modes[mode]);
    client->has_forked = true;
    if (client->task == TASK_MAIN)
        world->may_reword = client->run_count == 1 && mode < 2;
    writes_count(client->run_count == 1 ? "forks" : "concurrent forks");
}

static void put_places(struct buf *out, const char *key, const struct world *world, bool hosts)
{
    json_open(out, key, '[');
    for (const struct place *place = places; place < places + PLACES; place++) {
        int i = 0;
        while (i < ORDERS && world->orders[i].place != place)
            i++;
        if (i < ORDERS && place->is_host == hosts)
            json_put_str(out, NULL, place->target + (hosts ? strlen("https://") : 0));
    }
    json_close(out, ']');
}

/* Only with what the task may need, since a run's first event is much of a schedule's cost. */
static void put_agent(struct buf *out, const char *key, const struct world *world, int task)
{
    json_open(out, key, '{');
    if (!key) {
        json_put_str(out, "name", "helper");
        json_put_str(out, "description", "Helps.");
    }
    json_put_int(out, "max_steps", 40);
    put_places(out, "tools", world, false);
    json_open(out, "policy", '{');
    json_put_int(out, "step_wall_seconds", 600);
    put_places(out, "allow_hosts", world, true);
    json_close(out, '}');
    if (task < TASK_INNER_HELPER && (world->turns > 1 || world->tasks[0][task + 1].part_count)) {
        json_open(out, "agents", '[');
        put_agent(out, NULL, world, task + 1);
        json_close(out, ']');
    }
    json_close(out, '}');
}

void writes_begin_turn(struct world *world)
{
    writes_plan_turn(world);
    world->may_reword = true;
    for (size_t i = 0; i < countof(world->clients); i++) {
        struct client *client = &world->clients[i];
        client->task = i ? TASK_STRANGER : TASK_MAIN;
        client->has_forked = false;
        client->spare_forks = chance(world, 6);
        if (!world->tasks[world->turn][client->task].part_count) {
            client->satisfied = true;
        } else if (world->turn) {
            follow_up(world, client);
            writes_count("follow-ups of a success");
        } else {
            scoped_free char *task = xprintf("job-0%d", client->task);
            prepare(world, client, runner_create, 1);
            json_open(&client->body, NULL, '{');
            json_put_str(&client->body, "task", task);
            put_agent(&client->body, "agent", world, client->task);
            json_close(&client->body, '}');
        }
    }
}

static bool check_answer(const struct world *world, const struct error *err)
{
    if (err && !world->sim.dead && !error_is_ours(err) &&
        strcmp(err->code, "stale_decision") != 0) {
        fprintf(stderr, "%s: %s\n", err->code, err->message);
        CHECK(!"a command was refused");
    }
    return !err && !world->sim.dead;
}

static void on_made(void *arg, const char *run, const struct error *err)
{
    struct attempt *attempt = arg;

    attempt->asking = false;
    attempt->world->has_endings = true;
    if (check_answer(attempt->world, err))
        memcpy(attempt->run, run, strlen(run) + 1);
}

static bool has_ended(struct world *world, const char *run)
{
    struct error err;
    scoped_stmt struct stmt *stmt = db_query(
        world->sim.db, &err,
        "SELECT 1 FROM runs WHERE id = ? AND status IN ('succeeded', 'failed', 'cancelled')", "s",
        run);

    return db_step(world->sim.db, stmt, &err) > 0;
}

static void go_on(struct world *world, struct client *client)
{
    const char *run = client->runs[sim_chance(&world->sim, (uint32_t)client->run_count)].run;
    scoped_record struct record *record = load(world, run);

    memcpy(client->source, run, ID_SIZE);
    if (record->status == RUN_SUCCEEDED && client->spare_forks-- <= 0) {
        client->satisfied = true;
    } else if (record->status == RUN_SUCCEEDED || chance(world, 2)) {
        fork_run(world, client, record);
    } else {
        follow_up(world, client);
        writes_count("follow-ups of a failure");
    }
}

static bool act_for(struct world *world, struct client *client)
{
    int ended = 0;

    for (struct attempt *attempt = client->runs; attempt < client->runs + client->run_count;
         attempt++) {
        if (!*attempt->run && !attempt->asking) {
            scoped_free char *key = xprintf("%d", attempt->serial);
            attempt->asking = true;
            client->command(
                world->runner,
                &(struct run_request){client->command == runner_create ? NULL : client->source,
                                      json_of(&client->body), "client", key, .project = "default"},
                on_made, attempt);
            return true;
        }
        if (*attempt->run && writes_strikes(world, FAULT_CANCEL, 30)) {
            runner_cancel(world->runner, &(struct run_request){attempt->run, .author = "client"},
                          NULL, NULL);
            return true;
        }
        ended += *attempt->run && world->has_endings && has_ended(world, attempt->run);
    }
    if (ended == client->run_count)
        go_on(world, client);
    return ended == client->run_count;
}

bool writes_act_as_client(struct sim *sim)
{
    struct world *world = (struct world *)sim;

    for (size_t i = 0; i < countof(world->clients); i++)
        if (!world->clients[i].satisfied && act_for(world, &world->clients[i]))
            return true;
    world->has_endings = false;
    return false;
}

static bool same_words(struct words one, struct words other)
{
    return one.order == other.order && one.note == other.note && one.header == other.header;
}

void writes_check_wait(struct world *world, const struct record *record, struct json wait)
{
    const struct call *call = record_call(record, json_int(json_get(wait, "call"), 0));
    struct words words = writes_read_request(call->arguments);
    const struct place *place = world->orders[words.order].place;
    scoped_free char *cause = json_strdup(json_get(wait, "cause"));
    scoped_free char *name = xprintf("waits for %s", cause);

    writes_count(name);
    ++*(json_is(json_get(wait, "reason"), "approval") ? &world->approvals : &world->doubts);
    /* Where the service knows its keys, resends come first. */
    if (strcmp(cause, "unknown_outcome") == 0 && place->keeps_keys_ms > HOUR_MS)
        CHECK(json_int(json_get(json_get(wait, "earlier"), "sends"), 0) >= 4);
    /* A declared identity tells writes apart. */
    CHECK(!place->declared || strcmp(cause, "other_unknown") != 0);
    for (int i = call->step->first_call; i < call->number - 1; i++)
        CHECK(record->calls[i]->status != CALL_REJECTED ||
              !same_words(words, writes_read_request(record->calls[i]->arguments)));
}

static void decide_doubt(struct world *world, struct json earlier, struct buf *body)
{
    struct words words = writes_read_request(json_get(earlier, "arguments"));
    scoped_free char *key = json_strdup(json_get(earlier, "key"));
    bool happened = writes_took_place(world, key, words);
    bool harmless = !happened || world->orders[words.order].place->keeps_keys_ms > HOUR_MS;

    if (harmless && chance(world, 2))
        buf_puts(body, "\"retry\"");
    else if (happened)
        buf_printf(body, "\"happened\",\"result\":{\"receipt\":%d}", words.order);
    else
        buf_puts(body, "\"did_not_happen\"");
}

/* The operator stops only a write that was done in other words. Other repeats are the guard's. */
static const char *decide_approval(struct world *world, struct json wait, struct words words)
{
    struct order *order = &world->orders[words.order];
    struct json earlier = json_get(json_get(wait, "earlier"), "arguments");

    if (!order->effects || order->place->declared ||
        same_words(words, (struct words){words.order, order->note, order->header})) {
        order->approved = true;
        return "approve";
    }
    if (earlier.text && !json_is(json_get(wait, "cause"), "key_reused") &&
        writes_read_request(earlier).order == words.order)
        return "same";
    writes_count("rejections");
    /* The fork leaves that record free, and a fork of a later turn would take it, as it should. */
    if (world->clients[0].has_forked)
        world->turns = world->turn + 1;
    return "reject";
}

static void on_decided(void *arg, const char *run, const struct error *err)
{
    struct world *world = arg;

    world->has_waits |= !check_answer(world, err) && (!err || error_is_ours(err));
}

static void decide(void *arg, const char *run, const char *project)
{
    struct world *world = arg;
    scoped_buf struct buf body = {0};

    /* Meanwhile another run may end the doubt. */
    if ((world->operator_is_slow && world->has_waits) || chance(world, 3)) {
        world->has_waits = true;
        return;
    }
    world->has_waits |= world->operator_is_slow;
    scoped_record struct record *record = load(world, run);
    struct json id = json_get(record->waiting, "id");
    buf_printf(&body, "{\"id\":%.*s,\"decision\":", (int)id.len, id.text);
    if (json_is(json_get(record->waiting, "reason"), "effect_in_doubt"))
        decide_doubt(world, json_get(record->waiting, "earlier"), &body);
    else
        buf_printf(&body, "\"%s\"",
                   decide_approval(world, record->waiting,
                                   writes_read_request(record_awaited_call(record)->arguments)));
    buf_puts(&body, "}");
    runner_decide(world->runner,
                  &(struct run_request){run, json_of(&body), "operator", .may_review = true},
                  on_decided, world);
}

bool writes_act_as_operator(struct sim *sim)
{
    struct world *world = (struct world *)sim;
    struct error err;

    if (!world->has_waits || (world->operator_is_slow && sim->jobs.count) || !chance(world, 3))
        return false;
    world->has_waits = false;
    CHECK(runs_with_status(sim->db, "waiting", decide, world, &err) == 0);
    return true;
}
