/* The table and the fold, under events that are drawn at random from the table itself. */
#include "base/json/write.h"
#include "base/mem.h"
#include "server/journal/copy.h"
#include "tests/unit/check.h"

#define RUN "run_00000000000000000000000000"
#define MAX_TYPES 64

enum damage {
    NONE,
    OMITTED,
    MISTYPED,
    REPEATED,
    MISSPELT,
    NO_SUCH_CHOICE
};

static int accepted[MAX_TYPES], out_of_order[MAX_TYPES], damages[NO_SUCH_CHOICE + 1];
static uint32_t type_count;

static int64_t number_for(const char *name, enum event_type type, const struct record *record,
                          uint64_t *seed)
{
    if (strcmp(name, "format") == 0)
        return 1;
    if (strcmp(name, "step") == 0)
        return record->step_count + (draw(seed, 3) == 0);
    if (strcmp(name, "call") == 0)
        return record->call_count + (draw(seed, 4) > 0) * (type == EVENT_CALL_REQUESTED);
    if (strcmp(name, "start_at") == 0)
        return 1000;
    return draw(seed, 3);
}

static void put_members(struct buf *out, const struct event_field *members)
{
    for (; members && members->name; members++)
        json_put(out, members->name,
                 members->type == JSON_STRING   ? JSON_LITERAL("\"x\"")
                 : members->type == JSON_NUMBER ? JSON_LITERAL("1")
                                                : JSON_LITERAL("{}"));
}

static void put_field(struct buf *out, const struct event_field *field, enum event_type type,
                      const struct record *record, uint64_t *seed)
{
    uint32_t choices = 0;

    while (field->choices && field->choices[choices])
        choices++;
    if (field->type == JSON_STRING) {
        json_put_str(out, field->name, choices ? field->choices[draw(seed, choices)] : RUN);
    } else if (field->type == JSON_NUMBER) {
        json_put_int(out, field->name, number_for(field->name, type, record, seed));
    } else if (field->type == JSON_BOOL) {
        json_put_bool(out, field->name, draw(seed, 2));
    } else if (field->type == JSON_ARRAY) {
        json_put(out, field->name, JSON_LITERAL("[]"));
    } else {
        json_open(out, field->name, '{');
        put_members(out, field->members);
        json_close(out, '}');
    }
}

static bool can_damage(const struct event_field *field, enum damage damage)
{
    return damage == OMITTED          ? field->presence != OPTIONAL
           : damage == MISTYPED       ? field->type != JSON_ABSENT
           : damage == NO_SUCH_CHOICE ? field->choices != NULL
                                      : damage != NONE;
}

/* Writes an event. Returns the name of the field that it damaged, or NULL. */
static const char *put_event(struct buf *out, enum event_type type, enum damage damage,
                             const struct record *record, uint64_t *seed)
{
    const char *damaged = NULL;

    json_open(out, NULL, '{');
    for (const struct event_field *field = event_definitions[type].fields; field->name; field++) {
        if (damaged || !can_damage(field, damage) || draw(seed, 2)) {
            if (field->presence != OPTIONAL || draw(seed, 2))
                put_field(out, field, type, record, seed);
            continue;
        }
        scoped_free char *misspelt = xprintf("%s_", field->name);
        damaged = field->name;
        if (damage == MISTYPED)
            json_put(out, damaged,
                     field->type == JSON_BOOL ? JSON_LITERAL("1") : JSON_LITERAL("true"));
        if (damage == NO_SUCH_CHOICE || damage == MISSPELT)
            json_put_str(out, damage == MISSPELT ? misspelt : damaged, "?");
        for (int i = 0; damage == REPEATED && i < 2; i++)
            put_field(out, field, type, record, seed);
    }
    json_close(out, '}');
    return damaged;
}

/* Every byte of the record, its steps and its calls. */
static void photograph(struct buf *out, const struct record *record)
{
    buf_add(out, record, sizeof(*record));
    for (int i = 0; i < record->step_count; i++)
        buf_add(out, record->steps[i], sizeof(struct step));
    for (int i = 0; i < record->call_count; i++)
        buf_add(out, record->calls[i], sizeof(struct call));
}

static void try_event(struct record *record, uint64_t *seed)
{
    enum event_type type =
        record->event_count || !draw(seed, 4) ? draw(seed, type_count) : EVENT_RUN_CREATED;
    enum damage damage = draw(seed, 4) ? NONE : draw(seed, countof(damages));
    scoped_buf struct buf data = {0};
    scoped_buf struct buf before = {0};
    scoped_buf struct buf after = {0};
    struct error err;

    /* Or few runs would get far. */
    if (type == EVENT_RUN_FINISHED && draw(seed, 10))
        return;
    const char *damaged = put_event(&data, type, damage, record, seed);
    photograph(&before, record);
    if (record_append(record, type, draw(seed, 1000), json_of(&data), &err) == 0) {
        CHECK(!damaged);
        accepted[type]++;
        return;
    }
    photograph(&after, record);
    CHECK(before.len == after.len && memcmp(before.data, after.data, before.len) == 0);
    CHECK_STR(err.code, "internal_error");
    CHECK(strstr(err.message, event_type_names[type]));
    CHECK(strstr(err.message, damaged ? damaged : "cannot follow"));
    out_of_order[type] += !damaged;
    damages[damage] += damaged != NULL;
}

/* What was accepted reads back the same, and its finished steps can be copied, as by a fork. */
static void check_journal(const struct record *record)
{
    scoped_record struct record *restored = record_new(RUN);
    scoped_record struct record *fork = record_new(RUN);
    struct copier copier = {fork};
    struct error err;

    for (int64_t seq = 1; seq <= record->event_count; seq++) {
        struct stored_event event = record_event(record, seq);
        CHECK(record_restore(restored, &event, &err) == 0);
        CHECK(seq > 1 || record_restore(fork, &event, &err) == 0);
    }
    CHECK(restored->status == record->status && restored->active_ms == record->active_ms &&
          restored->step_count == record->step_count && restored->call_count == record->call_count);
    for (int i = 0; i < record->step_count && record->steps[i]->outcome.text; i++) {
        copy_step(&copier, record, record->steps[i]);
        CHECK(!copier.err.code && fork->step_count == i + 1);
        CHECK(fork->steps[i]->from_journal && fork->steps[i]->killed == record->steps[i]->killed);
    }
}

static void test_random_journals(void)
{
    while (event_type_names[type_count])
        type_count++;
    CHECK(type_count <= MAX_TYPES);
    for (uint64_t run = 0, seed = 1; run < 100; run++) {
        scoped_record struct record *record = record_new(RUN);
        for (int i = 0; i < 400; i++)
            try_event(record, &seed);
        check_journal(record);
    }
    for (uint32_t type = 0; type < type_count; type++)
        CHECK(accepted[type] && out_of_order[type]);
    for (size_t damage = OMITTED; damage < countof(damages); damage++)
        CHECK(damages[damage]);
}

static void test_no_name_is_repeated(void)
{
    scoped_map struct map seen = {0};

    for (int type = 0; event_type_names[type]; type++) {
        int count = 0;
        CHECK(map_count_up(&seen, event_type_names[type]) == 1);
        for (const struct event_field *field = event_definitions[type].fields; field->name; field++)
            CHECK(*field->meaning && ++count < 64); /* event_check() keeps one bit for each. */
    }
}

static void test_writer(void)
{
    const struct buf with_nul = {(char[]){"a\0b"}, 3};
    scoped_buf struct buf finished =
        EVENT_OPEN(EVENT_STEP_FINISHED, .error = {"c", "m"}, .step = 2, .stdout.buf = &with_nul,
                   .stderr.str = "", .result = JSON_LITERAL("1e999"));
    scoped_buf struct buf decided = EVENT_OPEN(EVENT_RUN_DECIDED, .step = 0, .expired = false);

    CHECK_STR(
        finished.data,
        "{\"step\":2,\"killed\":false,\"final\":false,\"stdout\":\"a\\u0000b\",\"stderr\":\"\","
        "\"result\":1e999,\"error\":{\"code\":\"c\",\"message\":\"m\"}");
    CHECK_STR(decided.data, "{");
}

static void test_written_and_imported(void)
{
    static const struct {
        enum event_type type;
        const char *data, *written, *imported; /* The last two are the field at fault, or "". */
    } cases[] = {
        {EVENT_RUN_SUSPENDED, "{\"message\":null}", "", ""},
        {EVENT_RUN_SUSPENDED, "{\"newer\":1}", "newer", ""},
        {EVENT_RUN_SUSPENDED, "{\"mess\\u0061ge\":1}", "message", "message"},
        {EVENT_RUN_SUSPENDED, "[]", "data", "data"},
        {EVENT_RUN_STARTED, "{}", "recovery", ""},
        {EVENT_RUN_SEEDED, "{\"seed\":null,\"seed\":\"s\"}", "seed", "seed"},
        {EVENT_RUN_FINISHED, "{\"status\":\"running\"}", "status", "status"},
        {EVENT_RUN_FINISHED, "{\"status\":\"failed\",\"error\":{\"code\":\"c\"}}", "error.message",
         "error.message"},
        {EVENT_RUN_CREATED, "{\"tools\":[{\"name\":\"a\"},7]}", "tools.name", "tools.name"},
        {EVENT_RUN_CREATED, "{\"script\":[\"1\",2]}", "script", "script"},
    };

    for (size_t i = 0; i < countof(cases); i++) {
        for (int strict = 0; strict < 2; strict++) {
            struct json data = {cases[i].data, strlen(cases[i].data)};
            struct error err;
            CHECK_STR(event_check(cases[i].type, data, strict, &err) < 0 ? err.field : "",
                      strict ? cases[i].written : cases[i].imported);
        }
    }
}

static void test_delay(void)
{
    scoped_record struct record *record = record_new(RUN);
    struct error err;

    CHECK(record_append_copy(record, EVENT_RUN_CREATED, -1,
                             JSON_LITERAL("{\"format\":1,\"family\":\"" RUN "\"}"), &err) == 0);
    CHECK(record_append(record, EVENT_RUN_SUSPENDED, 1, JSON_LITERAL("{\"message\":\"m\"}"),
                        &err) == 0);
    CHECK(json_is(record->delay, "m"));
    CHECK(record_append(record, EVENT_RUN_SUSPENDED, INT64_MAX, JSON_LITERAL("{}"), &err) == 0);
    CHECK(json_is(record->delay, "m"));
    CHECK(record_append(record, EVENT_RUN_STARTED, 2, JSON_LITERAL("{\"recovery\":false}"), &err) ==
          0);
    CHECK(!record->delay.text);
}

int main(void)
{
    test_no_name_is_repeated();
    test_writer();
    test_written_and_imported();
    test_delay();
    test_random_journals();
    return 0;
}
