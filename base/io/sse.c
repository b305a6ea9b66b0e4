#include "base/io/sse.h"

#include <string.h>

static bool dispatch(struct sse *sse, sse_handler *handler, void *arg)
{
    bool more = true;

    if (sse->data.len) {
        buf_truncate(&sse->data, sse->data.len - 1);
        struct sse_event event = {sse->type.len ? sse->type.data : "message", sse->data.data,
                                  sse->data.len};
        more = handler(arg, &event);
    }
    buf_truncate(&sse->data, 0);
    buf_truncate(&sse->type, 0);
    return more;
}

static bool is_field(const char *name, size_t len, const char *wanted)
{
    return len == strlen(wanted) && memcmp(name, wanted, len) == 0;
}

static void read_field(struct sse *sse)
{
    const char *name = sse->line.data;
    const char *end = name + sse->line.len;
    const char *colon = memchr(name, ':', sse->line.len);
    size_t name_len = colon ? (size_t)(colon - name) : sse->line.len;
    const char *value = colon ? colon + 1 + (colon[1] == ' ') : end;
    bool error = is_field(name, name_len, "error");

    if (error || is_field(name, name_len, "data")) {
        buf_add(&sse->data, value, (size_t)(end - value));
        buf_putc(&sse->data, '\n');
    }
    if (error || is_field(name, name_len, "event")) {
        buf_truncate(&sse->type, 0);
        buf_puts(&sse->type, error ? "error" : value);
    }
}

static bool end_line(struct sse *sse, sse_handler *handler, void *arg)
{
    if (!sse->past_first_line && strncmp(buf_str(&sse->line), "\xEF\xBB\xBF", 3) == 0)
        buf_drop(&sse->line, 3);
    sse->past_first_line = true;
    if (sse->line.len == 0)
        return dispatch(sse, handler, arg);
    read_field(sse);
    buf_truncate(&sse->line, 0);
    return true;
}

enum sse_status sse_feed(struct sse *sse, const char *bytes, size_t len, sse_handler *handler,
                         void *arg)
{
    for (size_t at = 0; at < len; at++) {
        bool completes_crlf = sse->after_cr && bytes[at] == '\n';
        size_t start = at;

        sse->after_cr = false;
        if (completes_crlf)
            continue;
        while (at < len && bytes[at] != '\n' && bytes[at] != '\r')
            at++;
        if (sse->type.len + sse->data.len + sse->line.len + (at - start) > sse->limit)
            return SSE_TOO_LARGE;
        buf_add(&sse->line, bytes + start, at - start);
        if (at == len)
            break;
        sse->after_cr = bytes[at] == '\r';
        if (!end_line(sse, handler, arg))
            return SSE_STOPPED;
    }
    return SSE_MORE;
}

void sse_free(struct sse *sse)
{
    buf_free(&sse->line);
    buf_free(&sse->type);
    buf_free(&sse->data);
}
