/*
 * One request. Its handler owns it, and answers it exactly once, at any later time: that is safe
 * after the client or the listener has gone. Answering frees it.
 */
#pragma once

#include "base/id.h"
#include "base/io/delivery.h"
#include "base/io/offload.h"
#include "base/json/json.h"
#include "server/http/auth.h"
#include "server/http/query.h"
#include "server/http/request_log.h"

#include <sys/queue.h>

struct connection;
struct connections;
struct evhttp_request;

/* On a reply, "true" says that the request may be sent again, and nothing will be done twice; and
 * "false" that it would be. OpenAI's SDKs heed it too. */
#define RETRY_HEADER "X-Should-Retry"

struct request {
    const struct route *route;
    struct caller caller;
    struct query segments; /* The route's {name} parts. */
    struct query query;
    char id[REQUEST_ID_SIZE];
    char run[ID_SIZE]; /* For the log: a run that it made, or "". */
    bool over_tls;
    bool all_projects; /* The server's administrator has asked, of a route that takes it. */
    /* It may not be held, though its client is still there: its project is being handed over, or
     * the server that forwarded it is stopping. Its work goes on, as after a restart. */
    bool let_go;

    /* For server/http/ alone. `raw` is valid while there is a connection. */
    const struct route_table *table;
    struct connection *connection;
    struct evhttp_request *raw;
    struct buf body;  /* Once request_read_body() has moved it out of `raw`. */
    struct json json; /* Once it has been checked. */
    const char *method;
    int64_t started_ms;
    int status;
    LIST_ENTRY(request) admitted; /* See admission.h. */
    bool revoked;                 /* Its key has been, since it came. */
    size_t token_matched;         /* See callback_tokens_hide(). */
    int retry_after;              /* Seconds, for a 429; 0 if they are not known. */
    struct visit *visit;          /* See cluster/gateway.h. NULL unless the store is shared. */
    bool is_from_peer, was_forwarded;
};

/* For the listener. */
struct request *request_new(struct connections *set, struct evhttp_request *raw);
/* For server/http/, once the request has been answered. */
void request_free(struct request *request);
/* For server/http/: a piece of a streamed reply, as connection_stream_write() takes it. */
void request_stream_write(struct request *request, struct buf *piece, void (*sent)(void *arg),
                          void *arg);

/* Moves the body to a buffer that the caller frees. Call before the handler returns. */
struct buf request_take_body(struct request *request);

/* What these give is valid until the handler returns. */
const char *request_header(const struct request *request, const char *name);
/* The path and the query, as they were sent. */
const char *request_target(const struct request *request);
/* Not followed by a NUL. */
const char *request_body(const struct request *request, size_t *len);
/* Whatever the Content-Type. An empty body gives the absent value. */
int request_json(struct request *request, struct json *body, struct error *err);
/* For work that grows with the body, as in offload_if_large(). `job` may call the two functions
 * above, and `done`, if request_still_wanted() succeeds, all that a handler may. */
void request_read_body(struct request *request, offload_job *job, offload_done *done, void *arg);
/* Fails if the client has left, or its key has been revoked: nothing should then be begun. */
int request_still_wanted(const struct request *request, struct error *err);

/* For a reply that waits on something slow. Calls `release`, unless the request has been answered
 * by then, when the client leaves, the server stops or it is `let_go`; it should answer promptly.
 * Returns false, and holds nothing, if that time has already come. Call at most once. Frees the
 * body. */
bool request_hold(struct request *request, void (*release)(void *arg), void *arg);

/* The scheme and host by which the client reached the server, for links; or "". Free it. */
char *request_origin(const struct request *request);

/* For a request that is held, just before it is answered or its stream is ended. Calls `done` once,
 * with what became of the reply; never before this returns, and at the latest when the listener is
 * freed. */
void request_confirm(struct request *request, delivery_done *done, void *arg);
/* For a request that has lost its connection, on a route that `confirms_delivery`. Calls `done`
 * once, perhaps at once. Its client need not have left: the server that forwarded it may have died.
 */
void request_confirm_hangup(const struct request *request, delivery_done *done, void *arg);

/* Adds a header to the reply. */
void request_set_header(struct request *request, const char *name, const char *value);
/* These take the bytes of `body`, and leave it empty. */
void request_reply(struct request *request, int status, const char *content_type, struct buf *body);
void request_reply_json(struct request *request, int status, struct buf *body);
/* Answers with a problem document. */
void request_fail(struct request *request, const struct error *err);
