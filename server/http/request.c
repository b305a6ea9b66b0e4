#include "server/http/request.h"

#include "base/clock.h"
#include "base/json/write.h"
#include "base/log.h"
#include "server/cluster/outage.h"
#include "server/http/cluster/gateway.h"
#include "server/http/connection/connection.h"
#include "server/http/problem.h"
#include "server/http/router.h"
#include "server/policy/callback_token.h"

#include <event2/buffer.h>
#include <event2/http.h>
#include <string.h>

#define HOST_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_:[]"
#define USUAL_RETRY_SECONDS 2

/* "" for a method that no route can have. */
static const char *method_of(struct evhttp_request *raw)
{
    switch (evhttp_request_get_command(raw)) {
    case EVHTTP_REQ_GET:
        return "GET";
    case EVHTTP_REQ_HEAD:
        return "HEAD";
    case EVHTTP_REQ_POST:
        return "POST";
    case EVHTTP_REQ_PUT:
        return "PUT";
    case EVHTTP_REQ_PATCH:
        return "PATCH";
    case EVHTTP_REQ_DELETE:
        return "DELETE";
    default:
        return "";
    }
}

struct request *request_new(struct connections *set, struct evhttp_request *raw)
{
    struct request *request = xnew(struct request, .raw = raw);

    connection_begin(set, raw, &request->connection);
    request->method = method_of(raw);
    request->started_ms = clock_monotonic_ms();
    request->status = 200; /* As every streamed reply has. */
    request->over_tls = connection_is_tls(request->connection);
    request_id_choose(request_header(request, "X-Request-Id"), request->id);
    request_set_header(request, "X-Request-Id", request->id);
    return request;
}

static void log_answer(const struct request *request)
{
    const char *named = query_get(&request->segments, "id");

    request_log(&(struct request_summary){
        .id = request->id,
        .method = request->method,
        .route = request->route ? request->route->path : NULL,
        .key = request->caller.name,
        .run = !*request->run && named && id_valid("run", named) ? named : request->run,
        .status = request->status,
        .started_ms = request->started_ms,
        .is_from_peer = request->is_from_peer,
        .was_forwarded = request->was_forwarded,
    });
}

void request_free(struct request *request)
{
    log_answer(request);
    if (request->admitted.le_prev)
        LIST_REMOVE(request, admitted);
    if (request->visit)
        gateway_forget(request);
    query_free(&request->segments);
    query_free(&request->query);
    buf_free(&request->body);
    free(request);
}

struct buf request_take_body(struct request *request)
{
    struct evbuffer *input = evhttp_request_get_input_buffer(request->raw);
    size_t len = evbuffer_get_length(input);
    struct buf body = {xalloc(len + 1), len, len + 1};

    evbuffer_remove(input, body.data, len);
    return body;
}

const char *request_header(const struct request *request, const char *name)
{
    const char *value = evhttp_find_header(evhttp_request_get_input_headers(request->raw), name);

    /* evhttp skips spaces after the colon, but not tabs. */
    return value ? value + strspn(value, " \t") : NULL;
}

const char *request_target(const struct request *request)
{
    return evhttp_request_get_uri(request->raw);
}

const char *request_body(const struct request *request, size_t *len)
{
    *len = request->body.len;
    if (request->body.data)
        return request->body.data;
    struct evbuffer *input = evhttp_request_get_input_buffer(request->raw);
    *len = evbuffer_get_length(input);
    const char *text = *len ? (const char *)evbuffer_pullup(input, -1) : "";
    if (!text)
        abort(); /* Out of memory: see base/mem.h. */
    return text;
}

int request_json(struct request *request, struct json *body, struct error *err)
{
    size_t len = 0;
    const char *text = request_body(request, &len);
    int status = len && !request->json.text ? json_parse(text, len, &request->json, err) : 0;

    *body = request->json;
    return status;
}

void request_read_body(struct request *request, offload_job *job, offload_done *done, void *arg)
{
    request->body = request_take_body(request);
    offload_if_large(connection_pool(request->connection), request->caller.project,
                     request->body.len, job, done, arg);
}

int request_still_wanted(const struct request *request, struct error *err)
{
    return request->connection && !request->revoked
               ? 0
               : error_set(err, ERR_INVALID, "invalid_request", "the client has left");
}

bool request_hold(struct request *request, void (*release)(void *arg), void *arg)
{
    buf_free(&request->body);
    return request->connection && !request->revoked && !request->let_go &&
           connection_hold(request->connection, release, arg);
}

char *request_origin(const struct request *request)
{
    const char *host = request_header(request, "Host");
    const char *scheme = request_header(request, "X-Forwarded-Proto");
    bool is_secure = request->over_tls || (scheme && strcmp(scheme, "https") == 0);

    if (!host || !*host || host[strspn(host, HOST_CHARACTERS)])
        return xstrdup("");
    return xprintf("http%s://%.300s", is_secure ? "s" : "", host);
}

void request_confirm(struct request *request, delivery_done *done, void *arg)
{
    if (request->is_from_peer)
        gateway_confirm(request, done, arg);
    else
        connection_confirm(request->connection, done, arg);
}

void request_confirm_hangup(const struct request *request, delivery_done *done, void *arg)
{
    if (request->is_from_peer && !request->revoked)
        gateway_confirm(request, done, arg);
    else
        done(arg, DELIVERY_CLIENT_LEFT);
}

void request_set_header(struct request *request, const char *name, const char *value)
{
    if (request->connection)
        evhttp_add_header(evhttp_request_get_output_headers(request->raw), name, value);
}

static void replace_with_refusal(struct request *request, struct buf *body)
{
    struct error err;

    error_set(&err, ERR_UNAUTHORIZED, "unauthorized", KEY_REVOKED);
    request_set_header(request, "WWW-Authenticate", "Bearer");
    buf_free(body);
    problem_write(body, 401, &err, request->id);
}

/* A callback URL would let a key that may only read send a signal. */
static void hide_callbacks(struct request *request, struct buf *text)
{
    if (!caller_may(&request->caller, SCOPE_RUN))
        callback_tokens_hide(text, &request->token_matched);
}

void request_stream_write(struct request *request, struct buf *piece, void (*sent)(void *arg),
                          void *arg)
{
    hide_callbacks(request, piece);
    connection_stream_write(request->connection, piece, sent, arg);
}

void request_reply(struct request *request, int status, const char *content_type, struct buf *body)
{
    if (request->revoked) {
        replace_with_refusal(request, body);
        status = 401;
        content_type = PROBLEM_TYPE;
    }
    if (status == 429) {
        scoped_free char *seconds =
            xprintf("%d", request->retry_after ? request->retry_after : USUAL_RETRY_SECONDS);
        request_set_header(request, "Retry-After", seconds);
    }
    if (status == 503 && request->visit)
        request_set_header(request, "Retry-After", "1");
    hide_callbacks(request, body);
    request->status = status;
    request_set_header(request, "Content-Type", content_type);
    request_set_header(request, "Cache-Control", "no-store");
    request_set_header(request, "X-Content-Type-Options", "nosniff");
    if (request->connection)
        connection_reply(request->connection, status, body);
    buf_free(body);
    request_free(request);
}

void request_reply_json(struct request *request, int status, struct buf *body)
{
    buf_putc(body, '\n');
    request_reply(request, status, "application/json", body);
}

void request_fail(struct request *request, const struct error *err)
{
    int status = problem_status(err);
    struct buf body = {0};

    if (error_is_ours(err))
        log_failure(err, NULL, "the request %s failed with %s: %s", request->id, err->code,
                    err->message);
    if (err->kind == ERR_UNAUTHORIZED)
        request_set_header(request, "WWW-Authenticate", "Bearer");
    problem_open(&body, status, err, request->id);
    if (request->route && request->route->error_extra)
        request->route->error_extra(&body, err);
    json_close(&body, '}');
    buf_putc(&body, '\n');
    const char *type = request->route ? request->route->error_type : NULL;
    request_reply(request, status, type ?: PROBLEM_TYPE, &body);
}
