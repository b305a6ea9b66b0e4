#include "api/mcp/reply.h"

#include "base/mem.h"
#include "base/text.h"
#include "server/http/stream.h"
#include "server/runner/live.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define PROGRESS_BYTES KIB

struct mcp_reply {
    struct api *api;
    struct request *request;
    struct stream *stream; /* If there is one, it owns the request. */
    const struct mcp_message *message;
    void (*left)(void *arg, bool by_server);
    void *arg;
    struct live_listener *listener;
    int only_step;
    int64_t step, sent;
    struct buf unsent; /* The latest news, while the client is behind. */
};

static void reply_free(struct mcp_reply *reply)
{
    live_unlisten(reply->listener);
    buf_free(&reply->unsent);
    free(reply);
}

static void send_progress(void *arg)
{
    struct mcp_reply *reply = arg;
    scoped_buf struct buf event = {0};

    if (!reply->unsent.len)
        return;
    mcp_write_progress(&event, reply->message->progress_token, ++reply->sent, &reply->unsent);
    buf_free(&reply->unsent);
    stream_send(reply->stream, 0, NULL, event.data, event.len);
}

static void on_live(void *arg, const struct live_event *event)
{
    struct mcp_reply *reply = arg;
    int64_t step = json_int(json_get(event->data, "step"), 0);
    scoped_buf struct buf text = {0};

    if (reply->only_step && step != reply->only_step)
        return;
    if (reply->unsent.len > PROGRESS_BYTES)
        buf_free(&reply->unsent);
    if (!reply->only_step && step != reply->step)
        buf_printf(&reply->unsent, "Step %" PRId64 "\n", step);
    reply->step = step;
    if (strcmp(event->type, "live.output") == 0)
        json_decode(json_get(event->data, "text"), &text);
    text_shorten(&reply->unsent, buf_str(&text), text.len, PROGRESS_BYTES);
    if (!stream_busy(reply->stream))
        send_progress(reply);
}

void mcp_reply_follow(struct mcp_reply *reply, const char *run, int step)
{
    bool is_first = !reply->listener;

    snprintf(reply->request->run, ID_SIZE, "%s", run);
    reply->only_step = step;
    if (!reply->stream || !is_first)
        return;
    reply->listener = live_listen(reply->api->live, run, on_live, reply);
    buf_printf(&reply->unsent, "Running as %s", run);
    send_progress(reply);
}

static void refuse_as_stopping(struct request *request)
{
    struct error err;

    error_set(&err, ERR_UNAVAILABLE, "shutting_down",
              "the server is shutting down; send the same call again when it is back");
    request_fail(request, &err);
}

static void on_left(void *arg)
{
    struct mcp_reply *reply = arg;

    reply->left(reply->arg, reply->request->revoked || reply->request->let_go);
    if (!reply->stream)
        refuse_as_stopping(reply->request);
    reply_free(reply);
}

struct mcp_reply *mcp_reply_open(struct api *api, struct request *request,
                                 const struct mcp_message *message,
                                 void (*left)(void *arg, bool by_server), void *arg)
{
    static const struct stream_handlers handlers = {send_progress, on_left};
    struct mcp_reply *reply = xnew(struct mcp_reply, api, request, NULL, message, left, arg);

    if (message->progress_token.text) {
        reply->stream = stream_start(api->base, request, &handlers, reply);
        if (reply->stream)
            return reply;
    } else if (request_hold(request, on_left, reply)) {
        return reply;
    } else {
        refuse_as_stopping(request);
    }
    reply_free(reply);
    return NULL;
}

void mcp_reply_send(struct mcp_reply *reply, struct buf *response, delivery_done *delivered,
                    void *arg)
{
    if (delivered)
        request_confirm(reply->request, delivered, arg);
    if (reply->stream) {
        send_progress(reply);
        stream_send(reply->stream, 0, NULL, response->data, response->len);
        stream_end(reply->stream);
        buf_free(response);
    } else {
        request_reply_json(reply->request, 200, response);
    }
    reply_free(reply);
}

void mcp_reply_fail(struct mcp_reply *reply, const struct error *err)
{
    struct buf response = {0};

    if (!reply->stream) {
        request_fail(reply->request, err);
        reply_free(reply);
    } else if (strcmp(err->code, "shutting_down") == 0) {
        stream_cut(reply->stream);
        reply_free(reply);
    } else {
        mcp_write_error(&response, reply->message->id, MCP_INTERNAL_ERROR, err->message, NULL);
        mcp_reply_send(reply, &response, NULL, NULL);
    }
}
