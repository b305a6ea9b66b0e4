#include "server/http/problem.h"

#include "base/json/write.h"

int problem_status(const struct error *err)
{
    switch (err->kind) {
    case ERR_INVALID:
        return 400;
    case ERR_UNAUTHORIZED:
        return 401;
    case ERR_FORBIDDEN:
        return 403;
    case ERR_NOT_FOUND:
        return 404;
    case ERR_METHOD:
        return 405;
    case ERR_CONFLICT:
        return 409;
    case ERR_TOO_LARGE:
        return 413;
    case ERR_UNPROCESSABLE:
        return 422;
    case ERR_RATE:
        return 429;
    case ERR_UNAVAILABLE:
    case ERR_EXHAUSTED:
        return 503;
    case ERR_DISK_FULL:
        return 507;
    case ERR_INTERNAL:
        break;
    }
    return 500;
}

const char *status_phrase(int status)
{
    static const struct {
        int status;
        const char *phrase;
    } phrases[] = {
        {200, "OK"},
        {201, "Created"},
        {202, "Accepted"},
        {204, "No Content"},
        {303, "See Other"},
        {400, "Bad Request"},
        {401, "Unauthorized"},
        {403, "Forbidden"},
        {404, "Not Found"},
        {405, "Method Not Allowed"},
        {408, "Request Timeout"},
        {409, "Conflict"},
        {413, "Content Too Large"},
        {422, "Unprocessable Content"},
        {429, "Too Many Requests"},
        {500, "Internal Server Error"},
        {501, "Not Implemented"},
        {502, "Bad Gateway"},
        {503, "Service Unavailable"},
        {507, "Insufficient Storage"},
        {0, ""},
    };
    size_t i = 0;

    while (phrases[i].status && phrases[i].status != status)
        i++;
    return phrases[i].phrase;
}

void problem_open(struct buf *out, int status, const struct error *err, const char *request_id)
{
    json_open(out, NULL, '{');
    json_put_str(out, "type", "about:blank");
    json_put_str(out, "title", status_phrase(status));
    json_put_int(out, "status", status);
    json_put_str(out, "detail", err->message);
    json_put_str(out, "code", err->code);
    if (*err->field)
        json_put_str(out, "field", err->field);
    json_put_str(out, "request_id", request_id);
}

void problem_write(struct buf *out, int status, const struct error *err, const char *request_id)
{
    problem_open(out, status, err, request_id);
    json_close(out, '}');
    buf_putc(out, '\n');
}
