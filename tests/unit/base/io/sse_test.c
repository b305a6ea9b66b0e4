#include "base/io/sse.h"

#include "base/mem.h"
#include "tests/unit/check.h"

static bool note(void *arg, const struct sse_event *event)
{
    buf_printf(arg, "<%s:", event->type);
    buf_add(arg, event->data, event->len);
    buf_putc(arg, '>');
    return strcmp(event->data, "stop") != 0;
}

/* Feeds pieces of random sizes, up to `longest`. */
static enum sse_status feed(const char *stream, size_t len, uint64_t seed, uint32_t longest,
                            struct buf *seen)
{
    struct sse sse = {.limit = 64};
    enum sse_status status = SSE_MORE;

    for (size_t at = 0, size; at < len && status == SSE_MORE; at += size) {
        size = 1 + draw(&seed, longest);
        size = size < len - at ? size : len - at;
        status = sse_feed(&sse, stream + at, size, note, seen);
        CHECK(sse.line.len + sse.data.len + sse.type.len <= sse.limit);
    }
    sse_free(&sse);
    return status;
}

static void expect(const char *stream, const char *events, enum sse_status status)
{
    for (uint32_t longest = 1; longest < 1000; longest *= 3) {
        scoped_buf struct buf seen = {0};
        CHECK(feed(stream, strlen(stream), longest, longest, &seen) == status);
        CHECK_STR(buf_str(&seen), events);
    }
}

static void test_examples(void)
{
    expect("data: a\n\ndata:b\r\n\r\ndata:  c\r\r", "<message:a><message:b><message: c>", SSE_MORE);
    expect("\xEF\xBB\xBF"
           "data: a\r\ndata\r\ndata: b: c\n\n",
           "<message:a\n\nb: c>", SSE_MORE);
    expect(": alive\n\nid: 1\nretry: 5\ndatum: x\n\ndata:\n\n", "<message:>", SSE_MORE);
    expect("event: x\n\ndata: a\nevent: y\n\ndata: b\n\n", "<y:a><message:b>", SSE_MORE);
    expect("error: {}\n\n", "<error:{}>", SSE_MORE);
    expect("data: a\n\ndata: cut\n", "<message:a>", SSE_MORE);
    expect("data: stop\n\ndata: b\n\n", "<message:stop>", SSE_STOPPED);
    expect("data: 0123456789012345678901234567890\ndata: 0123456789012345678901234567890\n\n", "",
           SSE_TOO_LARGE);
}

static void test_written_events_are_read_back(uint64_t seed)
{
    static const char *const endings[] = {"\n", "\r\n", "\r"};
    const char *ending = endings[draw(&seed, 3)];
    scoped_buf struct buf stream = {0};
    scoped_buf struct buf events = {0};

    for (int event = 0; event < 8; event++) {
        buf_puts(&events, "<message:");
        for (uint32_t lines = 1 + draw(&seed, 3); lines > 0; lines--) {
            uint32_t number = draw(&seed, 100000);
            if (draw(&seed, 3) == 0)
                buf_printf(&stream, ":data: no%s", ending);
            buf_printf(&stream, "data:%sé:%u%s", draw(&seed, 2) ? " " : "", number, ending);
            buf_printf(&events, "é:%u%s", number, lines > 1 ? "\n" : ">");
        }
        buf_puts(&stream, ending);
    }
    expect(stream.data, events.data, SSE_MORE);
}

static void test_cuts_change_nothing(uint64_t seed)
{
    static const char *const pieces[] = {"data", "event", ":", " ",   "\n",
                                         "\r",   "\n\n",  "x", "\xEF"};
    scoped_buf struct buf stream = {0};
    scoped_buf struct buf whole = {0};
    scoped_buf struct buf cut = {0};

    for (int i = 0; i < 100; i++)
        buf_puts(&stream, pieces[draw(&seed, countof(pieces))]);
    CHECK(feed(stream.data, stream.len, seed, 1 << 30, &whole) ==
          feed(stream.data, stream.len, seed, 3, &cut));
    CHECK_STR(buf_str(&cut), buf_str(&whole));
}

int main(void)
{
    test_examples();
    for (uint64_t seed = 0; seed < 500; seed++) {
        test_written_events_are_read_back(seed);
        test_cuts_change_nothing(seed);
    }
    return 0;
}
