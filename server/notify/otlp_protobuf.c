#include "server/notify/otlp_protobuf.h"

#include "base/mem.h"

#include <assert.h>

enum wire_type {
    WIRE_VARINT = 0,
    WIRE_FIXED64 = 1,
    WIRE_BYTES = 2,
};

/* How a field is written in JSON, and so how it is encoded. */
enum form {
    FORM_MESSAGE,
    FORM_STRING,
    FORM_HEX,
    FORM_ENUM,
    FORM_INT64,
    FORM_FIXED64,
};

struct proto_field {
    const char *name;
    unsigned number;
    enum form form;
    const struct proto_field *members;
};

/* The numbers are those of opentelemetry-proto's common.proto, resource.proto and trace.proto. */
static const struct proto_field any_value[] = {
    {"stringValue", 1, FORM_STRING},
    {"intValue", 3, FORM_INT64},
    {0},
};
static const struct proto_field key_value[] = {
    {"key", 1, FORM_STRING},
    {"value", 2, FORM_MESSAGE, any_value},
    {0},
};
static const struct proto_field status[] = {{"code", 3, FORM_ENUM}, {0}};
static const struct proto_field span[] = {
    {"traceId", 1, FORM_HEX},
    {"spanId", 2, FORM_HEX},
    {"parentSpanId", 4, FORM_HEX},
    {"name", 5, FORM_STRING},
    {"kind", 6, FORM_ENUM},
    {"startTimeUnixNano", 7, FORM_FIXED64},
    {"endTimeUnixNano", 8, FORM_FIXED64},
    {"attributes", 9, FORM_MESSAGE, key_value},
    {"status", 15, FORM_MESSAGE, status},
    {0},
};
static const struct proto_field scope[] = {
    {"name", 1, FORM_STRING},
    {"version", 2, FORM_STRING},
    {0},
};
static const struct proto_field scope_spans[] = {
    {"scope", 1, FORM_MESSAGE, scope},
    {"spans", 2, FORM_MESSAGE, span},
    {0},
};
static const struct proto_field resource[] = {{"attributes", 1, FORM_MESSAGE, key_value}, {0}};
static const struct proto_field resource_spans[] = {
    {"resource", 1, FORM_MESSAGE, resource},
    {"scopeSpans", 2, FORM_MESSAGE, scope_spans},
    {0},
};
static const struct proto_field export_request[] = {
    {"resourceSpans", 1, FORM_MESSAGE, resource_spans},
    {0},
};

static void put_varint(struct buf *out, uint64_t value)
{
    for (; value >= 0x80; value >>= 7)
        buf_putc(out, (char)(value | 0x80));
    buf_putc(out, (char)value);
}

static void put_tag(struct buf *out, const struct proto_field *field, enum wire_type type)
{
    put_varint(out, field->number << 3 | type);
}

static void put_message(struct buf *out, const struct proto_field *fields, struct json object);

static void put_field(struct buf *out, const struct proto_field *field, struct json value)
{
    scoped_buf struct buf bytes = {0};

    json_decode(value, &bytes);
    switch (field->form) {
    case FORM_ENUM:
    case FORM_INT64:
        put_tag(out, field, WIRE_VARINT);
        put_varint(out, (uint64_t)json_int(value, strtoll(buf_str(&bytes), NULL, 10)));
        return;
    case FORM_FIXED64:
        put_tag(out, field, WIRE_FIXED64);
        uint64_t number = strtoull(buf_str(&bytes), NULL, 10);
        for (int shift = 0; shift < 64; shift += 8)
            buf_putc(out, (char)(number >> shift));
        return;
    case FORM_HEX:
        for (size_t i = 0; i < bytes.len / 2; i++)
            bytes.data[i] =
                (char)strtol((char[]){bytes.data[2 * i], bytes.data[2 * i + 1], 0}, NULL, 16);
        buf_truncate(&bytes, bytes.len / 2);
        break;
    case FORM_MESSAGE:
        put_message(&bytes, field->members, value);
        break;
    case FORM_STRING:
        break;
    }
    put_tag(out, field, WIRE_BYTES);
    put_varint(out, bytes.len);
    buf_add(out, buf_str(&bytes), bytes.len);
}

static void put_message(struct buf *out, const struct proto_field *fields, struct json object)
{
    json_each_member (key, value, object) {
        const struct proto_field *field = fields;
        while (field->name && !json_is(key, field->name))
            field++;
        assert(field->name);
        if (json_type(value) != JSON_ARRAY)
            put_field(out, field, value);
        json_each (item, value)
            put_field(out, field, item);
    }
}

void otlp_protobuf_write(struct buf *out, struct json request)
{
    put_message(out, export_request, request);
}
