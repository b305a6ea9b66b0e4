#include "base/buf.h"

#include "base/mem.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

char *buf_reserve(struct buf *buf, size_t more)
{
    size_t need = buf->len + more + 1;

    if (!buf->data || need > buf->cap) {
        buf->cap = need > buf->cap * 2 ? need + 64 : buf->cap * 2;
        buf->data = xrealloc(buf->data, buf->cap);
    }
    return buf->data + buf->len;
}

void buf_end_at(struct buf *buf, char *end)
{
    buf->len = (size_t)(end - buf->data);
    *end = '\0';
}

void buf_add(struct buf *buf, const void *bytes, size_t len)
{
    char *to = buf_reserve(buf, len);

    if (len)
        memcpy(to, bytes, len);
    buf_end_at(buf, to + len);
}

void buf_puts(struct buf *buf, const char *text)
{
    buf_add(buf, text, strlen(text));
}

void buf_putc(struct buf *buf, char byte)
{
    char *to = buf_reserve(buf, 1);

    *to = byte;
    buf_end_at(buf, to + 1);
}

void buf_printf(struct buf *buf, const char *format, ...)
{
    char text[128];
    va_list args;

    va_start(args, format);
    int len = vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    if (len < 0)
        return;
    if ((size_t)len < sizeof(text)) {
        buf_add(buf, text, (size_t)len);
        return;
    }
    va_start(args, format);
    vsnprintf(buf_reserve(buf, (size_t)len), (size_t)len + 1, format, args);
    va_end(args);
    buf->len += (size_t)len;
}

void buf_truncate(struct buf *buf, size_t len)
{
    if (len >= buf->len)
        return;
    buf->len = len;
    buf->data[len] = '\0';
}

void buf_drop(struct buf *buf, size_t len)
{
    if (len > buf->len)
        len = buf->len;
    if (len == 0)
        return;
    memmove(buf->data, buf->data + len, buf->len - len);
    buf_truncate(buf, buf->len - len);
}

const char *buf_str(const struct buf *buf)
{
    return buf->data ? buf->data : "";
}

char *buf_take(struct buf *buf)
{
    char *data = buf->data ? buf->data : xstrdup("");

    *buf = (struct buf){0};
    return data;
}

void buf_free(struct buf *buf)
{
    free(buf->data);
    *buf = (struct buf){0};
}
