/* A worker's bytes, bare and inside Docker's framing. */
#include "server/sandbox/docker/demux.h"
#include "server/sandbox/frame.h"
#include "tests/fuzz/fuzz.h"

#include <event2/buffer.h>

static bool drain_frames(struct evbuffer *input)
{
    struct frame frame;
    struct error err;
    int whole;

    while ((whole = frame_peek(input, &frame, &err)) > 0) {
        CHECK(json_type(frame.header) == JSON_OBJECT && frame.size <= evbuffer_get_length(input));
        json_get(frame.header, "type");
        evbuffer_drain(input, frame.size);
    }
    return whole == 0;
}

static void feed(const uint8_t *data, size_t size, bool in_docker)
{
    struct evbuffer *outer = evbuffer_new(), *inner = evbuffer_new();
    struct demux demux = {0};
    size_t piece = 1 + size % 13;

    for (size_t at = 0; at < size; at += piece) {
        evbuffer_add(in_docker ? outer : inner, data + at, piece < size - at ? piece : size - at);
        if (!demux_feed(&demux, outer, inner) || !drain_frames(inner))
            break;
    }
    buf_free(&demux.errors);
    evbuffer_free(outer);
    evbuffer_free(inner);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    feed(data, size, false);
    feed(data, size, true);
    return 0;
}
