#include "server/sandbox/docker/demux.h"
#include "tests/unit/check.h"

#include <endian.h>
#include <event2/buffer.h>
#include <sys/param.h>

struct streams {
    struct buf wire;
    struct buf output;
    struct buf errors;
};

static void add_piece(struct streams *streams, uint64_t *seed)
{
    uint8_t stream = (uint8_t)(1 + draw(seed, 3));
    uint32_t len = draw(seed, draw(seed, 8) ? 20 : 6000);

    buf_add(&streams->wire, (uint8_t[]){stream, 0, 0, 0}, 4);
    buf_add(&streams->wire, &(uint32_t){htobe32(len)}, 4);
    for (uint32_t i = 0; i < len; i++) {
        char byte = (char)draw(seed, 4); /* So that content often looks like a header. */
        buf_putc(&streams->wire, byte);
        buf_putc(stream == 1 ? &streams->output : &streams->errors, byte);
    }
}

/* Feeds `wire` in pieces of any size, until it ends or is refused. */
static bool feed(struct demux *demux, const struct buf *wire, struct evbuffer *output,
                 uint64_t *seed)
{
    struct evbuffer *input = evbuffer_new();
    bool good = true;

    for (size_t at = 0; good && at < wire->len;) {
        size_t wanted = draw(seed, draw(seed, 4) ? 12 : 3000);
        size_t len = MIN(wire->len - at, wanted);
        evbuffer_add(input, wire->data + at, len);
        at += len;
        good = demux_feed(demux, input, output);
        CHECK(!good || evbuffer_get_length(input) < 8);
    }
    evbuffer_free(input);
    return good;
}

/* However the stream is cut, all comes out; after a bad header, all that came before it. */
static void check_stream(uint64_t seed)
{
    struct streams streams = {0};
    struct demux demux = {0};
    struct evbuffer *output = evbuffer_new();
    bool spoiled = draw(&seed, 4) == 0;

    for (uint32_t pieces = draw(&seed, 60); pieces > 0; pieces--)
        add_piece(&streams, &seed);
    if (spoiled) {
        uint8_t header[] = {1, 0, 0, 0, 0, 0, 0, 1, 'x'};
        header[draw(&seed, 4)] = (uint8_t)(4 + draw(&seed, 252));
        buf_add(&streams.wire, header, sizeof(header));
    }
    CHECK(feed(&demux, &streams.wire, output, &seed) == !spoiled);
    CHECK(evbuffer_get_length(output) == streams.output.len);
    CHECK(streams.output.len == 0 ||
          memcmp(evbuffer_pullup(output, -1), streams.output.data, streams.output.len) == 0);
    CHECK(demux.errors.len == MIN(streams.errors.len, DEMUX_MAX_ERRORS));
    CHECK(memcmp(buf_str(&demux.errors), buf_str(&streams.errors), demux.errors.len) == 0);

    evbuffer_free(output);
    buf_free(&demux.errors);
    buf_free(&streams.wire);
    buf_free(&streams.output);
    buf_free(&streams.errors);
}

int main(void)
{
    for (uint64_t seed = 0; seed < 500; seed++)
        check_stream(seed);
    return 0;
}
