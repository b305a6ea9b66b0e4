#include "tests/unit/check.h"
#include "tests/unit/server/machine/runs.h"

static int64_t now(void *arg)
{
    return *(int64_t *)arg;
}

/* Takes every command, answering as an empty ledger, and says whether one stopped the sandbox. */
static bool stops_sandbox(struct machine *machine)
{
    bool stopped = false;

    machine_on_durable(machine, INT64_MAX);
    for (struct machine_command *command; (command = machine_next_command(machine));) {
        if (command->type == COMMAND_LEDGER_ASK)
            machine_on_ledger(machine, &(struct ledger_answer){command->question->serial}, NULL);
        stopped |= command->type == COMMAND_SANDBOX_STOP;
        machine_command_free(command);
    }
    return stopped;
}

static void call_charge(struct machine *machine)
{
    machine_on_frame(machine,
                     JSON_LITERAL("{\"type\":\"call\",\"id\":1,\"target\":\"charge\","
                                  "\"arguments\":{}}"),
                     NULL, 0);
}

/* Code that goes on calling while its run waits does not keep its sandbox any longer for it. */
int main(void)
{
    const struct catalog catalog = test_catalog();
    struct record *record = test_record(
        "\"kind\":\"run\",\"script\":[\"1\"],\"agent\":{\"policy\":{\"approval\":\"writes\"}}");
    int64_t time = 1000;

    struct machine *machine =
        machine_new(&(struct machine_parts){record, NULL, &catalog, 0, now, &time, 60000});
    machine_start(machine);
    machine_on_preview(machine, JSON_LITERAL("{\"preview\":{}}"), NULL);
    machine_on_sandbox_ready(machine, JSON_LITERAL("{}"));
    call_charge(machine);
    CHECK(!stops_sandbox(machine) && record->status == RUN_WAITING);

    int64_t eviction = machine_deadline(machine);
    time = eviction - 1;
    call_charge(machine);
    CHECK(record->call_count == 2 && !stops_sandbox(machine));
    time = eviction;
    machine_on_time(machine);
    CHECK(stops_sandbox(machine) && record->status == RUN_WAITING);

    machine_free(machine);
    record_free(record);
    return 0;
}
