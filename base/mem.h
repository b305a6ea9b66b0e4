/*
 * Allocation that cannot fail, and cleanup by scope. Every input is bounded, so running out of
 * memory is the machine's fault; the process aborts, and the journal recovers its runs.
 */
#pragma once

#include <stddef.h>
#include <stdlib.h>

#define countof(array) (sizeof(array) / sizeof((array)[0]))
#define KIB ((size_t)1024)
#define MIB (KIB * KIB)

/* Zeroed. */
void *xalloc(size_t size) __attribute__((returns_nonnull));
void *xrealloc(void *old, size_t size) __attribute__((returns_nonnull));
char *xstrdup(const char *text) __attribute__((returns_nonnull));
char *xstrdup_or_null(const char *text);
/* A copy of `size` bytes, followed by a NUL. */
char *xmemdup(const void *bytes, size_t size) __attribute__((returns_nonnull));
char *xprintf(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));

/* An allocated `type` with these initializers. */
#define xnew(type, ...) \
    ((type *)__builtin_memcpy(xalloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))

/* Appends a zeroed item to an array that only this macro grows, and yields its address. */
#define array_push(items, count)                                                   \
    ((items) = array_grow((items), (size_t)(count), sizeof(__typeof__(*(items)))), \
     &(items)[(count)++])
void *array_grow(void *items, size_t count, size_t item_size) __attribute__((returns_nonnull));

#define scoped_free __attribute__((cleanup(free_indirect)))
static inline void free_indirect(void *pointer)
{
    free(*(void **)pointer);
}

#define scoped_fd __attribute__((cleanup(close_indirect)))
void close_indirect(const int *fd);
