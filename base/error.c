#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

int error_set(struct error *err, enum error_kind kind, const char *code, const char *format, ...)
{
    struct error fresh = {.kind = kind, .code = code};
    va_list args;

    va_start(args, format);
    vsnprintf(fresh.message, sizeof(fresh.message), format, args);
    va_end(args);
    *err = fresh;
    return -1;
}

int error_field(struct error *err, const char *code, const char *parent, const char *key,
                const char *format, ...)
{
    char field[sizeof(err->field)];
    char detail[sizeof(err->message)];
    va_list args;

    parent = parent ? parent : "";
    key = key ? key : "";
    snprintf(field, sizeof(field), "%s%s%s", parent, *parent && *key ? "." : "", key);
    va_start(args, format);
    vsnprintf(detail, sizeof(detail), format, args);
    va_end(args);
    error_set(err, ERR_INVALID, code, "%s%s%s", field, *field ? ": " : "", detail);
    memcpy(err->field, field, sizeof(field));
    return -1;
}

int error_errno(struct error *err, const char *format, ...)
{
    int cause = errno;
    char detail[sizeof(err->message)];
    va_list args;

    va_start(args, format);
    vsnprintf(detail, sizeof(detail), format, args);
    va_end(args);
    if (cause == ENOSPC || cause == EDQUOT)
        return error_set(err, ERR_DISK_FULL, "disk_full", "%s: %s", detail, strerror(cause));
    if (cause == EMFILE || cause == ENFILE || cause == EAGAIN || cause == ENOMEM ||
        cause == ENOBUFS)
        return error_set(err, ERR_EXHAUSTED, "resources_exhausted", "%s: %s", detail,
                         strerror(cause));
    return error_set(err, ERR_INTERNAL, "system_error", "%s: %s", detail, strerror(cause));
}

bool error_is_ours(const struct error *err)
{
    if (err->kind == ERR_UNAVAILABLE)
        return strcmp(err->code, "database_unavailable") == 0 ||
               strcmp(err->code, "deposed") == 0 || strcmp(err->code, "not_held") == 0 ||
               strcmp(err->code, "commit_unknown") == 0;
    return err->kind == ERR_INTERNAL || err->kind == ERR_DISK_FULL || err->kind == ERR_EXHAUSTED;
}
