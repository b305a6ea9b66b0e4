/* The journal's events as types: writing one, and checking one against event_table.h. No I/O. */
#pragma once

#include "base/json/json.h"
#include "server/journal/format.h"

enum event_type {
#define EVENT(type, ...) type,
#include "server/journal/event_table.h"
};

/* What an event belongs to, which says where in a journal it may stand. */
enum event_scope {
    OF_RUN,
    OF_SANDBOX,  /* Of the run too, but leaves it parked if it is. */
    TO_RUN,      /* Likewise: it is sent to the run, which may be in any state. */
    OPENS_STEP,  /* Of the step under way, or the first event of the next. */
    IN_STEP,     /* Of the step under way. */
    AFTER_STEP,  /* Of the last step, once it has finished. */
    OF_ANY_CALL, /* Of a call, settled or not. */
    OF_CALL,     /* Of a call that is not settled. */
};

enum event_presence {
    OPTIONAL, /* May be absent or null. */
    EXPECTED, /* Always written, but no reader relies on it, so an import is not held to it. */
    REQUIRED,
};

struct event_field {
    const char *name;
    enum json_type type; /* JSON_ABSENT allows any. */
    enum event_presence presence;
    const char *meaning;
    const char *const *choices;        /* Of a string; NULL-terminated. */
    enum json_type items;              /* Of an array. */
    const struct event_field *members; /* Some of an object's, or of each one's in an array. */
    int format;                        /* The one that brought it, if later than its event's. */
};

struct event_definition {
    int format;
    enum event_scope scope;
    const char *when;
    const struct event_field *fields; /* Up to one with no name. */
};

/* Both by type. The names end with NULL. */
extern const char *const event_type_names[];
extern const struct event_definition event_definitions[];

/* The type of that name, or -1. */
int event_type_of(const char *name);
/* The format that a reader of this event must know. */
int event_format(enum event_type type, struct json data);

/* The value of a STRING field: at most one of these. */
struct event_text {
    const char *str;
    const struct buf *buf;
    struct json json;
};

/* The value of an ERROR field: the first three, of which `step` may be 0, or else `json`. */
struct event_error {
    const char *code, *message;
    int step;
    struct json json;
};

#define C_TYPE_NUMBER int64_t
#define C_TYPE_BOOL bool
#define C_TYPE_STRING struct event_text
#define C_TYPE_ERROR struct event_error
#define C_TYPE_ARRAY struct json
#define C_TYPE_OBJECT struct json
#define C_TYPE_ANY struct json
#define FIELD(name, type, ...) C_TYPE_##type name;
#define EVENT(type, name, format, scope, fold, when, ...) \
    struct type##_fields {                                \
        __VA_ARGS__                                       \
    };                                                    \
    struct buf type##_open(const struct type##_fields *fields);
#include "server/journal/event_table.h"

/* Opens an event's data, in a buffer that the caller owns and may add members to:
 *     EVENT_OPEN(EVENT_STEP_STARTED, .step = 1, .code.str = "x = 1")
 * A field that is not given is left out, and so is an optional one that is 0 or false. */
#define EVENT_OPEN(type, ...) type##_open(&(struct type##_fields){__VA_ARGS__})

/* Checks an event's fields in one pass, and names the one at fault. `strict` is for those that this
 * server writes: it also checks EXPECTED fields, and refuses undeclared and repeated ones. */
int event_check(enum event_type type, struct json data, bool strict, struct error *err);
