/* What a step does before its events are durable, and how its prompt follows from the last. */
#include "base/mem.h"
#include "server/machine/context.h"
#include "tests/unit/check.h"
#include "tests/unit/server/machine/runs.h"

#define TASK(policy)                                                                \
    "\"kind\":\"run\",\"task\":\"t\",\"prompt\":{\"system\":\"s\",\"task\":\"t\"}," \
    "\"agent\":{\"max_steps\":100,\"model\":\"default\",\"policy\":" policy "}"

struct run {
    struct catalog catalog;
    struct record *record;
    struct machine *machine;
    int asked; /* How many requests the model has had. */
};

static int64_t now(void *arg)
{
    return 2000;
}

static void commit(struct run *run)
{
    machine_on_durable(run->machine, run->record->event_count);
}

static void check_request(const struct run *run, const struct buf *request)
{
    scoped_buf struct buf fresh = {0};
    struct context context = {0};

    context_write(&context, &fresh, run->record, NULL);
    context_free(&context);
    CHECK_STR(request->data, fresh.data);
}

/* Carries out all that may be, and says whether that had a command of this type. */
static bool gives(struct run *run, enum command_type type)
{
    bool given = false;

    for (struct machine_command *command; (command = machine_next_command(run->machine));) {
        given |= command->type == type;
        if (command->type == COMMAND_MODEL_START)
            check_request(run, &command->data);
        if (command->type == COMMAND_PREVIEW_START)
            machine_on_preview(run->machine, JSON_LITERAL("{\"preview\":{}}"), NULL);
        if (command->type == COMMAND_SANDBOX_START)
            machine_on_sandbox_ready(run->machine, JSON_LITERAL("{}"));
        machine_command_free(command);
    }
    return given;
}

static void start(struct run *run, const char *members)
{
    *run = (struct run){test_catalog(), test_record(members)};
    run->machine = machine_new(&(struct machine_parts){run->record, NULL, &run->catalog, 0, now});
    machine_start(run->machine);
}

static void end(struct run *run)
{
    machine_free(run->machine);
    record_free(run->record);
}

/* The model is asked only once all that it is shown is durable. */
static void ask(struct run *run)
{
    CHECK(!gives(run, COMMAND_MODEL_START) && !machine_preparing_since(run->machine));
    commit(run);
    CHECK(gives(run, COMMAND_MODEL_START));
}

static void reply(struct run *run)
{
    struct model_reply answer = {.finish_reason = "stop"};

    buf_printf(&answer.text, "```python\n%d\n```", ++run->asked);
    machine_on_reply(run->machine, &answer, NULL);
    buf_free(&answer.text);
}

static void finish_step(struct run *run, int width)
{
    scoped_free char *done = xprintf("{\"type\":\"done\",\"step\":%d,\"result_text\":\"%*d\"}",
                                     run->record->step_count, width, width);

    machine_on_frame(run->machine, (struct json){done, strlen(done)}, NULL, 0);
    CHECK(record_last_step(run->record)->observation.text);
}

static void test_a_step_needs_one_commit(uint64_t seed)
{
    struct error overflow;
    struct run run;

    error_set(&overflow, ERR_TOO_LARGE, "context_overflow", "too long");
    start(&run, TASK("{}"));
    for (int step = 1; step <= 30; step++) {
        ask(&run);
        if (step > 1 && draw(&seed, 4) == 0) {
            machine_on_reply(run.machine, NULL, &overflow);
            ask(&run);
        }
        reply(&run);
        CHECK(gives(&run, COMMAND_SANDBOX_SEND) && !machine_step_being_run(run.machine));
        CHECK(machine_preparing_since(run.machine) == now(NULL));
        if (draw(&seed, 4) == 0)
            CHECK(machine_take_message(run.machine, JSON_LITERAL("{\"text\":\"Also this.\"}"),
                                       &(struct sender){"someone"}, IGNORE_ERROR) == 0);
        finish_step(&run, (int)draw(&seed, 900));
    }
    CHECK(run.record->shortened > 0 && run.record->mailbox.told > 0);
    end(&run);
}

static void test_a_call_waits_for_its_step(void)
{
    struct run run;

    start(&run, TASK("{}"));
    ask(&run);
    reply(&run);
    CHECK(gives(&run, COMMAND_SANDBOX_SEND));
    machine_on_frame(
        run.machine,
        JSON_LITERAL("{\"type\":\"call\",\"id\":1,\"target\":\"lookup\",\"arguments\":{}}"), NULL,
        0);
    CHECK(!gives(&run, COMMAND_CALL_START) && !machine_preparing_since(run.machine));
    commit(&run);
    CHECK(gives(&run, COMMAND_CALL_START));
    end(&run);
}

static void test_watched_code_waits_for_its_start(void)
{
    struct run run;

    start(&run, TASK("{}"));
    machine_set_watched(run.machine, true);
    ask(&run);
    reply(&run);
    CHECK(!gives(&run, COMMAND_SANDBOX_START) && !machine_preparing_since(run.machine));
    commit(&run);
    CHECK(!gives(&run, COMMAND_SANDBOX_SEND));
    commit(&run);
    CHECK(gives(&run, COMMAND_SANDBOX_SEND) && machine_step_being_run(run.machine) == 1);
    end(&run);
}

static void test_code_waits_for_its_approval(void)
{
    struct run run;
    struct error err;

    start(&run, TASK("{\"approval\":\"every_step\"}"));
    ask(&run);
    reply(&run);
    CHECK(!gives(&run, COMMAND_SANDBOX_START) && !machine_preparing_since(run.machine));
    commit(&run);
    struct json id = json_get(run.record->waiting, "id");
    scoped_free char *body =
        xprintf("{\"id\":%.*s,\"decision\":\"approve\"}", (int)id.len, id.text);
    CHECK(machine_decide(run.machine, (struct json){body, strlen(body)}, "test", true, &err) == 0);
    machine_start(run.machine);
    CHECK(!gives(&run, COMMAND_SANDBOX_START));
    commit(&run);
    CHECK(gives(&run, COMMAND_SANDBOX_SEND));
    end(&run);
}

int main(void)
{
    for (uint64_t seed = 1; seed <= 5; seed++)
        test_a_step_needs_one_commit(seed);
    test_a_call_waits_for_its_step();
    test_watched_code_waits_for_its_start();
    test_code_waits_for_its_approval();
    return 0;
}
