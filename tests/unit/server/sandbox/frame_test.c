#include "base/mem.h"
#include "server/sandbox/frame.h"
#include "tests/unit/check.h"

#include <arpa/inet.h>
#include <event2/buffer.h>

#define FRAMES 20

static void random_body(uint64_t *seed, struct buf *body)
{
    for (uint32_t left = draw(seed, 3) ? draw(seed, 40) : draw(seed, 9000); left > 0; left--)
        buf_putc(body, (char)draw(seed, 256));
}

/* However the stream is cut up, the same frames come out, each as soon as it is whole. */
static void test_round_trip(uint64_t seed)
{
    struct evbuffer *wire = evbuffer_new();
    struct evbuffer *input = evbuffer_new();
    struct buf headers[FRAMES] = {0};
    struct buf bodies[FRAMES] = {0};
    struct frame frame;
    struct error err;
    size_t seen = 0;

    for (size_t i = 0; i < FRAMES; i++) {
        buf_printf(&headers[i], "{\"pad\":\"%*s\"}", (int)draw(&seed, 300), "");
        random_body(&seed, &bodies[i]);
        CHECK(frame_write(wire, json_of(&headers[i]), bodies[i].data, bodies[i].len, &err) == 0);
    }
    while (evbuffer_remove_buffer(wire, input, 1 + draw(&seed, draw(&seed, 2) ? 9 : 5000)) > 0) {
        int found;
        while ((found = frame_peek(input, &frame, &err)) == 1) {
            CHECK(seen < FRAMES && json_same(frame.header, json_of(&headers[seen])));
            CHECK(frame.body_len == bodies[seen].len);
            CHECK(memcmp(frame.body, buf_str(&bodies[seen]), frame.body_len) == 0);
            buf_free(&headers[seen]);
            buf_free(&bodies[seen++]);
            evbuffer_drain(input, frame.size);
        }
        CHECK(found == 0);
    }
    CHECK(seen == FRAMES && evbuffer_get_length(input) == 0);
    evbuffer_free(wire);
    evbuffer_free(input);
}

/* A damaged frame is refused, awaited, or lies wholly within the bytes that came. */
static void test_damage(uint64_t seed)
{
    struct evbuffer *input = evbuffer_new();
    struct frame frame;
    struct error err;

    CHECK(frame_write(input, JSON_LITERAL("{\"type\":\"call\",\"id\":[1]}"), "body", 4, &err) == 0);
    size_t len = evbuffer_get_length(input);
    evbuffer_pullup(input, -1)[draw(&seed, (uint32_t)len)] = (unsigned char)draw(&seed, 256);
    int found = frame_peek(input, &frame, &err);
    if (found < 0)
        CHECK_STR(err.code, "worker_protocol");
    if (found > 0)
        CHECK(frame.size <= len && json_type(frame.header) == JSON_OBJECT);
    CHECK(evbuffer_get_length(input) == len);
    evbuffer_free(input);
}

static int peek(uint32_t header_len, uint32_t body_len, const char *bytes)
{
    struct evbuffer *input = evbuffer_new();
    uint32_t lengths[] = {htonl(header_len), htonl(body_len)};
    struct frame frame;
    struct error err;

    evbuffer_add(input, lengths, sizeof(lengths));
    evbuffer_add(input, bytes, strlen(bytes));
    int found = frame_peek(input, &frame, &err);
    evbuffer_free(input);
    return found;
}

static void test_bounds(void)
{
    struct evbuffer *output = evbuffer_new();
    struct error err;

    CHECK(peek(FRAME_MAX_HEADER, FRAME_MAX_BODY, "") == 0);
    CHECK(peek(FRAME_MAX_HEADER + 1, 0, "") < 0);
    CHECK(peek(2, FRAME_MAX_BODY + 1, "") < 0);
    CHECK(peek(UINT32_MAX, UINT32_MAX, "") < 0);
    CHECK(peek(2, 0, "{}") == 1);
    CHECK(peek(0, 0, "") < 0);
    CHECK(peek(2, 0, "[]") < 0);
    CHECK(peek(3, 0, "{}x") < 0);
    CHECK(peek(7, 0, "{\"\xff\":1}") < 0);
    CHECK(frame_write(output, JSON_LITERAL("{}"), "", FRAME_MAX_BODY + 1, &err) < 0);
    CHECK(evbuffer_get_length(output) == 0);
    evbuffer_free(output);
}

int main(void)
{
    for (uint64_t seed = 0; seed < 100; seed++)
        test_round_trip(seed);
    for (uint64_t seed = 0; seed < 5000; seed++)
        test_damage(seed);
    test_bounds();
    return 0;
}
