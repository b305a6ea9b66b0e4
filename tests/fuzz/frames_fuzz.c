/* A hostile worker's frames, one a line, given to a running step. */
#include "server/machine/machine.h"
#include "server/request/origin.h"
#include "tests/fuzz/catalog.h"

static int64_t now(void *arg)
{
    return 1000;
}

/* Answers every command at once, until the machine waits for the worker. */
static void settle(struct machine *machine, const struct record *record)
{
    struct machine_command *command;

    while (machine_on_durable(machine, record->event_count),
           (command = machine_next_command(machine))) {
        if (command->data.len)
            check_written(&command->data);
        if (command->type == COMMAND_PREVIEW_START)
            machine_on_preview(machine, (struct json){0}, "none");
        else if (command->type == COMMAND_SANDBOX_START)
            machine_on_sandbox_ready(machine, JSON_LITERAL("{}"));
        else if (command->type == COMMAND_CALL_START)
            machine_on_call_done(machine, command->call,
                                 &(struct tool_outcome){TOOL_SUCCEEDED, JSON_LITERAL("1")});
        else if (command->type == COMMAND_MODEL_START)
            machine_on_reply(machine,
                             &(struct model_reply){.text = {(char[]){"```py\n1\n```"}, 11},
                                                   .finish_reason = "stop"},
                             NULL);
        machine_command_free(command);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const struct catalog catalog = small_catalog();
    struct json body = JSON_LITERAL("{\"task\":\"t\",\"agent\":{\"tools\":[\"charge\",\"ask_user\"]"
                                    ",\"bind\":{\"charge\":{\"a\":1}},\"vision\":true,"
                                    "\"answer_schema\":{\"type\":\"integer\"},\"policy\":{\"output_"
                                    "kb\":1,\"allow_hosts\":[\"a.example\"]}}}");
    struct ledger ledger = {0};
    struct error err;
    scoped_record struct record *record =
        origin_create(&(struct origin){RUN_ID, 1000, "fuzz", body, &catalog}, &err);
    scoped_record struct record *stored = record_new(RUN_ID);

    CHECK(record);
    struct machine *machine =
        machine_new(&(struct machine_parts){record, NULL, &ledger, &catalog, 0, now});
    machine_start(machine);
    settle(machine, record);
    CHECK(machine_active(machine) && record->steps[0]->start.text);
    for (struct input input = input_of(data, size);
         input.at < input.end && machine_active(machine);) {
        struct json frame = input_json(&input);
        if (json_type(frame) == JSON_OBJECT)
            machine_on_frame(machine, frame, frame.text, frame.len);
        settle(machine, record);
    }
    /* Whatever a worker made us write, we must be able to read back. */
    for (int64_t seq = 1; seq <= record->event_count; seq++) {
        struct stored_event event = record_event(record, seq);
        CHECK(record_restore(stored, &event, &err) == 0);
    }
    machine_free(machine);
    ledger_free(&ledger);
    return 0;
}
