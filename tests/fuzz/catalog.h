/* A server with one model and two tools, for the targets that need a run. */
#pragma once

#include "server/journal/turns.h"
#include "server/machine/machine.h"
#include "tests/fuzz/fuzz.h"

#define RUN_ID "run_00000000000000000000000000"

static inline struct catalog small_catalog(void)
{
    static const char tools[] =
        "{\"charge\":{\"name\":\"charge\",\"effect\":\"write\",\"parameters\":{}},"
        "\"lookup\":{\"name\":\"lookup\",\"effect\":\"read\",\"parameters\":{}}}";
    static const struct toolset toolset = {{tools, sizeof(tools) - 1}};
    struct catalog catalog = {
        .models = JSON_LITERAL("{\"default\":{\"native_tools\":true}}"),
        .first_tools = &toolset,
        .sandbox = JSON_LITERAL("{\"python\":\"3\"}"),
    };
    struct error err;

    CHECK(policy_read_ceiling(JSON_LITERAL("{\"allow_hosts\":[\"a.example\"]}"), &catalog.ceiling,
                              &err) == 0);
    return catalog;
}

static inline int64_t now(void *arg)
{
    return 1000;
}

/* Answers every command at once, until the machine waits for the worker. Returns the step
 * that the worker was last told to run, or 0. */
static inline int settle(struct machine *machine, const struct record *record)
{
    struct machine_command *command;
    int step = 0;

    while (machine_on_durable(machine, record->event_count),
           (command = machine_next_command(machine))) {
        if (command->data.len)
            check_written(&command->data);
        if (command->type == COMMAND_PREVIEW_START)
            machine_on_preview(machine, (struct json){0}, "none");
        else if (command->type == COMMAND_SANDBOX_START)
            machine_on_sandbox_ready(machine, JSON_LITERAL("{}"));
        else if (command->type == COMMAND_SANDBOX_SEND)
            step = (int)json_int(json_get(json_of(&command->data), "step"), step);
        else if (command->type == COMMAND_LEDGER_ASK)
            machine_on_ledger(machine, &(struct ledger_answer){command->question->serial}, NULL);
        else if (command->type == COMMAND_CALL_START)
            machine_on_call_done(
                machine, command->call,
                &(struct tool_outcome){TOOL_SUCCEEDED, JSON_LITERAL("1"), .write = WRITE_DONE});
        else if (command->type == COMMAND_MODEL_START)
            machine_on_reply(machine,
                             &(struct model_reply){.text = {(char[]){"```py\n1\n```"}, 11},
                                                   .finish_reason = "stop"},
                             NULL);
        machine_command_free(command);
    }
    return step;
}

/* Outside input breaks no invariant, and whatever it made us write can be read back. `source`
 * is the run that it comes from, or NULL. */
static inline void check_sound(const struct record *record, const struct record *source)
{
    struct error err;
    scoped_record struct record *stored =
        turn_after(record->earlier.count ? record_hold(source) : NULL, RUN_ID, &err);

    CHECK(!json_is(json_get(json_get(record->stopping, "error"), "code"), "internal_error"));
    for (int64_t seq = 1; seq <= record->event_count; seq++) {
        struct stored_event event = record_event(record, seq);
        CHECK(record_restore(stored, &event, &err) == 0);
    }
}
