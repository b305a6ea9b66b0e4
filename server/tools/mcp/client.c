#include "server/tools/mcp/client.h"

#include "base/io/timer.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"

#include <event2/event.h>
#include <string.h>
#include <sys/param.h>
#include <sys/queue.h>

/* On stdio, a server of the earlier revision may not answer a method that it does not know. */
#define SILENCE_MS 2000
/* Between the rounds of a request that the server has not finished. */
#define FIRST_PAUSE_MS 25
#define LONGEST_PAUSE_MS 400
#define CLIENT_INFO "{\"name\":\"reprise\",\"version\":\"" REPRISE_VERSION "\"}"
#define META "io.modelcontextprotocol/"

enum phase {
    DOWN,
    CONNECTING,
    READY,
    CHECKING, /* A request timed out. Others wait until the server shows that it is alive. */
};

struct mcp_request {
    TAILQ_ENTRY(mcp_request) entry;
    struct mcp_client *client;
    const char *method;
    struct buf params;
    struct json schema;
    char *effect_id;
    int64_t id, timeout_ms;
    int64_t handshake; /* Which one it was sent under. */
    bool was_stale;
    void *exchange;   /* NULL while it waits. */
    struct buf state; /* The server's last `requestState`. */
    int64_t pause_ms;
    struct event *pause, *deadline;
    mcp_replied *done;
    void *arg;
};

struct mcp_client {
    const struct mcp_transport *transport;
    void *link;
    struct event_base *base;
    enum phase phase;
    const char *version;
    int64_t last_id, handshakes, patience_ms;
    bool speaks_current;
    /* Some servers on stdio exit or hang on `server/discover`. So after a handshake that fails, the
     * next process is opened the other way. */
    bool skips_discovery, is_second_try;
    void *discovery, *greeting; /* Our own open exchanges. */
    struct event *silence, *deadline;
    TAILQ_HEAD(, mcp_request) requests;
};

/* The tool methods of these do not differ in anything that is used here. */
static const char *const earlier_versions[] = {MCP_EARLIER, "2025-06-18", "2025-03-26",
                                               "2024-11-05", NULL};

static void proceed(struct mcp_client *client);
static void open_handshake(struct mcp_client *client);

static bool is_current(const char *version)
{
    return version && strcmp(version, MCP_CURRENT) == 0;
}

static void put_meta(struct buf *out, const struct mcp_message *message)
{
    if (!is_current(message->version) && !message->effect_id)
        return;
    json_open(out, "_meta", '{');
    if (is_current(message->version)) {
        json_put_str(out, META "protocolVersion", message->version);
        json_put(out, META "clientCapabilities", JSON_LITERAL("{}"));
        json_put(out, META "clientInfo", JSON_LITERAL(CLIENT_INFO));
    }
    if (message->effect_id)
        json_put_str(out, "reprise/idempotencyKey", message->effect_id);
    json_close(out, '}');
}

static void *post(struct mcp_client *client, const char *method, struct json params,
                  struct mcp_message message, mcp_replied *done, void *arg)
{
    scoped_buf struct buf body = {0};

    json_open(&body, NULL, '{');
    json_put_str(&body, "jsonrpc", "2.0");
    if (message.id)
        json_put_int(&body, "id", message.id);
    json_put_str(&body, "method", method);
    json_open(&body, "params", '{');
    json_put_members(&body, params, NULL);
    put_meta(&body, &message);
    json_close(&body, '}');
    json_close(&body, '}');
    message.body = json_of(&body);
    return client->transport->send(client->link, &message, done, arg);
}

static void *ask_own(struct mcp_client *client, const char *method, struct json params,
                     const char *version, mcp_replied *done)
{
    struct mcp_message message = {.id = ++client->last_id, .version = version};

    return post(client, method, params, message, done, client);
}

static void release(struct mcp_request *request)
{
    TAILQ_REMOVE(&request->client->requests, request, entry);
    event_free(request->deadline);
    event_free(request->pause);
    buf_free(&request->state);
    buf_free(&request->params);
    free(request->effect_id);
    free(request);
}

static void finish(struct mcp_request *request, const struct mcp_reply *reply)
{
    mcp_replied *done = request->done;
    void *arg = request->arg;
    struct mcp_reply last = *reply;

    /* Whatever became of this round, the server may have acted in an earlier one. */
    if (request->state.len && !mcp_result(reply->message).text) {
        last.in_doubt = true;
        last.http_status = 0;
    }
    release(request);
    done(arg, &last);
}

static void enter(struct mcp_client *client, enum phase phase)
{
    if (client->discovery)
        client->transport->cancel(client->discovery);
    if (client->greeting)
        client->transport->cancel(client->greeting);
    client->discovery = client->greeting = NULL;
    client->phase = phase;
    evtimer_del(client->silence);
    evtimer_del(client->deadline);
    if (phase == CONNECTING || phase == CHECKING)
        timer_start(client->deadline, client->patience_ms);
}

/* A request that waited for this handshake, so not one that a callback has made since. */
static struct mcp_request *first_let_down(const struct mcp_client *client, int64_t handshake)
{
    struct mcp_request *request;

    TAILQ_FOREACH (request, &client->requests, entry)
        if (!request->exchange && request->handshake <= handshake)
            return request;
    return NULL;
}

static void switch_opening(struct mcp_client *client)
{
    client->skips_discovery = client->transport == &mcp_stdio_transport && !client->skips_discovery;
}

/* Returns false if both ways have been tried. */
static bool try_other_opening(struct mcp_client *client)
{
    if (client->is_second_try || client->transport != &mcp_stdio_transport)
        return false;
    client->is_second_try = true;
    switch_opening(client);
    enter(client, CONNECTING);
    client->transport->reset(client->link);
    open_handshake(client);
    return true;
}

/* Of its HTTP statuses, only a 401 also says what would have become of the requests. */
static void fail_handshake(struct mcp_client *client, const char *why, int http_status)
{
    struct mcp_reply reply = {.http_status = http_status == 401 ? http_status : 0};
    int64_t handshake = client->handshakes;

    error_set(&reply.error, ERR_UNAVAILABLE, "tool_unreachable", "%s", why);
    switch_opening(client);
    enter(client, DOWN);
    client->transport->reset(client->link);
    for (struct mcp_request *request; (request = first_let_down(client, handshake));)
        finish(request, &reply);
}

static void become_ready(struct mcp_client *client, const char *version)
{
    client->version = version;
    enter(client, READY);
    proceed(client);
}

static void on_greeted(void *arg, const struct mcp_reply *reply)
{
    struct mcp_client *client = arg;

    client->greeting = NULL;
    become_ready(client, client->version);
}

static void on_initialized(void *arg, const struct mcp_reply *reply)
{
    struct mcp_client *client = arg;
    struct json result = mcp_result(reply->message);
    int index = choice_index(json_get(result, "protocolVersion"), earlier_versions);

    client->greeting = NULL;
    if (index >= 0) {
        client->version = earlier_versions[index];
        client->greeting =
            post(client, "notifications/initialized", (struct json){0},
                 (struct mcp_message){.version = client->version}, on_greeted, client);
    } else if (client->speaks_current && reply->message.text) {
        become_ready(client, MCP_CURRENT);
    } else if (result.text) {
        fail_handshake(client, "it speaks no revision of MCP that Reprise does", 0);
    } else if (!try_other_opening(client)) {
        scoped_free char *fault = mcp_reply_fault(client, reply);
        fail_handshake(client, fault, reply->http_status);
    }
}

static void initialize(evutil_socket_t fd, short what, void *arg)
{
    struct mcp_client *client = arg;
    struct json params = JSON_LITERAL("{\"protocolVersion\":\"" MCP_EARLIER
                                      "\",\"capabilities\":{},\"clientInfo\":" CLIENT_INFO "}");

    evtimer_del(client->silence);
    client->greeting = ask_own(client, "initialize", params, NULL, on_initialized);
}

static void on_discovered(void *arg, const struct mcp_reply *reply)
{
    struct mcp_client *client = arg;
    struct json versions = json_get(mcp_result(reply->message), "supportedVersions");

    client->discovery = NULL;
    json_each (version, versions)
        client->speaks_current |= json_is(version, MCP_CURRENT);
    /* A slow starter has been sent both forms, and what it says to the second one decides. */
    if (client->greeting)
        return;
    if (client->speaks_current)
        become_ready(client, MCP_CURRENT);
    else if (reply->message.text || !try_other_opening(client))
        initialize(-1, 0, client);
}

static void open_handshake(struct mcp_client *client)
{
    client->speaks_current = false;
    if (client->skips_discovery) {
        initialize(-1, 0, client);
        return;
    }
    if (client->transport == &mcp_stdio_transport)
        timer_start(client->silence, SILENCE_MS);
    client->discovery =
        ask_own(client, "server/discover", (struct json){0}, MCP_CURRENT, on_discovered);
}

static void on_checked(void *arg, const struct mcp_reply *reply)
{
    struct mcp_client *client = arg;

    client->greeting = NULL;
    enter(client, reply->message.text ? READY : DOWN);
    proceed(client);
}

static void on_patience_spent(evutil_socket_t fd, short what, void *arg)
{
    struct mcp_client *client = arg;

    if (client->phase == CONNECTING) {
        fail_handshake(client, "it did not finish its handshake in time", 0);
        return;
    }
    enter(client, DOWN);
    client->transport->reset(client->link);
    proceed(client);
}

static void on_lost(void *arg)
{
    struct mcp_client *client = arg;

    if (client->phase == READY)
        client->phase = DOWN;
}

static void on_pause_over(evutil_socket_t fd, short what, void *arg)
{
    proceed(arg);
}

static void continue_later(struct mcp_request *request, struct json state)
{
    buf_truncate(&request->state, 0);
    buf_add(&request->state, state.text, state.len);
    request->pause_ms = MIN(MAX(2 * request->pause_ms, FIRST_PAUSE_MS), LONGEST_PAUSE_MS);
    timer_start(request->pause, request->pause_ms);
}

static void on_reply(void *arg, const struct mcp_reply *reply)
{
    struct mcp_request *request = arg;
    struct mcp_client *client = request->client;
    bool unreachable = !reply->message.text && strcmp(reply->error.code, "tool_unreachable") == 0;
    struct json state = mcp_continuation(reply->message);

    request->exchange = NULL;
    if (state.text) {
        continue_later(request, state);
        return;
    }
    if ((reply->stale || unreachable) && request->handshake == client->handshakes &&
        client->transport == &mcp_http_transport)
        on_lost(client);
    if (!reply->stale || request->was_stale) {
        finish(request, reply);
        return;
    }
    request->was_stale = true;
    proceed(client);
}

static void send_request(struct mcp_request *request)
{
    struct mcp_client *client = request->client;
    struct mcp_message message = {.id = ++client->last_id,
                                  .version = client->version,
                                  .schema = request->schema,
                                  .effect_id = request->effect_id};
    scoped_buf struct buf params = {0};

    json_open(&params, NULL, '{');
    json_splice(&params, json_of(&request->params));
    json_put_optional(&params, "requestState", json_of(&request->state));
    json_close(&params, '}');
    request->id = message.id;
    request->handshake = client->handshakes;
    request->exchange = post(client, request->method, json_of(&params), message, on_reply, request);
}

static void proceed(struct mcp_client *client)
{
    struct mcp_request *request;

    TAILQ_FOREACH (request, &client->requests, entry) {
        if (request->exchange || evtimer_pending(request->pause, NULL))
            continue;
        if (client->phase == DOWN) {
            enter(client, CONNECTING);
            client->handshakes++;
            client->is_second_try = false;
            open_handshake(client);
        }
        if (client->phase != READY)
            return;
        send_request(request);
    }
}

static void withdraw(struct mcp_request *request)
{
    struct mcp_client *client = request->client;
    scoped_buf struct buf params = {0};

    if (!request->exchange)
        return;
    client->transport->cancel(request->exchange);
    /* Under the current revision, closing the stream has said it. */
    if (client->transport == &mcp_http_transport && is_current(client->version))
        return;
    json_open(&params, NULL, '{');
    json_put_int(&params, "requestId", request->id);
    json_close(&params, '}');
    post(client, "notifications/cancelled", json_of(&params),
         (struct mcp_message){.version = client->version}, NULL, NULL);
}

static void on_deadline(evutil_socket_t fd, short what, void *arg)
{
    struct mcp_request *request = arg;
    struct mcp_client *client = request->client;
    struct mcp_reply reply = {.in_doubt = request->exchange || request->state.len};

    error_set(&reply.error, ERR_UNAVAILABLE, reply.in_doubt ? "tool_timeout" : "tool_unreachable",
              "it %s within %g seconds", reply.in_doubt ? "did not answer" : "was not ready",
              (double)request->timeout_ms / 1000);
    withdraw(request);
    if (request->exchange && client->phase == READY) {
        enter(client, CHECKING);
        client->greeting =
            ask_own(client, "tools/list", (struct json){0}, client->version, on_checked);
    }
    finish(request, &reply);
}

struct mcp_request *mcp_request_start(struct mcp_client *client, const struct mcp_ask *ask,
                                      mcp_replied *done, void *arg)
{
    struct mcp_request *request = xalloc(sizeof(*request));

    *request = (struct mcp_request){.client = client,
                                    .method = ask->method,
                                    .schema = ask->schema,
                                    .effect_id = xstrdup_or_null(ask->effect_id),
                                    .timeout_ms = ask->timeout_ms,
                                    .handshake = client->handshakes + (client->phase != CONNECTING),
                                    .pause = evtimer_new(client->base, on_pause_over, client),
                                    .deadline = evtimer_new(client->base, on_deadline, request),
                                    .done = done,
                                    .arg = arg};
    buf_add(&request->params, ask->params.text, ask->params.len);
    timer_start(request->deadline, ask->timeout_ms);
    TAILQ_INSERT_TAIL(&client->requests, request, entry);
    proceed(client);
    return request;
}

void mcp_request_cancel(struct mcp_request *request)
{
    withdraw(request);
    release(request);
}

char *mcp_reply_fault(const struct mcp_client *client, const struct mcp_reply *reply)
{
    scoped_buf struct buf words = {0};

    if (!reply->message.text)
        return xstrdup(reply->error.message);
    json_decode(json_get(json_get(reply->message, "error"), "message"), &words);
    scoped_free char *excerpt = secrets_excerpt(mcp_client_secrets(client), &words);
    return xprintf("it %s: %s", mcp_broke_off(reply->message) ? "broke off" : "refused the request",
                   excerpt);
}

struct secrets *mcp_client_secrets(const struct mcp_client *client)
{
    return client->transport->secrets(client->link);
}

const struct endpoint *mcp_client_endpoint(const struct mcp_client *client)
{
    return client->transport->endpoint ? client->transport->endpoint(client->link) : NULL;
}

bool mcp_client_is_idle(const struct mcp_client *client)
{
    return TAILQ_EMPTY(&client->requests);
}

static struct mcp_client *set_up(struct mcp_client *client, struct event_base *base,
                                 int64_t patience_ms)
{
    client->base = base;
    client->patience_ms = patience_ms;
    client->silence = evtimer_new(base, initialize, client);
    client->deadline = evtimer_new(base, on_patience_spent, client);
    TAILQ_INIT(&client->requests);
    return client;
}

struct mcp_client *mcp_client_copy(const struct mcp_client *first,
                                   const struct credentials *credentials, bool lists)
{
    struct mcp_client *client = xnew(struct mcp_client, .transport = first->transport);

    client->link = client->transport->copy(
        first->link, &(struct mcp_link_parts){first->base, NULL, on_lost, client}, credentials,
        lists);
    return set_up(client, first->base, first->patience_ms);
}

struct mcp_client *mcp_client_new(struct event_base *base, struct http_client *http,
                                  struct json config, const char *path, int64_t patience_ms,
                                  struct error *err)
{
    struct mcp_client *client =
        xnew(struct mcp_client, .transport = json_get(config, "url").text ? &mcp_http_transport
                                                                          : &mcp_stdio_transport);

    client->link = client->transport->open(&(struct mcp_link_parts){base, http, on_lost, client},
                                           config, path, err);
    if (!client->link) {
        free(client);
        return NULL;
    }
    return set_up(client, base, patience_ms);
}

void mcp_client_free(struct mcp_client *client)
{
    if (!client)
        return;
    enter(client, DOWN);
    client->transport->close(client->link);
    event_free(client->silence);
    event_free(client->deadline);
    free(client);
}
