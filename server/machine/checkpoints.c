#include "server/machine/internal.h"

#include "base/log.h"
#include "base/mem.h"
#include "server/journal/files/manifest.h"

#include <math.h>
#include <stdio.h>
#include <sys/param.h>

#define MAX_INDEX (48 * KIB)
#define MAX_CPU_MS ((int64_t)1 << 40)
/* What the run waits for a checkpoint, until the worker says that it is a large one. */
#define SMALL_PATIENCE_MS 2000
#define LARGE_BYTES (4 * (int64_t)MIB)
#define MAX_SAVING_MS 60000
/* All that a run stores may be this many times as large as one checkpoint. */
#define RUN_ROOM_FACTOR 16
/* A large checkpoint is pruned once it is this many steps of its run old, or this many turns. */
#define STEPS_KEPT 4
#define TURNS_KEPT 3

void checkpoint_set(struct checkpoint *checkpoint, struct json data)
{
    struct buf copy = {0};

    json_put_optional(&copy, NULL, data);
    buf_free(&checkpoint->data);
    data = json_of(&copy);
    *checkpoint = (struct checkpoint){.data = copy,
                                      .step = (int)json_int(json_get(data, "step"), 0),
                                      .cpu_ms = json_int(json_get(data, "cpu_ms"), 0),
                                      .bytes = json_int(json_get(data, "bytes"), 0)};
}

void checkpoints_free(struct checkpoints *checkpoints)
{
    buf_free(&checkpoints->latest.data);
    buf_free(&checkpoints->complete.data);
    *checkpoints = (struct checkpoints){0};
}

static struct json stored_parts(const struct machine *machine)
{
    return json_get(json_of(&machine->checkpoints.latest.data), "parts");
}

void checkpoints_ask(struct machine *machine, struct buf *frame)
{
    const struct record *record = machine->record;
    struct execution *execution = &machine->execution;
    int64_t room = (machine->policy.memory_mb + machine->policy.workspace_mb) * (int64_t)MIB;
    bool ends_script = json_present(record->script) && steps_is_last(record, execution->step);

    room = MIN(room, RUN_ROOM_FACTOR * room - machine->checkpoints.spent_bytes);
    if (execution->rebuilding || machine->parts.tape || ends_script || room <= 0)
        return;
    execution->asks_checkpoint = true;
    json_put_int(frame, "checkpoint", room);
    json_open(frame, "stored", '[');
    json_each (part, stored_parts(machine))
        json_put(frame, NULL, json_get(part, "digest"));
    json_close(frame, ']');
}

/* Waiting must not be what takes the run past its own limit. */
static int64_t patience_until(const struct machine *machine, int64_t ms)
{
    double left = machine->policy.run_wall_seconds * 1000 - (double)machine_active_ms(machine);

    return machine->checkpoints.saving.since + (int64_t)fmin((double)ms, left / 2);
}

/* So saving adds at most half to the time of the work that it protects. */
static void expect_large(struct machine *machine)
{
    struct checkpoints *checkpoints = &machine->checkpoints;

    checkpoints->saving.large = true;
    checkpoints->saving.awaited_until =
        patience_until(machine, MIN(checkpoints->unsaved_ms / 2, MAX_SAVING_MS));
}

void checkpoints_expect(struct machine *machine, struct json done, struct buf *outcome)
{
    const struct execution *execution = &machine->execution;
    const struct record *record = machine->record;
    struct saving *saving = &machine->checkpoints.saving;

    machine->checkpoints.unsaved_ms += machine_active_ms(machine) - execution->began_active_ms;
    if (!execution->asks_checkpoint || !json_true(json_get(done, "checkpoint")))
        return;
    *saving = (struct saving){.step = execution->step->number, .since = machine_now(machine)};
    saving->awaited_until = patience_until(machine, SMALL_PATIENCE_MS);
    if (machine->checkpoints.latest.bytes > LARGE_BYTES)
        expect_large(machine);
    /* No other run has this hash, and a copy of the step takes the name along. */
    snprintf(saving->name, sizeof(saving->name), "%.16s",
             record->events[record->event_count - 1].hash);
    json_put_str(outcome, "checkpoint", saving->name);
}

bool checkpoints_awaited(const struct machine *machine)
{
    const struct saving *saving = &machine->checkpoints.saving;

    return saving->step && machine_now(machine) < saving->awaited_until;
}

bool checkpoints_imminent(const struct machine *machine)
{
    return checkpoints_awaited(machine) && !machine->checkpoints.saving.large;
}

int64_t checkpoints_deadline(const struct machine *machine)
{
    const struct saving *saving = &machine->checkpoints.saving;

    return machine->active && saving->step ? saving->awaited_until : 0;
}

void checkpoints_on_time(struct machine *machine)
{
    if (!checkpoints_awaited(machine))
        machine->checkpoints.saving.awaited_until = 0;
}

void checkpoints_on_start(struct machine *machine)
{
    struct saving *saving = &machine->checkpoints.saving;
    int64_t ms = MIN(MAX(machine->checkpoints.unsaved_ms / 2, SMALL_PATIENCE_MS), MAX_SAVING_MS);

    if (!saving->held)
        return;
    saving->held = false;
    saving->since = machine_now(machine);
    saving->awaited_until = patience_until(machine, ms);
}

int64_t checkpoints_saving_until(const struct machine *machine)
{
    const struct saving *saving = &machine->checkpoints.saving;

    return saving->step ? saving->since + MAX_SAVING_MS : 0;
}

int64_t machine_saving_since(const struct machine *machine)
{
    return machine->checkpoints.saving.step ? machine->checkpoints.saving.since : 0;
}

/* A worker can name only what it has sent, or what its own state was saved in. */
static bool put_parts(struct buf *data, const struct machine *machine, struct json named,
                      struct json sent)
{
    scoped_map struct map known = {0};
    struct json lists[] = {stored_parts(machine), sent};
    scoped_free struct blob *blobs = NULL;
    int64_t bytes = 0;
    int count = 0, listed = 0;

    for (size_t i = 0; i < countof(lists); i++)
        json_each (part, lists[i])
            *array_push(blobs, count) = manifest_blob(part);
    for (int i = 0; i < count; i++)
        map_put(&known, blobs[i].digest, &blobs[i]);
    json_open(data, "parts", '[');
    json_each (item, named) {
        char digest[DIGEST_SIZE + 1];
        const struct blob *blob = map_get(&known, json_copy(item, digest, sizeof(digest)));
        if (!blob || ++listed > CHECKPOINT_MAX_PARTS)
            return false;
        json_open(data, NULL, '{');
        json_put_str(data, "digest", blob->digest);
        json_put_int(data, "size", blob->size);
        json_close(data, '}');
        bytes += blob->size;
    }
    json_close(data, ']');
    json_put_int(data, "bytes", bytes);
    return bytes <= (machine->policy.memory_mb + machine->policy.workspace_mb) * (int64_t)MIB;
}

static void put_if_prunable(struct buf *out, const struct machine *machine, const struct step *step)
{
    if (step->number != machine->checkpoints.complete.step)
        json_put_optional(out, NULL, json_get(step->outcome, "checkpoint"));
}

/* Never those of a fork's source, nor the ends of the last turns, where branches begin. */
static void put_prunable(struct buf *out, const struct machine *machine, int number)
{
    const struct record *record = machine->record;
    int own = 0, turns = 0;

    json_open(out, "prunable", '[');
    for (int i = number - 1; i > 0 && !record_step(record, i)->from_journal; i--)
        if (step_in_state(record_step(record, i)) && ++own == STEPS_KEPT)
            put_if_prunable(out, machine, record_step(record, i));
    for (int i = record->earlier_steps; !own && i > 0 && turns < TURNS_KEPT; i--) {
        const struct step *step = record_step(record, i);
        if (turns == TURNS_KEPT - 1)
            put_if_prunable(out, machine, step);
        turns += json_true(json_get(step->preface.message, "task"));
    }
    json_close(out, ']');
}

static void log_missing(const struct machine *machine, int step, struct json reason)
{
    scoped_free char *why = json_strdup(reason);

    log_warn(machine->record->id, "step %d has no checkpoint: %s", step,
             why ? why : "the worker sent one that is malformed, too large or not all stored");
}

/* A checkpoint that cannot be taken up is only missing. */
static bool take(struct machine *machine, const struct saving *saving, struct json frame,
                 struct json sent)
{
    struct checkpoints *checkpoints = &machine->checkpoints;
    struct json index = json_get(frame, "index");
    int64_t cpu_ms = json_int(json_get(frame, "cpu_ms"), 0);
    bool complete = json_true(json_get(frame, "complete"));
    scoped_buf struct buf data = {0};
    struct buf order = {0};

    json_each (part, sent)
        checkpoints->spent_bytes += manifest_blob(part).size;
    if (json_type(index) != JSON_STRING || index.len > MAX_INDEX + 2)
        return false;
    json_open(&data, NULL, '{');
    json_put_int(&data, "step", saving->step);
    json_put_bool(&data, "complete", complete);
    json_put_int(&data, "cpu_ms", MIN(MAX(cpu_ms, 0), MAX_CPU_MS));
    if (!put_parts(&data, machine, json_get(frame, "parts"), sent))
        return false;
    json_put(&data, "index", index);
    json_close(&data, '}');
    checkpoint_set(&checkpoints->latest, json_of(&data));
    if (complete)
        checkpoint_set(&checkpoints->complete, json_of(&data));
    checkpoints->unsaved_ms = 0;

    json_open(&order, NULL, '{');
    json_put_str(&order, "name", saving->name);
    put_prunable(&order, machine, saving->step);
    json_put(&order, "checkpoint", json_of(&data));
    json_close(&order, '}');
    /* It waits for no event, so that it can share their commit. */
    struct machine_command *command =
        xnew(struct machine_command, .type = COMMAND_CHECKPOINT_STORE, .data = order);
    TAILQ_INSERT_HEAD(&machine->commands, command, link);
    return true;
}

int checkpoints_on_frame(struct machine *machine, struct json frame, struct json sent)
{
    struct checkpoints *checkpoints = &machine->checkpoints;
    struct saving saving = checkpoints->saving;

    if (!saving.step)
        return -1;
    if (json_is(json_get(frame, "type"), "checkpoint")) {
        checkpoints->saving = (struct saving){0};
        if (!take(machine, &saving, frame, sent))
            log_missing(machine, saving.step, json_get(frame, "failed"));
    } else if (saving.awaited_until && !saving.large) {
        expect_large(machine);
    }
    return 0;
}
