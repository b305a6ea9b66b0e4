/* Runs the model's code, by the protocol of docs/contributing/worker-protocol.md. */
#include "tests/unit/server/runner/writes.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "tests/unit/check.h"

#include <sys/param.h>

#define ATTEMPTS 3
#define TIMEOUT_MS 2000

struct thread {
    const struct action *action;
    int position, attempt, errors;
    int64_t call;    /* The id of the one that it waits for, or 0. */
    int64_t timeout; /* When it gives up on that, or 0. */
    bool was_rejected, raised;
};

struct box {
    struct sim_item item;
    const struct run_sandbox_handlers *handlers;
    void *arg;
    bool ready, paused, closed, rebuilding, assessing;
    char seed[16], salt[ID_SIZE]; /* What the code's own keys are drawn from. */
    int step;                     /* 0 between steps. */
    struct code code;
    struct thread threads[THREADS];
    int64_t calls;
};

static struct world *world_of(const struct box *box)
{
    return (struct world *)box->item.sim;
}

static void *start(void *arg, const struct catalog *catalog, const struct record *record,
                   const struct policy *policy, const struct run_sandbox_handlers *handlers,
                   void *handlers_arg, struct error *err)
{
    struct sim *sim = arg;
    struct box *box = sim_add(sim, &sim->sandboxes, sizeof(*box));

    box->handlers = handlers;
    box->arg = handlers_arg;
    snprintf(box->seed, sizeof(box->seed), "%s", record->seed.text + 1);
    return box;
}

static bool is_alive(const struct thread *thread)
{
    return thread->action->kind && !thread->raised;
}

static void go_to(struct box *box, struct thread *thread, int position)
{
    const struct task *task = &world_of(box)->tasks[box->code.turn][box->code.task];
    const struct action *actions = task->parts[box->code.part].threads[thread - box->threads];
    int typo = thread == box->threads ? box->code.typo : -1;

    while (actions[position].kind == WRITE && box->code.dropped >> actions[position].number & 1)
        position++;
    *thread = (struct thread){&actions[position], position,
                              .raised = typo >= 0 && (position >= typo || !actions[position].kind)};
}

static void retry(struct thread *thread)
{
    enum habit habit = thread->action->habit;

    thread->call = thread->timeout = 0;
    thread->raised = habit == RAISES || (habit != INSISTS && ++thread->attempt == ATTEMPTS);
}

static void take_result(struct box *box, struct thread *thread, struct json frame)
{
    struct json receipt = json_get(json_get(frame, "value"), "receipt");
    struct json error = json_get(json_get(frame, "error"), "code");

    /* No write is answered with another's result. */
    CHECK(!receipt.text || json_int(receipt, -1) == thread->action->number);
    if (json_is(error, "may_repeat")) {
        thread->raised = true;
    } else if (json_is(error, "rejected") && !thread->was_rejected) {
        thread->was_rejected = true;
        thread->call = thread->timeout = 0;
    } else if (receipt.text || json_is(error, "rejected")) {
        /* The operator rejects only what has been done. */
        go_to(box, thread, thread->position + 1);
    } else {
        CHECK(!error.text || json_is(error, "failed") || json_is(error, "agent_failed"));
        thread->errors++;
        retry(thread);
    }
}

static void receive(void *sandbox, struct json frame, double cpu_seconds)
{
    struct box *box = sandbox;

    if (json_is(json_get(frame, "type"), "exec")) {
        scoped_free char *code = json_strdup(json_get(frame, "code"));
        CHECK(!box->step);
        box->step = (int)json_int(json_get(frame, "step"), 0);
        box->code = writes_read_code(code);
        box->rebuilding = json_is(json_get(frame, "mode"), "repeat");
        json_copy(json_get(frame, "salt"), box->salt, sizeof(box->salt));
        for (int i = 0; i < THREADS; i++)
            go_to(box, &box->threads[i], 0);
    } else if (json_is(json_get(frame, "type"), "assess")) {
        box->assessing = true;
    } else if (json_is(json_get(frame, "type"), "result") && box->step) {
        for (int i = 0; i < THREADS; i++)
            if (box->threads[i].call == json_int(json_get(frame, "id"), -1))
                take_result(box, &box->threads[i], frame);
    }
}

static void put_write(struct buf *frame, const struct box *box, const struct thread *thread)
{
    const struct action *action = thread->action;
    const struct order *order = &world_of(box)->orders[action->number];
    bool once = !world_of(box)->repeated[box->code.turn][action->number];
    int change = once && box->code.fickle ? thread->errors : 0;
    struct words words = {action->number, ((box->code.reworded >> action->number) + change) % 2,
                          once && action->changes_header && thread->attempt % 2};
    int draw = action->shares_key ? -1 : (int)(thread - box->threads) * ACTIONS + thread->position;
    /* A fork draws the same keys as its source, perhaps for other requests. */
    scoped_free char *key =
        xprintf("%.8s-%s-%d-%d-%d", box->seed, box->salt, box->step, draw, thread->attempt);

    json_put_str(frame, "target", order->place->target);
    writes_put_request(frame, world_of(box), words, once && action->sets_key ? key : NULL);
}

static void say(struct box *box, struct buf *frame, const char *body)
{
    json_close(frame, '}');
    CALL_BACK(box->item.sim,
              box->handlers->sandbox.frame(box->arg, json_of(frame), body, strlen(body)));
    buf_free(frame);
}

static struct buf open_frame(const char *type)
{
    struct buf frame = {0};

    json_open(&frame, NULL, '{');
    json_put_str(&frame, "type", type);
    return frame;
}

static void call(struct box *box, struct thread *thread, bool alone)
{
    struct buf frame = open_frame("call");

    thread->call = ++box->calls;
    thread->timeout = thread->action->habit == TIMES_OUT ? box->item.sim->now + TIMEOUT_MS : 0;
    json_put_int(&frame, "id", thread->call);
    json_put_bool(&frame, "alone", alone);
    if (thread->action->kind == DELEGATE) {
        scoped_free char *task = xprintf("job-%d%d", box->code.turn, thread->action->number);
        json_put_str(&frame, "target", "helper");
        json_open(&frame, "arguments", '{');
        json_put_str(&frame, "task", task);
        json_close(&frame, '}');
    } else {
        put_write(&frame, box, thread);
    }
    say(box, &frame, "");
}

static void give_up(struct box *box, struct thread *thread)
{
    struct buf frame = open_frame("abandoned");

    json_put_int(&frame, "id", thread->call);
    say(box, &frame, "");
    retry(thread);
}

static void finish(struct box *box)
{
    const struct task *task = &world_of(box)->tasks[box->code.turn][box->code.task];
    struct buf frame = open_frame("done");

    json_put_int(&frame, "step", box->step);
    box->step = 0;
    if (box->threads[0].raised || box->threads[1].raised) {
        json_put(&frame, "error", JSON_LITERAL("{\"code\":\"exception\",\"message\":\"Error\"}"));
    } else if (box->code.part + 1 >= task->part_count) {
        json_put_bool(&frame, "final", true);
        json_open(&frame, "result", '{');
        json_put_int(&frame, "receipt", box->code.task);
        json_close(&frame, '}');
    }
    if (!box->threads[0].raised && !box->threads[1].raised) {
        struct buf output = open_frame("output");
        json_put_str(&output, "stream", "stdout");
        say(box, &output, "all-done");
    }
    say(box, &frame, "");
}

static void assess(struct box *box)
{
    struct buf frame = open_frame("assessed");

    box->assessing = false;
    json_put(&frame, "lost", JSON_LITERAL("[]"));
    json_put(&frame, "changed", JSON_LITERAL("[]"));
    say(box, &frame, "");
}

static void close_box(struct box *box, const char *code)
{
    struct error why;

    box->closed = true;
    error_set(&why, ERR_UNAVAILABLE, code, "%s", code);
    CALL_BACK(box->item.sim, box->handlers->sandbox.closed(box->arg, &why));
}

static bool run_step(struct box *box)
{
    struct world *world = world_of(box);
    int first = (int)sim_chance(&world->sim, THREADS);
    int alive = is_alive(&box->threads[0]) + is_alive(&box->threads[1]);

    if (!box->rebuilding && writes_strikes(world, FAULT_KILLED_STEP, 24)) {
        close_box(box, "memory_limit");
        return true;
    }
    for (int i = 0; i < THREADS; i++) {
        struct thread *thread = &box->threads[(first + i) % THREADS];
        if (!is_alive(thread))
            continue;
        if (!thread->call)
            call(box, thread, alive == 1);
        else if (thread->timeout && thread->timeout <= world->sim.now)
            give_up(box, thread);
        else
            continue;
        return true;
    }
    if (!alive)
        finish(box);
    return !alive;
}

static bool run_box(struct box *box)
{
    if (box->closed || box->paused)
        return false;
    if (writes_strikes(world_of(box), FAULT_LOST_SANDBOX, 40)) {
        close_box(box, "sandbox_lost");
    } else if (!box->ready) {
        box->ready = true;
        CALL_BACK(box->item.sim, box->handlers->sandbox.ready(box->arg, JSON_LITERAL(SIM_SANDBOX)));
    } else if (box->assessing) {
        assess(box);
    } else {
        return box->step && run_step(box);
    }
    return true;
}

bool writes_run_worker(struct sim *sim)
{
    struct sim_item *item = sim_pick(sim, &sim->sandboxes);

    for (uint32_t left = sim->sandboxes.count; left; left--) {
        if (run_box((struct box *)item))
            return true;
        item = TAILQ_NEXT(item, link) ?: TAILQ_FIRST(&sim->sandboxes.items);
    }
    return false;
}

int64_t writes_next_timeout(const struct sim *sim)
{
    int64_t first = INT64_MAX;
    const struct sim_item *item;

    TAILQ_FOREACH (item, &sim->sandboxes.items, link) {
        const struct box *box = (const struct box *)item;
        for (int i = 0; i < THREADS; i++)
            if (box->threads[i].timeout > sim->now)
                first = MIN(first, box->threads[i].timeout);
    }
    return first;
}

static void pause_box(void *sandbox, bool paused)
{
    ((struct box *)sandbox)->paused = paused;
}

static void move(void *sandbox, const struct record *record, void *handlers_arg)
{
    ((struct box *)sandbox)->arg = handlers_arg;
}

void writes_use_worker(struct runner_sandbox *sandbox)
{
    sandbox->start = start;
    sandbox->send = receive;
    sandbox->pause = pause_box;
    sandbox->move = move;
}
