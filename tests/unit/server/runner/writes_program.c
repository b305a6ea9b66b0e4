/* The programs, and the model that writes them down, again and again. */
#include "tests/unit/server/runner/writes.h"

#include "base/mem.h"
#include "tests/unit/check.h"

#define CODE "code %d %d %d %d %d %d %d"

static int chance(struct world *world, int bound)
{
    return (int)sim_chance(&world->sim, (uint32_t)bound);
}

/* Few places and amounts, so that different writes look alike. */
void writes_choose_orders(struct world *world)
{
    const int used[] = {chance(world, PLACES), chance(world, PLACES), chance(world, PLACES)};
    int count = 1 + chance(world, countof(used));

    for (int i = 0; i < ORDERS; i++)
        world->orders[i] = (struct order){&places[used[chance(world, count)]], chance(world, 2)};
}

struct planner {
    struct world *world;
    int used; /* Orders. */
    bool delegated[TASKS];
};

/* Most are new, and the rest are deliberate repeats. */
static int next_order(struct planner *planner)
{
    if (planner->used == ORDERS || (planner->used && chance(planner->world, 5) == 0))
        return chance(planner->world, planner->used);
    return planner->used++;
}

static struct action plan_action(struct planner *planner, int task)
{
    struct world *world = planner->world;
    struct action action = {WRITE, .habit = (enum habit)chance(world, INSISTS)};

    if (task < TASK_INNER_HELPER && !planner->delegated[task + 1] && chance(world, 7) == 0) {
        planner->delegated[task + 1] = true;
        return (struct action){DELEGATE, task + 1, action.habit};
    }
    action.number = next_order(planner);
    action.sets_key = chance(world, 2);
    action.changes_header = world->faults >> FAULT_REWORDING & 1 && chance(world, 2);
    action.shares_key = world->faults >> FAULT_REWORDING & 1 && chance(world, 2);
    return action;
}

static bool has_action(const struct action *thread, struct action action)
{
    for (; thread->kind; thread++)
        if (thread->kind == action.kind && thread->number == action.number)
            return true;
    return false;
}

/* When a step runs again, like calls of two threads may swap their results. So threads make the
 * same call only if they do the same with it. */
static void plan_part(struct planner *planner, int task, struct part *part)
{
    struct world *world = planner->world;

    part->threads[0][0] = plan_action(planner, task);
    if (chance(world, 8) == 0) {
        part->threads[0][0].habit = INSISTS;
        part->threads[0][0].changes_header = part->threads[0][0].sets_key = false;
        part->threads[1][0] = part->threads[0][0];
        return;
    }
    for (int i = 1, count = 1 + chance(world, ACTIONS); i < count; i++)
        part->threads[0][i] = plan_action(planner, task);
    if (chance(world, 3) == 0) {
        struct action action = plan_action(planner, task);
        if (!has_action(part->threads[0], action))
            part->threads[1][0] = action;
    }
}

static void add_intentions(struct world *world, int task)
{
    for (int i = 0; i < world->tasks[world->turn][task].part_count; i++) {
        for (int thread = 0; thread < THREADS; thread++) {
            for (const struct action *action =
                     world->tasks[world->turn][task].parts[i].threads[thread];
                 action->kind; action++) {
                if (action->kind == DELEGATE)
                    add_intentions(world, action->number);
                else
                    world->orders[action->number].intended++;
            }
        }
    }
}

void writes_plan_turn(struct world *world)
{
    struct planner planner = {world, .delegated[TASK_MAIN] = true};
    struct task *stranger = &world->tasks[world->turn][TASK_STRANGER];

    for (int task = 0; task < TASK_STRANGER && planner.delegated[task]; task++) {
        world->tasks[world->turn][task].part_count =
            1 + chance(world, task == TASK_MAIN ? PARTS : 2) * chance(world, 2);
        for (int i = 0; i < world->tasks[world->turn][task].part_count; i++)
            plan_part(&planner, task, &world->tasks[world->turn][task].parts[i]);
    }
    for (int i = 0; i < ORDERS; i++)
        world->orders[i].intended = world->orders[i].effects = 0;
    add_intentions(world, TASK_MAIN);
    for (int i = 0, shared = 0; i < ORDERS; i++) {
        struct order *order = &world->orders[i];
        if (order->place->shared && order->intended && shared < ACTIONS && world->turn == 0) {
            stranger->parts[0].threads[0][shared++] = (struct action){WRITE, i, RETRIES};
            stranger->part_count = 1;
        }
        /* To declare an identity is to say that there is only ever one. */
        if (order->place->declared)
            order->intended = order->intended && !order->ever;
        world->repeated[world->turn][i] = order->intended > 1;
        if (world->repeated[world->turn][i])
            writes_count("deliberate repeats");
    }
}

struct code writes_read_code(const char *text)
{
    struct code code = {0};
    int *const fields[] = {&code.turn,     &code.task,    &code.part,  &code.typo,
                           &code.reworded, &code.dropped, &code.fickle};
    char *at = strstr(text, "code ");

    CHECK(at);
    at += strlen("code ");
    for (size_t i = 0; i < countof(fields); i++)
        *fields[i] = (int)strtol(at, &at, 10);
    return code;
}

/* What the model takes from its conversation. */
struct question {
    struct sim_item item;
    struct code next; /* As it last wrote the part, if it did. */
    bool warned;      /* It has ever read `may_repeat`. */
    int named;        /* The order that this warning names, if it has just read one; or -1. */
    model_done *done;
    void *arg;
};

static void read_message(struct question *question, const char *text)
{
    const char *task = strstr(text, "job-"), *warning = strstr(text, "It may repeat");
    struct code *next = &question->next;

    if (strstr(text, "all-done"))
        *next = (struct code){next->turn, next->task, next->part + 1};
    if (warning) {
        question->warned = true;
        question->named = strstr(warning, "order-")[strlen("order-")] - '0';
    }
    /* A follow-up's task comes after the last. It may be the same, if that did not succeed. */
    for (const char *later; task && (later = strstr(task + 1, "job-"));)
        task = later;
    if (task && (task[4] - '0' != next->turn || task[5] - '0' != next->task))
        *next = (struct code){task[4] - '0', task[5] - '0'};
}

static void *ask(void *arg, const char *project, const char *name, struct json request,
                 model_done *done, void (*text)(void *arg, const char *text, size_t len),
                 void *done_arg)
{
    struct sim *sim = arg;
    struct question *question = sim_add(sim, &sim->replies, sizeof(*question));

    question->done = done;
    question->arg = done_arg;
    json_each (message, json_get(request, "messages")) {
        if (json_is(json_get(message, "role"), "system"))
            continue;
        scoped_free char *content = json_strdup(json_get(message, "content"));
        question->named = -1;
        if (json_is(json_get(message, "role"), "assistant"))
            question->next = writes_read_code(content);
        else
            read_message(question, content);
    }
    return question;
}

/* A model that has been warned looks up what was done, and keeps to those words. */
static void choose_words(struct world *world, const struct question *question, struct code *code)
{
    bool careless = world->may_reword && !question->warned;
    const struct part *part = &world->tasks[code->turn][code->task].parts[code->part];

    /* Other words are not held back once another thread or run has ended the doubt. */
    code->fickle = careless && world->faults >> FAULT_REWORDING & 1 && code->task == TASK_MAIN &&
                   !part->threads[1][0].kind && chance(world, 2);
    for (int i = 0; i < ORDERS; i++) {
        const struct order *order = &world->orders[i];
        int note = code->reworded >> i & 1;
        if (world->repeated[world->turn][i])
            continue;
        if ((careless || order->place->declared) && world->faults >> FAULT_REWORDING & 1)
            note ^= chance(world, 3) == 0;
        else
            note = order->effects ? order->note : 0;
        code->reworded = (code->reworded & ~(1 << i)) | note << i;
        if (question->named == i && order->effects && chance(world, 2))
            code->dropped |= 1 << i;
    }
}

bool writes_reply(struct sim *sim)
{
    struct world *world = (struct world *)sim;
    struct question *question = sim_pick(sim, &sim->replies);
    struct model_reply reply = {.finish_reason = "stop"};
    struct error err;

    if (!question)
        return false;
    struct code code = question->next;
    CHECK(code.turn == world->turn);
    choose_words(world, question, &code);
    code.typo = writes_strikes(world, FAULT_TYPO, 2) ? 1 + chance(world, ACTIONS) : -1;
    buf_printf(&reply.text, "```python\n" CODE "\n```", code.turn, code.task, code.part, code.typo,
               code.reworded, code.dropped, code.fickle);
    if (question->named >= 0)
        writes_count("warnings of a repeat");
    if (writes_strikes(world, FAULT_MODEL_ERROR, code.part ? 2 : 5)) {
        error_set(&err, ERR_UNAVAILABLE, "model_error", "the model is down");
        CALL_BACK(sim, question->done(question->arg, NULL, &err));
    } else {
        CALL_BACK(sim, question->done(question->arg, &reply, NULL));
    }
    buf_free(&reply.text);
    sim_remove(question);
    return true;
}

const struct runner_model writes_model = {ask, sim_remove};
