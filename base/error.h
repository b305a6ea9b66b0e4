/* Errors. A function that can fail returns -1 or NULL, and fills an error that its caller owns. */
#pragma once

#include <stdbool.h>

/* Whose fault it is; decides the HTTP status. */
enum error_kind {
    ERR_INTERNAL,
    ERR_INVALID,
    ERR_UNAUTHORIZED,
    ERR_FORBIDDEN,
    ERR_NOT_FOUND,
    ERR_METHOD,
    ERR_CONFLICT,
    ERR_TOO_LARGE,
    ERR_UNPROCESSABLE,
    ERR_RATE,
    ERR_UNAVAILABLE,
    ERR_DISK_FULL,
    ERR_EXHAUSTED, /* Descriptors, processes or memory are short, which passes. */
};

struct error {
    enum error_kind kind;
    const char *code; /* A stable snake_case literal, listed in docs/reference/api/errors.md. */
    char field[160];  /* Path of the input at fault, such as "agent.policy.memory_mb", or "". */
    char message[1024];
};

/* In place of an error that nobody will read. */
#define IGNORE_ERROR (&(struct error){0})

/* Returns -1. The arguments may point into `err`, to wrap its message. */
int error_set(struct error *err, enum error_kind kind, const char *code, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

/* Returns -1 with ERR_INVALID for the field `parent`.`key`, which also starts the message.
 * Either part may be "" or NULL. */
int error_field(struct error *err, const char *code, const char *parent, const char *key,
                const char *format, ...) __attribute__((format(printf, 5, 6)));

/* Returns -1 with errno's text after the message: `disk_full` for ENOSPC, `resources_exhausted`
 * for EMFILE, ENFILE, EAGAIN, ENOMEM and ENOBUFS, and else `system_error`. */
int error_errno(struct error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Whether the server or its machine failed, so that the error says nothing about the request. */
bool error_is_ours(const struct error *err);
