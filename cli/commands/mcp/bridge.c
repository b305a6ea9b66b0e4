/* `reprise mcp`: carries MCP between standard input and output and a server's POST /mcp. */
#include "api/mcp/message.h"
#include "base/clock.h"
#include "base/crypto.h"
#include "base/env.h"
#include "base/io/http_client.h"
#include "base/io/sse.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "cli/client/client.h"
#include "cli/commands/commands.h"

#include <ctype.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

#define MAX_REPLY (64 * MIB)
#define MAX_IN_FLIGHT 256
#define RESTART_PATIENCE_MS 30000
#define RETRY_MICROSECONDS 200000

static const struct flag flags[] = {
    {"python-agent", "NAME", "Give Python sessions this stored agent's tools, runtime and policy"},
    {"data", "DIR", "Read the server's key from this data directory"},
    {0},
};

struct bridge {
    const struct connection *connection;
    char *url, *session_header;
    pthread_mutex_t lock; /* Of what follows. */
    pthread_cond_t idle;
    LIST_HEAD(, relay) relays;
    int count;
};

/* One message, on a thread of its own, so that a slow call holds up no other. */
struct relay {
    LIST_ENTRY(relay) link;
    struct bridge *bridge;
    char *line;
    size_t len;
    struct mcp_message message;
    atomic_bool cancelled;
    bool answered;
    struct sse events;
    struct buf body;
};

static void print_line(struct json message)
{
    scoped_buf struct buf line = {0};

    json_minify(&line, message);
    buf_putc(&line, '\n');
    flockfile(stdout);
    fwrite(line.data, 1, line.len, stdout);
    fflush(stdout);
    funlockfile(stdout);
}

static void print_error(struct json id, enum mcp_error code, const char *why)
{
    scoped_buf struct buf response = {0};

    mcp_write_error(&response, id, code, why, NULL);
    print_line(json_of(&response));
}

/* A refusal that came before the body was read has no id, and may be a bare problem document. */
static void pass_on(struct relay *relay, const char *text, size_t len)
{
    scoped_buf struct buf response = {0};
    struct json message;

    if (relay->cancelled || json_parse_wrapped(text, len, &message, IGNORE_ERROR) < 0)
        return;
    struct json error = json_get(message, "error");
    scoped_free char *detail = json_strdup(json_get(message, "detail"));
    relay->answered |= detail || error.text || json_get(message, "result").text;
    if (detail)
        print_error(relay->message.id, json_int(json_get(error, "code"), MCP_REFUSED), detail);
    else if (json_get(message, "jsonrpc").text)
        print_line(message);
}

static bool on_event(void *arg, const struct sse_event *event)
{
    pass_on(arg, event->data, event->len);
    return true;
}

static bool on_data(void *arg, struct http_transfer *transfer, const char *bytes, size_t len)
{
    static const char stream[] = "text/event-stream";
    struct relay *relay = arg;

    if (strncmp(http_response_header(transfer, "Content-Type") ?: "", stream, strlen(stream)) == 0)
        return sse_feed(&relay->events, bytes, len, on_event, relay) == SSE_MORE;
    buf_add(&relay->body, bytes, len);
    return relay->body.len <= MAX_REPLY;
}

static char *header_line(const char *name, const char *value)
{
    char *line = xprintf("%s: %s", name, value);

    for (char *at = line; *at; at++)
        *at = isprint((unsigned char)*at) ? *at : '?';
    return line;
}

/* Returns the status, or -1. */
static int post(struct relay *relay, struct error *err)
{
    static const struct http_handlers handlers = {on_data};
    const struct mcp_message *message = &relay->message;
    scoped_free char *version = header_line("MCP-Protocol-Version", message->version);
    scoped_free char *method = header_line("Mcp-Method", message->method);
    scoped_free char *name = header_line("Mcp-Name", message->name);
    const char *own[] = {"Accept: application/json, text/event-stream",
                         relay->bridge->session_header,
                         message->is_stateless ? version : NULL,
                         method,
                         name,
                         NULL};
    scoped_free const char **headers = connection_headers(relay->bridge->connection, own);

    relay->events = (struct sse){.limit = MAX_REPLY};
    buf_free(&relay->body);
    int status = http_perform(&(struct http_outgoing){.method = "POST",
                                                      .url = relay->bridge->url,
                                                      .headers = headers,
                                                      .body = relay->line,
                                                      .body_len = relay->len,
                                                      .authority = env_get("SSL_CERT_FILE")},
                              &handlers, relay, err);
    sse_free(&relay->events);
    return status;
}

/* The server knows a call that comes again, so a request outlasts a restart. */
static void request(struct relay *relay)
{
    int64_t gives_up_at = 0;
    struct error err;

    for (;;) {
        int64_t began = clock_monotonic_ms();
        int status = post(relay, &err);
        int64_t now = clock_monotonic_ms();
        if (!gives_up_at || now - began > RESTART_PATIENCE_MS / 2)
            gives_up_at = now + RESTART_PATIENCE_MS;
        bool may_pass = status < 0 || (status >= 502 && status <= 504);
        if (relay->answered || relay->cancelled)
            return;
        if (may_pass && now < gives_up_at) {
            usleep(RETRY_MICROSECONDS);
            continue;
        }
        if (status > 0) {
            pass_on(relay, buf_str(&relay->body), relay->body.len);
            error_set(&err, ERR_UNAVAILABLE, "refused", "the reply has the status %d", status);
        }
        scoped_free char *why = xprintf("no answer from %s: %s", relay->bridge->url, err.message);
        if (!relay->answered && !relay->cancelled)
            print_error(relay->message.id, MCP_INTERNAL_ERROR, why);
        return;
    }
}

static void relay_end(struct relay *relay)
{
    struct bridge *bridge = relay->bridge;

    pthread_mutex_lock(&bridge->lock);
    LIST_REMOVE(relay, link);
    buf_free(&relay->body);
    free(relay->line);
    free(relay);
    bridge->count--;
    pthread_cond_signal(&bridge->idle);
    pthread_mutex_unlock(&bridge->lock);
}

static void *run_relay(void *arg)
{
    struct relay *relay = arg;

    if (relay->message.id.text)
        request(relay);
    else
        post(relay, IGNORE_ERROR);
    relay_end(relay);
    return NULL;
}

/* Takes the line. */
static void take_line(struct bridge *bridge, char *line, size_t len)
{
    struct relay *relay = xnew(struct relay, .bridge = bridge, .line = line, .len = len), *other;
    const struct mcp_message *message = &relay->message;
    struct error err;
    int fault = mcp_message_read(line, len, &relay->message, &err);
    pthread_t thread;

    pthread_mutex_lock(&bridge->lock);
    LIST_FOREACH (other, &bridge->relays, link)
        if (message->cancelled.text && json_same(other->message.id, message->cancelled))
            other->cancelled = true;
    LIST_INSERT_HEAD(&bridge->relays, relay, link);
    bool has_room = ++bridge->count <= MAX_IN_FLIGHT;
    pthread_mutex_unlock(&bridge->lock);
    if (fault) {
        print_error(message->id, fault, err.message);
    } else if (message->cancelled.text || (message->id.text && has_room)) {
        if (pthread_create(&thread, NULL, run_relay, relay) == 0) {
            pthread_detach(thread);
            return;
        }
    }
    if (!fault && message->id.text)
        print_error(message->id, MCP_REFUSED, "too many requests are under way");
    relay_end(relay);
}

/* The end of input says that the client has gone. If a call's reply were still taken, it would
 * count as delivered, and the call would be carried out anew when the client sends it again. */
static void wind_down(struct bridge *bridge)
{
    struct relay *relay;

    pthread_mutex_lock(&bridge->lock);
    LIST_FOREACH (relay, &bridge->relays, link)
        if (!relay->cancelled && strcmp(relay->message.method, "tools/call") == 0)
            _exit(STATUS_OK);
    while (bridge->count)
        pthread_cond_wait(&bridge->idle, &bridge->lock);
    pthread_mutex_unlock(&bridge->lock);
}

static int serve_stdio(const struct args *args, struct error *err)
{
    scoped_client struct client *client = client_open(args, CLIENT_LASTING, err);
    const char *agent = args_value(args, "python-agent");
    char session[DIGEST_SIZE];

    if (!client)
        return -1;
    random_hex(session);
    scoped_free char *escaped = url_escape(agent ?: "");
    scoped_free char *url =
        xprintf("%s/mcp%s%s", client_url(client), agent ? "?python_agent=" : "", escaped);
    scoped_free char *header = header_line(MCP_SESSION_HEADER, session);
    struct bridge bridge = {client_connection(client), url, header, PTHREAD_MUTEX_INITIALIZER,
                            PTHREAD_COND_INITIALIZER};
    scoped_free char *line = NULL;
    size_t room = 0;
    for (ssize_t len; (len = getline(&line, &room, stdin)) >= 0;)
        if (line[strspn(line, " \t\r\n")])
            take_line(&bridge, xmemdup(line, (size_t)len), (size_t)len);
    wind_down(&bridge);
    return STATUS_OK;
}

const struct subcommand mcp_subcommand = {
    .name = "mcp",
    .summary = "Serve MCP on standard input and output",
    .syntax = {"", 0, 0},
    .syntax.about = "For an MCP client to start. Offers the running server's stored agents, and\n"
                    "Python with its tools, to that client's model.",
    .syntax.groups = {flags},
    .act = serve_stdio,
};
