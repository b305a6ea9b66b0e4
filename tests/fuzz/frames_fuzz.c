/* A hostile worker's frames, one a line, given to a running step. */
#include "server/request/origin.h"
#include "tests/fuzz/catalog.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const struct catalog catalog = small_catalog();
    struct json body = JSON_LITERAL("{\"task\":\"t\",\"agent\":{\"tools\":[\"charge\",\"ask_user\"]"
                                    ",\"bind\":{\"charge\":{\"a\":1}},\"vision\":true,"
                                    "\"answer_schema\":{\"type\":\"integer\"},\"policy\":{\"output_"
                                    "kb\":1,\"allow_hosts\":[\"a.example\"]}}}");
    struct error err;
    scoped_record struct record *record =
        origin_create(&(struct origin){RUN_ID, 1000, "fuzz", body, &catalog}, &err);

    CHECK(record);
    struct machine *machine = machine_new(&(struct machine_parts){record, NULL, &catalog, 0, now});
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
    check_sound(record, NULL);
    machine_free(machine);
    return 0;
}
