#include "base/mem.h"

#include "base/file.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void *or_abort(void *memory)
{
    if (!memory) {
        if (file_writable(STDERR_FILENO, 0))
            fputs("reprise: out of memory\n", stderr);
        abort();
    }
    return memory;
}

void *xalloc(size_t size)
{
    return or_abort(calloc(1, size ? size : 1));
}

void *xrealloc(void *old, size_t size)
{
    return or_abort(realloc(old, size ? size : 1));
}

char *xstrdup_or_null(const char *text)
{
    return text ? xstrdup(text) : NULL;
}

char *xstrdup(const char *text)
{
    return or_abort(strdup(text));
}

char *xmemdup(const void *bytes, size_t size)
{
    char *copy = or_abort(malloc(size + 1));

    if (size)
        memcpy(copy, bytes, size);
    copy[size] = '\0';
    return copy;
}

char *xprintf(const char *format, ...)
{
    char *text = NULL;
    va_list args;

    va_start(args, format);
    int length = vasprintf(&text, format, args);
    va_end(args);
    return or_abort(length < 0 ? NULL : text);
}

void *array_grow(void *items, size_t count, size_t item_size)
{
    /* The capacity is the next power of two, so it need not be stored. */
    if ((count & (count - 1)) == 0)
        items = or_abort(reallocarray(items, count ? count * 2 : 1, item_size));
    memset((char *)items + count * item_size, 0, item_size);
    return items;
}

void close_indirect(const int *fd)
{
    if (*fd >= 0)
        close(*fd);
}
