/* A failed read of the ledger fails no run, whether or not its call still needs the answer. */
#include "tests/unit/check.h"
#include "tests/unit/server/machine/runs.h"

static int64_t now(void *arg)
{
    return *(int64_t *)arg;
}

/* Takes every command. Returns the serial of the last question to the ledger, or 0. */
static int64_t take_question(struct machine *machine)
{
    int64_t serial = 0;

    machine_on_durable(machine, INT64_MAX);
    for (struct machine_command *command; (command = machine_next_command(machine));) {
        if (command->type == COMMAND_LEDGER_ASK)
            serial = command->question->serial;
        machine_command_free(command);
    }
    return serial;
}

int main(void)
{
    const struct catalog catalog = test_catalog();
    struct record *record = test_record(
        "\"kind\":\"run\",\"task\":\"Pay.\",\"prompt\":{\"system\":\"\",\"task\":\"Pay.\"},"
        "\"agent\":{\"model\":\"default\",\"max_steps\":5,\"policy\":{}}");
    struct model_reply reply = {.finish_reason = "stop"};
    struct error unreadable, killed;
    int64_t time = 1000;

    error_set(&unreadable, ERR_INTERNAL, "storage_error", "the database failed");
    error_set(&killed, ERR_UNAVAILABLE, "memory_limit", "out of memory");
    buf_puts(&reply.text, "```python\ncharge()\n```");
    struct machine *machine =
        machine_new(&(struct machine_parts){record, NULL, &catalog, 0, now, &time});
    machine_start(machine);
    machine_on_reply(machine, &reply, NULL);
    machine_on_preview(machine, JSON_LITERAL("{\"preview\":{}}"), NULL);
    machine_on_sandbox_ready(machine, JSON_LITERAL("{}"));
    machine_on_frame(machine,
                     JSON_LITERAL("{\"type\":\"call\",\"id\":1,\"target\":\"charge\","
                                  "\"arguments\":{}}"),
                     NULL, 0);
    machine_on_ledger(machine, &(struct ledger_answer){take_question(machine)}, &unreadable);
    CHECK(!take_question(machine));
    time = machine_deadline(machine);
    machine_on_time(machine);
    int64_t again = take_question(machine);
    CHECK(again);

    machine_on_sandbox_closed(machine, &killed);
    machine_on_ledger(machine, &(struct ledger_answer){again}, &unreadable);
    CHECK(record->killed_steps == 1 && !record->stopping.text && record->status == RUN_RUNNING);

    buf_free(&reply.text);
    machine_free(machine);
    record_free(record);
    return 0;
}
