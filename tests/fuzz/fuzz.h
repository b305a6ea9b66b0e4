/* What the fuzz targets share. */
#pragma once

#include "base/json/write.h"
#include "base/mem.h"
#include "tests/unit/check.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

struct input {
    const char *at, *end;
};

static inline struct input input_of(const uint8_t *data, size_t size)
{
    return (struct input){(const char *)data, (const char *)data + size};
}

/* Takes the next line, and gives it as JSON; absent if it is not. */
static inline struct json input_json(struct input *input)
{
    const char *newline = memchr(input->at, '\n', (size_t)(input->end - input->at));
    struct json value;
    struct error err;

    json_parse(input->at, (size_t)((newline ? newline : input->end) - input->at), &value, &err);
    input->at = newline ? newline + 1 : input->end;
    return value;
}

/* Whatever went in, what we write must be JSON. */
static inline void check_written(const struct buf *written)
{
    struct json value;
    struct error err;

    CHECK(json_parse_wrapped(written->data, written->len, &value, &err) == 0);
}
