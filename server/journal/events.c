#include "server/journal/events.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/journal/record.h"

#include <string.h>

const char *const event_type_names[] = {
#define EVENT(type, name, ...) name,
#include "server/journal/event_table.h"
    NULL,
};

#define JSON_ANY JSON_ABSENT
#define JSON_ERROR JSON_OBJECT
const struct event_definition event_definitions[] = {
#define FIELD(name, type, ...) {#name, JSON_##type, __VA_ARGS__},
#define EVENT(type, name, format, scope, fold, when, ...) \
    {format, scope, when, (const struct event_field[]){__VA_ARGS__{0}}},
#include "server/journal/event_table.h"
};

static void put_text(struct buf *out, const char *key, struct event_text text)
{
    if (text.str)
        json_put_str(out, key, text.str);
    else if (text.buf)
        json_put_buf(out, key, text.buf);
    else
        json_put_optional(out, key, text.json);
}

static void put_error(struct buf *out, const char *key, struct event_error error)
{
    json_put_optional(out, key, error.json);
    if (!error.code)
        return;
    json_open(out, key, '{');
    json_put_str(out, "code", error.code);
    json_put_str(out, "message", error.message);
    if (error.step)
        json_put_int(out, "step", error.step);
    json_close(out, '}');
}

#define PUT_NUMBER(key, value, presence) \
    (presence || value ? json_put_int(&out, key, value) : (void)0)
#define PUT_BOOL(key, value, presence) \
    (presence || value ? json_put_bool(&out, key, value) : (void)0)
#define PUT_STRING(key, value, presence) put_text(&out, key, value)
#define PUT_ERROR(key, value, presence) put_error(&out, key, value)
#define PUT_ANY(key, value, presence) json_put_optional(&out, key, value)
#define PUT_ARRAY PUT_ANY
#define PUT_OBJECT PUT_ANY
#define FIELD(name, type, presence, ...) PUT_##type(#name, fields->name, presence != OPTIONAL);
#define EVENT(type, name, format, scope, fold, when, ...)      \
    struct buf type##_open(const struct type##_fields *fields) \
    {                                                          \
        struct buf out = {0};                                  \
        json_open(&out, NULL, '{');                            \
        __VA_ARGS__                                            \
        return out;                                            \
    }
#include "server/journal/event_table.h"

static int check_object(const struct event_field *fields, const char *path, struct json object,
                        bool strict, struct error *err);

static int check_value(const struct event_field *field, const char *path, struct json value,
                       struct error *err)
{
    if (!field->type || (field->presence == OPTIONAL && !json_present(value)))
        return 0;
    if (json_type(value) != field->type)
        return error_field(err, "invalid_field", path, field->name, "expected %s",
                           json_type_name(field->type));
    if (field->choices && choice_index(value, field->choices) < 0)
        return error_field(err, "invalid_field", path, field->name, "is not one of its choices");
    if (field->members && field->type == JSON_OBJECT)
        return check_object(field->members, field->name, value, false, err);
    for (struct json item = {0};
         (field->items || field->members) && json_next(value, NULL, &item);) {
        if (field->items && json_type(item) != field->items)
            return error_field(err, "invalid_field", path, field->name,
                               "has an item that is not %s", json_type_name(field->items));
        if (field->members && check_object(field->members, field->name, item, false, err) < 0)
            return -1;
    }
    return 0;
}

static int check_object(const struct event_field *fields, const char *path, struct json object,
                        bool strict, struct error *err)
{
    uint64_t seen = 0;
    char name[64];

    json_each_member (key, value, object) {
        int i = 0;
        while (fields[i].name && !json_is(key, fields[i].name))
            i++;
        if (strict && (!fields[i].name || seen >> i & 1))
            return error_field(err, "invalid_field", path, json_copy(key, name, sizeof(name)), "%s",
                               fields[i].name ? "appears twice" : "is not a field of this event");
        if (fields[i].name && (strict || fields[i].presence != EXPECTED) &&
            check_value(&fields[i], path, value, err) < 0)
            return -1;
        seen |= (uint64_t)1 << i;
    }
    for (int i = 0; fields[i].name; i++)
        if (fields[i].presence >= (strict ? EXPECTED : REQUIRED) && !(seen >> i & 1))
            return error_field(err, "invalid_field", path, fields[i].name, "is missing");
    return 0;
}

int event_check(enum event_type type, struct json data, bool strict, struct error *err)
{
    if (json_type(data) != JSON_OBJECT)
        return error_field(err, "invalid_field", NULL, "data", "expected an object");
    return check_object(event_definitions[type].fields, NULL, data, strict, err);
}

int event_type_of(const char *name)
{
    for (int type = 0; event_type_names[type]; type++)
        if (strcmp(event_type_names[type], name) == 0)
            return type;
    return -1;
}

int event_format(enum event_type type, struct json data)
{
    int format = event_definitions[type].format;

    for (const struct event_field *field = event_definitions[type].fields; field->name; field++)
        if (field->format > format && json_present(json_get(data, field->name)))
            format = field->format;
    return format;
}
