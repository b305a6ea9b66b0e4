#include "server/runner/internal.h"

#include "base/json/write.h"
#include "base/mem.h"

#include <string.h>
#include <sys/param.h>

/* An answer from the ledger is usually quicker than a commit, so the events before it
 * wait this long to share one with those after. */
#define PATIENCE_MS 5
/* Past this, the worker waits until its run has caught up. */
#define MAX_QUEUED_BYTES MIB

struct sending {
    LIST_ENTRY(sending) link;
    struct loaded_run *run;
    const struct call *call;
    struct credentials *credentials;
    void *request;
    bool is_write;
};

static void end_sending(struct sending *sending)
{
    sending->run->queue->writes_in_flight -= sending->is_write;
    LIST_REMOVE(sending, link);
    free(sending);
}

static void withdraw(struct loaded_run *run, const void *source)
{
    for (struct input *input = TAILQ_FIRST(&run->inputs), *next; input; input = next) {
        next = TAILQ_NEXT(input, link);
        if (input->source == source)
            input_answer(scheduler_take(run, input), NULL, NULL);
    }
}

static struct input *text_input(enum input_type type, const void *source, struct json data,
                                const char *text)
{
    struct input *input = input_new(type, source, data);

    buf_puts(&input->text, text ? text : "");
    return input;
}

static void post_error(struct loaded_run *run, enum input_type type, const void *source,
                       const struct error *err)
{
    struct input *input = input_new(type, source, (struct json){0});

    input->error = *err;
    scheduler_post(run, input);
}

static struct buf copy_of(const struct buf *buf)
{
    struct buf copy = {0};

    if (buf->len)
        buf_add(&copy, buf->data, buf->len);
    return copy;
}

static void note_spending(struct loaded_run *run)
{
    const struct runner_model *model = run->runner->env.model;

    if (run->model && model->spent)
        run->spent = model->spent(run->model);
}

void commands_report_spending(struct loaded_run *run)
{
    note_spending(run);
    machine_on_spending(run->machine, run->spent);
}

/* Returns whether a model that has now failed is known to work. One that a reload has replaced
 * gets the benefit of the doubt, so that the run tries its successor. */
static bool note_health(struct loaded_run *run, const char *model, const struct error *err)
{
    struct outages *outages = &run->runner->outages;
    int64_t now = run->runner->env.clock->monotonic_ms(run->runner->env.arg);

    if (!outages_is_current(outages, model, run->model_endpoint))
        return true;
    if (err && strcmp(err->code, "model_unavailable") == 0)
        return outages_note_failure(outages, model, now);
    if (!err || strcmp(err->code, "model_refused") == 0 ||
        strcmp(err->code, "context_overflow") == 0)
        outages_note_reply(outages, model);
    else
        outages_note_no_news(outages, model, now);
    return true;
}

static void on_reply(void *arg, const struct model_reply *reply, const struct error *err)
{
    struct loaded_run *run = arg;
    const struct runner_observer *observer = run->runner->parts.observer;
    scoped_free char *name = json_strdup(json_get(run->record->agent, "model"));

    observer->replied(observer->arg, name, reply, driver_now(run) - run->model_began);
    note_spending(run);
    run->model = NULL;
    bool is_known = note_health(run, name ?: "default", err);
    if (err && strcmp(err->code, "model_unavailable") == 0) {
        struct input *outage = input_new(INPUT_OUTAGE, &run->model, (struct json){0});
        outage->error = *err;
        outage->has_answered = is_known;
        scheduler_post(run, outage);
        return;
    }
    if (err) {
        post_error(run, INPUT_REPLY, &run->model, err);
        return;
    }
    struct input *input = input_new(INPUT_REPLY, &run->model, (struct json){0});
    input->reply = *reply;
    input->reply.text = copy_of(&reply->text);
    input->reply.reasoning = copy_of(&reply->reasoning);
    input->reply.tool_calls = copy_of(&reply->tool_calls);
    input->reply.echo = copy_of(&reply->echo);
    scheduler_post(run, input);
}

static void on_token(void *arg, const char *text, size_t len)
{
    struct loaded_run *run = arg;
    struct input *input = input_new(INPUT_TOKEN, &run->model, (struct json){0});

    if (text)
        input->text = (struct buf){xmemdup(text, len), len, len + 1};
    scheduler_post(run, input);
}

static void start_model(struct loaded_run *run, struct json request)
{
    const struct environment *env = &run->runner->env;
    scoped_free char *name = json_strdup(json_get(run->record->agent, "model"));
    const char *model = name ? name : "default";
    struct json described = json_get(run->queue->catalog->models, model);
    struct error err;

    if (described.text) {
        json_copy(json_get(described, "endpoint"), run->model_endpoint,
                  sizeof(run->model_endpoint));
        outages_note_request(&run->runner->outages, model, run->model_endpoint);
        run->model_began = driver_now(run);
        run->model =
            env->model->start(env->arg, run->queue->catalog->project, model, request, on_reply,
                              machine_step_being_written(run->machine) ? on_token : NULL, run);
        return;
    }
    error_set(&err, ERR_INVALID, "unknown_model",
              "no model is configured as \"%.100s\" for this run's project", model);
    post_error(run, INPUT_REPLY, &run->model, &err);
}

static void stop_model(struct loaded_run *run)
{
    const struct environment *env = &run->runner->env;

    if (run->model && run->record->outage_waits) {
        scoped_free char *name = json_strdup(json_get(run->record->agent, "model"));
        outages_note_no_news(&run->runner->outages, name ?: "default",
                             env->clock->monotonic_ms(env->arg));
    }
    if (run->model)
        run->runner->env.model->cancel(run->model);
    run->model = NULL;
    run->spent = (struct model_spending){0};
    withdraw(run, &run->model);
}

static void on_previewed(void *arg, struct json report, const char *failure)
{
    struct loaded_run *run = arg;

    run->preview = NULL;
    scheduler_post(run, text_input(INPUT_PREVIEW, &run->preview, report, failure));
}

static void on_preview_delayed(void *arg, const char *cause)
{
    struct loaded_run *run = arg;

    scheduler_post(run, text_input(INPUT_DELAYED, &run->preview, (struct json){0}, cause));
}

static void stop_preview(struct loaded_run *run)
{
    if (run->preview)
        run->runner->env.sandbox->cancel_preview(run->preview);
    run->preview = NULL;
    withdraw(run, &run->preview);
}

static void on_sandbox_delayed(void *arg, const char *cause)
{
    struct loaded_run *run = arg;

    scheduler_post(run, text_input(INPUT_DELAYED, &run->sandbox, (struct json){0}, cause));
}

static void on_sandbox_ready(void *arg, struct json info)
{
    struct loaded_run *run = arg;

    run->sandbox_ready = true;
    scheduler_post(run, input_new(INPUT_READY, &run->sandbox, info));
}

static void on_frame(void *arg, struct json header, const char *body, size_t len)
{
    struct loaded_run *run = arg;
    struct input *input = input_new(INPUT_FRAME, &run->sandbox, header);

    if (len)
        buf_add(&input->text, body, len);
    scheduler_post(run, input);
    if (run->input_bytes > MAX_QUEUED_BYTES)
        commands_pause_sandbox(run, true);
}

static void on_captured(void *arg, struct json files)
{
    struct loaded_run *run = arg;

    scheduler_post(run, input_new(INPUT_CAPTURED, &run->sandbox, files));
}

static void on_sandbox_closed(void *arg, const struct error *why)
{
    struct loaded_run *run = arg;

    post_error(run, INPUT_CLOSED, &run->sandbox, why);
}

static void on_blocked(void *arg, const struct error *why, int64_t bytes, bool lost)
{
    struct loaded_run *run = arg;
    struct input *input = text_input(INPUT_BLOCKED, &run->sandbox, (struct json){0}, why->message);

    input->bytes_wanted = bytes;
    input->sandbox_lost = lost;
    scheduler_post(run, input);
}

static void on_storing(void *arg, bool begun)
{
    struct loaded_run *run = arg;

    run->storing = begun;
    if (begun && !run->storing_since)
        run->storing_since = driver_now(run);
}

static void start_sandbox(struct loaded_run *run)
{
    static const struct run_sandbox_handlers handlers = {
        {on_sandbox_ready, on_frame, on_sandbox_closed, on_sandbox_delayed},
        on_captured,
        on_blocked,
        on_storing};
    const struct environment *env = &run->runner->env;
    const struct runner_observer *observer = run->runner->parts.observer;
    struct error err;

    run->sandbox = env->sandbox->start(env->arg, run->queue->catalog, run->record,
                                       machine_policy(run->machine), &handlers, run, &err);
    if (run->sandbox)
        observer->sandboxes_changed(observer->arg, 1);
    else
        on_sandbox_closed(run, &err);
}

void commands_pause_sandbox(struct loaded_run *run, bool paused)
{
    if (!run->sandbox || run->paused == paused)
        return;
    run->paused = paused;
    run->runner->env.sandbox->pause(run->sandbox, paused);
}

void commands_move_sandbox(struct loaded_run *to, struct loaded_run *from)
{
    to->sandbox = from->sandbox;
    to->sandbox_ready = from->sandbox_ready;
    to->paused = from->paused;
    to->storing = from->storing;
    to->storing_since = from->storing_since;
    from->sandbox = NULL;
    from->sandbox_ready = from->paused = from->storing = false;
    to->runner->env.sandbox->move(to->sandbox, to->record, to);
    for (struct input *input = TAILQ_FIRST(&from->inputs), *next; input; input = next) {
        next = TAILQ_NEXT(input, link);
        if (input->source == &from->sandbox) {
            input->source = &to->sandbox;
            scheduler_post(to, scheduler_take(from, input));
        }
    }
}

static void stop_sandbox(struct loaded_run *run)
{
    const struct runner_observer *observer = run->runner->parts.observer;

    if (run->sandbox) {
        observer->sandboxes_changed(observer->arg, -1);
        run->runner->env.sandbox->stop(run->sandbox);
    }
    run->sandbox = NULL;
    run->sandbox_ready = run->paused = run->storing = false;
    withdraw(run, &run->sandbox);
}

static void on_call_done(void *arg, const struct tool_outcome *outcome)
{
    struct sending *sending = arg;
    struct input *input = input_new(INPUT_CALL_DONE, sending->call, outcome->result);

    input->call = sending->call;
    input->outcome = *outcome;
    input->credentials = sending->credentials;
    scheduler_post(sending->run, input);
    end_sending(sending);
}

static void start_call(struct loaded_run *run, const struct machine_command *command)
{
    const struct call *call = command->call;
    struct call sent = *call;
    struct tool_outcome unsent = {TOOL_FAILED, .write = WRITE_REFUSED};
    const struct environment *env = &run->runner->env;
    struct sending *sending = xalloc(sizeof(*sending));

    *sending = (struct sending){.run = run,
                                .call = call,
                                .credentials = credentials_hold(custody_of(run)),
                                .is_write = call->write};
    run->queue->writes_in_flight += sending->is_write;
    memcpy(sent.effect_id, command->effect_id, ID_SIZE);
    if (command->data.len)
        sent.arguments = json_of(&command->data);
    LIST_INSERT_HEAD(&run->sendings, sending, link);
    if (machine_check_send(run->machine, call, sent.arguments, &unsent.error) == 0) {
        sending->request = env->tools->start(env->arg, run->queue->catalog->project, &sent,
                                             sending->credentials, on_call_done, sending);
        if (sending->request)
            return;
        error_set(&unsent.error, ERR_INTERNAL, "tool_unavailable", "The tool cannot be started");
    }
    on_call_done(sending, &unsent);
}

/* Stops every call if `call` is NULL. */
static void stop_calls(struct loaded_run *run, const struct call *call)
{
    for (struct sending *sending = LIST_FIRST(&run->sendings), *next; sending; sending = next) {
        next = LIST_NEXT(sending, link);
        if (!call || sending->call == call) {
            run->runner->env.tools->cancel(sending->call, sending->request);
            credentials_free(sending->credentials);
            end_sending(sending);
        }
    }
    if (call)
        withdraw(run, call);
}

static void send_member(struct loaded_run *run, const char *type, const char *key,
                        struct json value)
{
    scoped_buf struct buf frame = {0};

    json_open(&frame, NULL, '{');
    json_put_str(&frame, "type", type);
    json_put(&frame, key, value);
    json_close(&frame, '}');
    run->runner->env.sandbox->send(run->sandbox, json_of(&frame), 0);
}

void commands_ask_to_yield(struct loaded_run *run, int step)
{
    scoped_buf struct buf number = {0};

    run->step_to_yield = MAX(step, run->step_to_yield);
    json_put_int(&number, NULL, run->step_to_yield);
    if (run->sandbox_ready && run->step_to_yield)
        send_member(run, "yield", "step", json_of(&number));
}

/* What no journal holds goes ahead of any code, since the sandbox may be a new one. */
static void send_frame(struct loaded_run *run, struct json frame, double cpu_seconds)
{
    struct json type = json_get(frame, "type");

    if (json_is(type, "exec") || json_is(type, "restore")) {
        struct json masks = credentials_masks(custody_of(run));
        if (masks.text && !json_present(run->record->parent))
            send_member(run, "masks", "masks", masks);
        commands_ask_to_yield(run, 0);
    }
    run->runner->env.sandbox->send(run->sandbox, frame, cpu_seconds);
}

static void carry_out(struct loaded_run *run, const struct machine_command *command)
{
    const struct environment *env = &run->runner->env;
    struct json data = json_of(&command->data);
    struct input *order;

    switch (command->type) {
    case COMMAND_MODEL_START:
        start_model(run, data);
        break;
    case COMMAND_MODEL_STOP:
        stop_model(run);
        break;
    case COMMAND_PREVIEW_START:
        run->preview = env->sandbox->preview(env->arg, run->queue->project, data, on_previewed,
                                             on_preview_delayed, run);
        break;
    case COMMAND_PREVIEW_STOP:
        stop_preview(run);
        break;
    case COMMAND_SANDBOX_START:
        start_sandbox(run);
        break;
    case COMMAND_SANDBOX_SEND:
        if (run->sandbox)
            send_frame(run, data, command->cpu_seconds);
        else
            machine_break(run->machine, "a frame was sent with no sandbox");
        break;
    case COMMAND_SANDBOX_STOP:
        stop_sandbox(run);
        break;
    case COMMAND_CALL_START:
        start_call(run, command);
        break;
    case COMMAND_CALL_STOP:
        stop_calls(run, command->call);
        break;
    case COMMAND_LEDGER_ASK:
        ledger_begin(run, command->question);
        run->ledger.due = driver_now(run) + PATIENCE_MS;
        break;
    case COMMAND_LEDGER_RELEASE:
        ledger_release(run);
        break;
    case COMMAND_CHECKPOINT_STORE:
        json_put(&run->checkpoints, NULL, data);
        break;
    case COMMAND_RESULTS_READ:
        large_results_read(run, data);
        break;
    case COMMAND_SUB_AGENT_START:
    case COMMAND_SUB_AGENT_CANCEL:
        order = input_new(INPUT_MAKE_ORDER, NULL, (struct json){0});
        order->call = command->call;
        order->cancel = command->type == COMMAND_SUB_AGENT_CANCEL;
        scheduler_post(run, order);
        break;
    }
}

/* A checkpoint that comes after its step's commit has no event for the model's request to wait for.
 */
static struct machine_command *next_command(struct loaded_run *run)
{
    bool is_unsaved = run->checkpoints.len || run->commit.checkpoints.len;

    return is_unsaved && machine_asks_model_next(run->machine) ? NULL
                                                               : machine_next_command(run->machine);
}

void commands_carry_out(struct loaded_run *run)
{
    for (struct machine_command *command; (command = next_command(run));) {
        carry_out(run, command);
        machine_command_free(command);
    }
}

void commands_stop_all(struct loaded_run *run)
{
    stop_model(run);
    stop_preview(run);
    stop_sandbox(run);
    stop_calls(run, NULL);
    ledger_release(run);
    large_results_abandon(run);
}
