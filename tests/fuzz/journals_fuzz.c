/* An imported journal whose maker hashed it properly: lines of {"type", "data"}. If it is accepted,
 * it is shown, and its replay, fork and follow-up are run. */
#include "server/journal/event_schema.h"
#include "server/machine/context.h"
#include "server/request/origin.h"
#include "server/views/render.h"
#include "tests/fuzz/catalog.h"

static bool restore(struct record *record, struct json line)
{
    struct json data = json_get(line, "data");
    scoped_free char *type = json_strdup(json_get(line, "type"));
    int count = (int)record->event_count;
    char hash[DIGEST_SIZE];
    struct error err;

    if (!type || !data.text)
        return true;
    scoped_free char *prefix =
        xprintf("%s\n" RUN_ID "\n%d\n%s\n1\n", count ? record->events[count - 1].hash : "",
                count + 1, type);
    sha256_hex2(prefix, strlen(prefix), data.text, data.len, hash);
    struct stored_event event = {RUN_ID, count + 1, type, 1, hash, data.text, data.len};
    return record_restore(record, &event, &err) == 0 && event_schema_check_last(record, &err) == 0;
}

static void show(const struct record *record)
{
    scoped_buf struct buf out = {0}, request = {0};
    struct context context = {0};

    json_open(&out, NULL, '[');
    render_head(&out, record);
    render_state(&out, record);
    for (int i = 0; i < record->call_count; i++)
        render_call(&out, record->calls[i]);
    context_write(&context, &request, record, NULL);
    context_free(&context);
    json_put(&out, NULL, json_of(&request));
    json_close(&out, ']');
    check_written(&out);
}

/* Sends a frame with the members of an event's data. */
static void send_frame(struct machine *machine, const char *type, struct json members)
{
    scoped_buf struct buf frame = {0};

    json_open(&frame, NULL, '{');
    json_put_str(&frame, "type", type);
    json_put_int(&frame, "id", 1);
    json_splice(&frame, members);
    json_close(&frame, '}');
    machine_on_frame(machine, json_of(&frame), NULL, 0);
}

/* The worker does what the source's steps did, and stops at a step that the source lacks. */
static void run(struct record *record, const struct record *source, const struct catalog *catalog)
{
    const struct record *original = json_present(record->replay) ? source : NULL;
    struct machine *machine =
        machine_new(&(struct machine_parts){record, original, catalog, 0, now});
    const struct step *step;

    machine_start(machine);
    for (int turn = 0; turn < 50 && (step = record_step(source, settle(machine, record))); turn++) {
        for (int i = 0; i < step->call_count; i++) {
            send_frame(machine, "call", source->calls[step->first_call + i]->request);
            settle(machine, record);
        }
        scoped_buf struct buf printed = {0};
        json_decode(json_get(step->outcome, "stdout"), &printed);
        machine_on_frame(machine, JSON_LITERAL("{\"type\":\"output\",\"stream\":\"stdout\"}"),
                         buf_str(&printed), printed.len);
        send_frame(machine, "done", step->outcome);
    }
    machine_cancel(machine, "fuzz");
    check_sound(record, source);
    machine_free(machine);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    origin_function *const ways[] = {origin_replay, origin_fork, origin_follow_up};
    const struct json bodies[] = {{0}, {0}, JSON_LITERAL("{\"task\":\"t\"}")};
    const struct catalog catalog = small_catalog();
    scoped_record struct record *record = record_new(RUN_ID);
    struct error err;

    for (struct input input = input_of(data, size); input.at < input.end;)
        if (!restore(record, input_json(&input)))
            return 0;
    if (!record_ended(record))
        return 0;
    show(record);
    for (size_t i = 0; i < countof(ways); i++) {
        scoped_record struct record *next =
            ways[i](&(struct origin){RUN_ID, 1, "fuzz", bodies[i], &catalog, record}, &err);
        if (!next)
            continue;
        run(next, record, &catalog);
        show(next);
    }
    return 0;
}
