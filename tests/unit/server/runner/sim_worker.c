#include "tests/unit/server/runner/sim_worker.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "tests/unit/check.h"

static void generate_calls(struct sim_step *step, int number, uint64_t *seed)
{
    static const char *const targets[] = {"charge", "upsert", "lookup"};
    int threads = 1 + (int)draw(seed, SIM_THREADS);

    for (int thread = 0; thread < threads; thread++)
        for (int i = (int)draw(seed, SIM_CALLS + 1); i--;)
            step->threads[thread][i] =
                (struct sim_call){targets[draw(seed, countof(targets))],
                                  (number * SIM_THREADS + thread) * SIM_CALLS + i};
}

void sim_program_generate(struct sim_program *program, uint64_t *seed)
{
    *program = (struct sim_program){.step_count = 1 + (int)draw(seed, SIM_STEPS)};
    for (int i = 0; i < program->step_count; i++) {
        struct sim_step *step = &program->steps[i];
        if (i > 0 && step[-1].ending == SIM_HANGS)
            *step = step[-1];
        else
            generate_calls(step, i, seed);
        step->ending = i + 1 == program->step_count ? SIM_RETURNS : (enum sim_ending)draw(seed, 3);
        /* A retry under a new reading would be a reworded write, which only a person can judge. */
        step->reads_clock =
            step->ending != SIM_HANGS && (i == 0 || step[-1].ending != SIM_HANGS) && draw(seed, 2);
    }
}

void sim_program_add_waits(struct sim_program *program, uint64_t *seed)
{
    program->restless = draw(seed, 6) == 0;
    for (int i = 0; i < program->step_count; i++)
        for (int thread = 0; thread < SIM_THREADS; thread++)
            for (struct sim_call *call = program->steps[i].threads[thread]; call->target; call++)
                if (!strcmp(call->target, "lookup") || !strcmp(call->target, "upsert"))
                    call->target = call->name % 4 ? "wait_for_signal" : "sleep";
}

bool sim_call_waits(const struct sim_call *call)
{
    return strcmp(call->target, "sleep") == 0 || strcmp(call->target, "wait_for_signal") == 0;
}

static const struct sim_step *current(const struct sim_worker *worker)
{
    static const struct sim_step answers_again = {.ending = SIM_RETURNS};
    const struct sim_program *program = worker->program;

    return worker->step > program->step_count ? &answers_again : &program->steps[worker->step - 1];
}

void sim_worker_receive(struct sim_worker *worker, struct json frame, int64_t now)
{
    struct json type = json_get(frame, "type");

    if (json_is(type, "freeze") || json_is(type, "thaw")) {
        CHECK(worker->frozen == json_is(type, "thaw"));
        worker->frozen = !worker->frozen;
    } else if (json_is(type, "restore")) {
        scoped_free char *index = json_strdup(json_get(frame, "index"));
        CHECK(!worker->step && !worker->owed);
        worker->state = strtoll(index, NULL, 10);
        worker->owed = "restored";
    } else if (json_is(type, "assess")) {
        CHECK(!worker->step && !worker->owed);
        worker->owed = "assessed";
    } else if (json_is(type, "exec")) {
        scoped_free char *code = json_strdup(json_get(frame, "code"));
        struct json recorded = json_at(json_get(frame, "clock"), 0);
        CHECK(worker->step == 0);
        *worker = (struct sim_worker){
            worker->program, worker->state,  (int)strtol(code, NULL, 10),
            worker->saves,   worker->frozen, worker->saves && json_get(frame, "checkpoint").text,
            worker->owed};
        CHECK(worker->step == json_int(json_get(frame, "step"), 0));
        worker->clock_is_new = current(worker)->reads_clock && !recorded.text;
        worker->clock = worker->clock_is_new ? now : json_int(recorded, 0);
        CHECK(!worker->clock_is_new || !json_is(json_get(frame, "mode"), "repeat"));
    } else if (json_is(type, "result")) {
        int64_t thread = json_int(json_get(frame, "id"), -1);
        CHECK(thread >= 0 && thread < SIM_THREADS && worker->blocked[thread]);
        struct json value = json_get(frame, "value");
        int position = worker->position[thread]++;
        worker->blocked[thread] = false;
        worker->probe = 0;
        if (sim_call_waits(&current(worker)->threads[thread][position])) {
            worker->signals[thread][position] = (int)json_int(value, 0);
            return;
        }
        CHECK(json_present(value));
        worker->gained += json_int(value, 0);
    } else if (json_is(type, "probe") && !worker->program->restless) {
        worker->probe = json_int(json_get(frame, "id"), 0);
    }
}

static void begin_frame(struct sim_worker *worker, const char *type, struct buf *frame)
{
    json_open(frame, NULL, '{');
    json_put_str(frame, "type", type);
    json_put_int(frame, "step", worker->step);
    if (worker->clock_is_new)
        json_put_int(frame, "clock", worker->clock);
    worker->clock_is_new = false;
}

static void put_wait(struct buf *frame, const struct sim_call *call)
{
    /* The last outlasts a kept sandbox. */
    static const double seconds[] = {0, 0.004, 0.03, 0.25, 70};
    bool sleeps = strcmp(call->target, "sleep") == 0;

    if (!sleeps)
        json_put_str(frame, "name", call->name % 3 ? "odd" : "even");
    json_put_double(frame, sleeps ? "seconds" : "timeout_seconds", seconds[call->name % 5]);
}

static void make_call(struct sim_worker *worker, int thread, bool alone, struct buf *frame)
{
    const struct sim_call *call = &current(worker)->threads[thread][worker->position[thread]];

    worker->blocked[thread] = true;
    begin_frame(worker, "call", frame);
    json_put_int(frame, "id", thread);
    json_put_str(frame, "target", call->target);
    json_put_bool(frame, "alone", alone);
    if (sim_call_waits(call))
        json_put_text(frame, "lane", &"abc"[thread], 1);
    json_open(frame, "arguments", '{');
    if (sim_call_waits(call)) {
        put_wait(frame, call);
    } else if (strcmp(call->target, "helper") == 0) {
        scoped_free char *task = xprintf("%d", call->name);
        json_put_str(frame, "task", task);
    } else {
        json_put_int(frame, "program", worker->program->number);
        json_put_int(frame, "name", call->name);
        json_put_int(frame, "state", worker->state);
        json_put_int(frame, "clock", worker->clock);
    }
    json_close(frame, '}');
    json_close(frame, '}');
}

static void finish(struct sim_worker *worker, struct buf *frame)
{
    scoped_buf struct buf given = {0};

    if (worker->step <= worker->program->step_count)
        worker->state = (worker->state * 31 + worker->gained + worker->step) % 1000003;
    for (int thread = 0; thread < SIM_THREADS; thread++)
        for (int i = 0; i < SIM_CALLS; i++)
            if (worker->signals[thread][i])
                buf_printf(&given, "<m%d>", worker->signals[thread][i]);
    begin_frame(worker, "done", frame);
    json_put_buf(frame, "result_text", &given);
    json_put_bool(frame, "final", worker->step >= worker->program->step_count);
    if (current(worker)->ending == SIM_RAISES)
        json_put(frame, "error",
                 JSON_LITERAL("{\"code\":\"exception\",\"message\":\"ValueError\"}"));
    else
        json_put_int(frame, "result", worker->state);
    json_put_bool(frame, "checkpoint", worker->asked_to_save);
    json_close(frame, '}');
    worker->step = 0;
    worker->owed = worker->asked_to_save ? "checkpoint" : NULL;
}

/* One frame's members serve for all three types. */
static void send_owed(struct sim_worker *worker, uint64_t *seed, struct buf *frame)
{
    scoped_free char *index = xprintf("%jd", (intmax_t)worker->state);
    bool fails = worker->saves && draw(seed, 8) == 0;

    json_open(frame, NULL, '{');
    json_put_str(frame, "type", worker->owed);
    json_put_str(frame, fails ? "failed" : "index", index);
    json_put_bool(frame, "complete", draw(seed, 2));
    json_put_int(frame, "cpu_ms", draw(seed, 10000));
    json_put_members(frame, JSON_LITERAL("{\"parts\":[],\"lost\":[],\"changed\":[]}"), NULL);
    json_close(frame, '}');
    worker->owed = NULL;
}

static void say_idle(struct sim_worker *worker, struct buf *frame)
{
    json_open(frame, NULL, '{');
    json_put_str(frame, "type", "idle");
    json_put_int(frame, "id", worker->probe);
    json_close(frame, '}');
    worker->probe = 0;
}

bool sim_worker_speak(struct sim_worker *worker, uint64_t *seed, struct buf *frame)
{
    int ready[SIM_THREADS], ready_count = 0, alive = 0;

    if (worker->owed && !worker->frozen) {
        send_owed(worker, seed, frame);
        return true;
    }
    if (!worker->step || worker->frozen)
        return false;
    for (int thread = 0; thread < SIM_THREADS; thread++) {
        if (!current(worker)->threads[thread][worker->position[thread]].target)
            continue;
        alive++;
        if (!worker->blocked[thread])
            ready[ready_count++] = thread;
    }
    if (ready_count)
        make_call(worker, ready[draw(seed, (uint32_t)ready_count)], alive == 1, frame);
    else if (!alive && current(worker)->ending != SIM_HANGS)
        finish(worker, frame);
    else if (worker->probe)
        say_idle(worker, frame);
    return frame->len > 0;
}
