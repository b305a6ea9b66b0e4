#include "tests/unit/server/runner/sim.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "server/runner/internal.h"
#include "storage/tables/journal.h"
#include "tests/unit/check.h"

struct reply {
    struct sim_item item;
    int step;
    model_done *done;
    void (*text)(void *arg, const char *text, size_t len);
    void *arg;
};

static struct sim_task *task_of(struct sim *sim, const struct record *record)
{
    return &sim->tasks[json_get(record->created, "task").text[1] - '0'];
}

static void *start_model(void *arg, const char *project, const char *name, struct json request,
                         model_done *done, void (*text)(void *arg, const char *text, size_t len),
                         void *done_arg)
{
    struct sim *sim = arg;
    struct reply *reply = sim_add(sim, &sim->replies, sizeof(*reply));
    const struct loaded_run *run = done_arg;

    /* A kill now would lose values that the model has seen. */
    CHECK(!run->checkpoints.len && !run->commit.checkpoints.len);
    sim_mail_note_request(&task_of(sim, run->record)->mail, request);
    *reply = (struct reply){reply->item, (int)json_count(json_get(request, "messages")) / 2, done,
                            text, done_arg};
    return reply;
}

bool sim_reply(struct sim *sim)
{
    struct reply *waiting = sim_pick(sim, &sim->replies);
    struct model_reply reply = {.finish_reason = "stop"};

    if (!waiting)
        return false;
    /* Not at the first step, where a model that has never answered fails the run. */
    if (sim->unlucky && waiting->step > 1 && sim_chance(sim, 6) == 0) {
        sim->counts->outages++;
        CALL_BACK(sim,
                  waiting->done(waiting->arg, NULL, &(struct error){.code = "model_unavailable"}));
        sim_remove(waiting);
        return true;
    }
    buf_printf(&reply.text, "```python\n%d\n```", waiting->step);
    CALL_BACK(sim, waiting->text(waiting->arg, reply.text.data, reply.text.len));
    CALL_BACK(sim, waiting->done(waiting->arg, &reply, NULL));
    buf_free(&reply.text);
    sim_remove(waiting);
    return true;
}

/* A copy, since a write may arrive after its run has left memory. */
struct request {
    struct sim_item item;
    struct sim_task *task;
    int name;
    bool idempotent;
    char key[ID_SIZE]; /* "" for a read. */
    tool_done *done;
    void *arg;
};

int sim_result(int name)
{
    return name * 7 + 1;
}

static void *start_call(void *arg, const char *project, const struct call *call,
                        const struct credentials *credentials, tool_done *done, void *done_arg)
{
    struct sim *sim = arg;
    struct request *request = sim_add(sim, &sim->calls, sizeof(*request));
    struct error err;

    request->task = &sim->tasks[json_int(json_get(call->arguments, "program"), 0)];
    request->name = (int)json_int(json_get(call->arguments, "name"), 0);
    request->idempotent = json_is(call->target, "upsert");
    request->done = done;
    request->arg = done_arg;
    if (!call->write)
        return request;
    memcpy(request->key, call->effect_id, ID_SIZE);
    if (call->resending)
        return request; /* Perhaps another run's write. */
    /* Its intent is on disk, and no outcome is. */
    scoped_record struct record *disk = journal_load(sim->db, request->task->run, &err);
    CHECK(disk && call->number <= disk->call_count);
    CHECK(disk->calls[call->number - 1]->status == CALL_SENT);
    return request;
}

static void take_effect(const struct request *request)
{
    char *key = request->task->keys[request->name];

    if (!*request->key || (request->idempotent && strcmp(key, request->key) == 0))
        return;
    CHECK(++request->task->writes[request->name] == 1);
    memcpy(key, request->key, ID_SIZE);
}

static void cancel_call(const struct call *call, void *arg)
{
    struct request *request = arg;

    /* Only the end of the process cuts a write off. */
    CHECK(!call->write || request->item.sim->dead);
    if (sim_chance(request->item.sim, 2))
        take_effect(request);
    sim_remove(request);
}

bool sim_answer_call(struct sim *sim)
{
    struct request *request = sim_pick(sim, &sim->calls);
    scoped_buf struct buf result = {0};

    if (!request)
        return false;
    bool times_out = sim->unlucky && *request->key && sim_chance(sim, 6) == 0;
    if (!times_out || sim_chance(sim, 2))
        take_effect(request);
    json_put_int(&result, NULL, sim_result(request->name));
    const struct tool_outcome outcome = {times_out ? TOOL_UNKNOWN : TOOL_SUCCEEDED,
                                         json_of(&result),
                                         {.code = "timeout"},
                                         times_out ? WRITE_UNKNOWN : WRITE_DONE};
    CALL_BACK(sim, request->done(request->arg, &outcome));
    sim_remove(request);
    return true;
}

struct box {
    struct sim_item item;
    struct sim_worker worker;
    bool ready, paused, closed;
    const struct run_sandbox_handlers *handlers;
    void *arg;
};

static void *start_sandbox(void *arg, const struct catalog *catalog, const struct record *record,
                           const struct policy *policy, const struct run_sandbox_handlers *handlers,
                           void *handlers_arg, struct error *err)
{
    struct sim *sim = arg;
    struct box *box = sim_add(sim, &sim->sandboxes, sizeof(*box));
    struct sim_task *task = task_of(sim, record);

    /* However often it is asked for, a task is one run. */
    CHECK(!*task->run || strcmp(task->run, record->id) == 0);
    memcpy(task->run, record->id, ID_SIZE);
    box->worker = (struct sim_worker){&task->program, .saves = true};
    box->handlers = handlers;
    box->arg = handlers_arg;
    return box;
}

static void send_frame(void *sandbox, struct json header, double cpu_seconds)
{
    struct box *box = sandbox;

    CHECK(box->ready && !box->item.sim->in_callback);
    sim_worker_receive(&box->worker, header, box->item.sim->now);
}

static void pause_sandbox(void *sandbox, bool paused)
{
    ((struct box *)sandbox)->paused = paused;
}

static bool is_missing(void *sandbox)
{
    return false;
}

static void close_box(struct box *box, enum error_kind kind, const char *code)
{
    struct error why;

    box->closed = true;
    error_set(&why, kind, code, "%s", code);
    CALL_BACK(box->item.sim, box->handlers->sandbox.closed(box->arg, &why));
}

static bool run_box(struct sim *sim, struct box *box)
{
    const struct sandbox_handlers *handlers = &box->handlers->sandbox;
    scoped_buf struct buf frame = {0};

    if (box->closed || box->paused)
        return false;
    if (!box->ready && sim->scarce) {
        sim->counts->refused_starts++;
        close_box(box, ERR_EXHAUSTED, "resources_exhausted");
    } else if (sim->unlucky && sim_chance(sim, 400) == 0) {
        sim->counts->lost_sandboxes++;
        close_box(box, ERR_UNAVAILABLE, "sandbox_lost");
    } else if (!box->ready) {
        box->ready = true;
        CALL_BACK(sim, handlers->ready(box->arg, sim->tasks[box->worker.program->number].poisoned
                                                     ? JSON_LITERAL("{\"python\":3}")
                                                     : JSON_LITERAL(SIM_SANDBOX)));
    } else if (sim_worker_speak(&box->worker, &sim->seed, &frame)) {
        CALL_BACK(sim, handlers->frame(box->arg, json_of(&frame), NULL, 0));
    } else {
        return false;
    }
    return true;
}

bool sim_run_worker(struct sim *sim)
{
    struct sim_item *first = sim_pick(sim, &sim->sandboxes), *item = first;

    for (uint32_t left = sim->sandboxes.count; left; left--) {
        if (run_box(sim, (struct box *)item))
            return true;
        item = TAILQ_NEXT(item, link) ?: TAILQ_FIRST(&sim->sandboxes.items);
    }
    return false;
}

struct reading {
    struct sim_item item;
    preview_done *done;
    void *arg;
};

static void *start_preview(void *arg, const char *project, struct json request, preview_done *done,
                           preview_delayed *delayed, void *done_arg)
{
    struct sim *sim = arg;
    struct reading *reading = sim_add(sim, &sim->previews, sizeof(*reading));

    reading->done = done;
    reading->arg = done_arg;
    return reading;
}

bool sim_answer_preview(struct sim *sim)
{
    struct reading *reading = sim_pick(sim, &sim->previews);

    if (!reading)
        return false;
    CALL_BACK(sim, reading->done(reading->arg, JSON_LITERAL("{\"preview\":{}}"), NULL));
    sim_remove(reading);
    return true;
}

/* The estimate is sometimes wrong, so that a start is tried and refused. */
static int headroom(void *arg, int running, const char **cause)
{
    struct sim *sim = arg;

    *cause = "the server is short of something";
    return sim->scarce && sim_chance(sim, 2) ? 0 : SIM_TASKS;
}

void sim_open_services(struct sim *sim)
{
    static const struct runner_model model = {start_model, sim_remove};
    static const struct runner_tools tools = {start_call, cancel_call};
    static const struct runner_sandbox sandbox = {start_sandbox, send_frame, pause_sandbox,
                                                  is_missing,    sim_remove, start_preview,
                                                  sim_remove,    headroom};

    sim->environment.model = &model;
    sim->environment.tools = &tools;
    sim->environment.sandbox = &sandbox;
}
