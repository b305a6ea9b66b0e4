/* A growing byte buffer. `{0}` is an empty one. Once written to, `data` ends with a NUL. */
#pragma once

#include <stddef.h>

struct buf {
    char *data;
    size_t len;
    size_t cap;
};

#define scoped_buf __attribute__((cleanup(buf_free)))

void buf_add(struct buf *buf, const void *bytes, size_t len);
void buf_puts(struct buf *buf, const char *text);
void buf_putc(struct buf *buf, char byte);
void buf_printf(struct buf *buf, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* For writing in place: gives room for `more` bytes, and then takes those before `end`. */
char *buf_reserve(struct buf *buf, size_t more) __attribute__((returns_nonnull));
void buf_end_at(struct buf *buf, char *end);
/* Keeps the first `len` bytes. */
void buf_truncate(struct buf *buf, size_t len);
/* Removes the first `len` bytes. */
void buf_drop(struct buf *buf, size_t len);
/* Never NULL. */
const char *buf_str(const struct buf *buf) __attribute__((returns_nonnull));
/* Hands the bytes to the caller, who frees them, and leaves the buffer empty. */
char *buf_take(struct buf *buf) __attribute__((returns_nonnull));
/* Leaves the buffer empty and usable. */
void buf_free(struct buf *buf);
