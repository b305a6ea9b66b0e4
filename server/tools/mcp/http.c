/* An MCP server over streamable HTTP: a POST for each message, answered by JSON or by events. */
#include "server/tools/mcp/link.h"

#include "base/base64.h"
#include "base/io/http_client.h"
#include "base/io/sse.h"
#include "base/json/fields.h"
#include "base/mem.h"
#include "server/policy/exchange.h"
#include "server/tools/http_tool.h"

#include <ctype.h>
#include <string.h>
#include <sys/queue.h>

/* The client keeps the deadlines of requests; these are for what nobody waits on. */
#define REQUEST_MS (2 * 86400 * 1000L)
#define NOTICE_MS 10000
#define MAX_ANSWERS 64
#define MAX_SESSION 1024

struct post {
    LIST_ENTRY(post) entry;
    struct link *link;
    struct http_transfer *transfer;
    int64_t id;
    bool opens_session, in_session, too_large;
    int answers; /* To the server's own requests. */
    struct sse events;
    struct buf body;
    struct json response; /* In `body`. */
    mcp_replied *done;
    void *arg;
};

struct link {
    struct mcp_link_parts parts;
    struct endpoint endpoint;
    struct endpoint listing;         /* Only the headers of "list_headers". */
    struct credentials *credentials; /* Those that a copy sends. */
    bool lists;
    char *session, *version;
    LIST_HEAD(, post) posts;
};

static void *send_message(void *state, const struct mcp_message *message, mcp_replied *done,
                          void *arg);

static void cancel_post(void *state)
{
    struct post *post = state;

    LIST_REMOVE(post, entry);
    http_cancel(post->transfer);
    sse_free(&post->events);
    buf_free(&post->body);
    free(post);
}

static bool is_plain(const char *text, size_t len)
{
    for (size_t i = 0; i < len; i++)
        if (!isprint((unsigned char)text[i]))
            return false;
    return len && text[0] != ' ' && text[len - 1] != ' ';
}

static void keep_session(struct link *link, const char *session)
{
    bool usable = session && strlen(session) <= MAX_SESSION && is_plain(session, strlen(session));

    free(link->session);
    link->session = usable ? xstrdup(session) : NULL;
}

static bool on_event(void *arg, const struct sse_event *event)
{
    struct post *post = arg;
    scoped_buf struct buf answer = {0};
    struct json message;

    if (json_parse(event->data, event->len, &message, IGNORE_ERROR) < 0)
        return true;
    if (mcp_answer_request(message, &answer) && post->answers++ < MAX_ANSWERS)
        send_message(post->link,
                     &(struct mcp_message){json_of(&answer), .version = post->link->version}, NULL,
                     NULL);
    if (!mcp_is_response(message) || json_int(json_get(message, "id"), 0) != post->id)
        return true;
    buf_add(&post->body, message.text, message.len);
    post->response = json_of(&post->body);
    return false;
}

static bool on_data(void *arg, struct http_transfer *transfer, const char *bytes, size_t len)
{
    struct post *post = arg;
    const char *type = http_response_header(transfer, "Content-Type");

    if (type && strcasestr(type, "text/event-stream")) {
        enum sse_status status = sse_feed(&post->events, bytes, len, on_event, post);
        post->too_large = status == SSE_TOO_LARGE;
        return status == SSE_MORE;
    }
    buf_add(&post->body, bytes, len);
    post->too_large = post->body.len > MCP_MAX_MESSAGE;
    return !post->too_large;
}

/* A tool reports its own failure in a result. So a 500 is the server's or a gateway's, as when it
 * is stopped in mid-call, and does not say what the tool did. 302 and 303 may follow a success. */
static bool leaves_doubt(int status)
{
    return status == 302 || status == 303 || (status >= 500 && status != 501 && status != 503);
}

static void judge(struct post *post, const struct error *err, struct mcp_reply *reply)
{
    int status = http_status(post->transfer);
    struct json message;

    if (!post->response.text && !err &&
        json_parse(buf_str(&post->body), post->body.len, &message, IGNORE_ERROR) == 0 &&
        mcp_is_response(message))
        post->response = message;
    /* A call's result is scrubbed later, off the loop. */
    if (post->link->lists || status >= 300 || !mcp_result(post->response).text) {
        credentials_scrub_reply(post->link->credentials, &post->body);
        if (post->response.text)
            json_parse(buf_str(&post->body), post->body.len, &post->response, IGNORE_ERROR);
    }
    reply->stale = post->in_session && (status == 404 || status == 400);
    if (status >= 300) {
        scoped_free char *words = secrets_excerpt(&post->link->endpoint.secrets, &post->body);
        reply->in_doubt = leaves_doubt(status);
        reply->http_status = status;
        error_set(&reply->error, ERR_UNAVAILABLE, "tool_error", "it answered HTTP %d%s%s%s", status,
                  status < 400 ? ", a redirect that is not followed" : "", *words ? ": " : "",
                  words);
    } else if (post->response.text) {
        *reply = (struct mcp_reply){.message = post->response};
    } else if (post->too_large) {
        reply->in_doubt = true;
        error_set(&reply->error, ERR_TOO_LARGE, "tool_result_too_large",
                  "it sent a message of more than 16 MiB");
    } else {
        reply->in_doubt = http_may_have_sent(post->transfer);
        error_set(&reply->error, ERR_UNAVAILABLE,
                  reply->in_doubt ? "tool_error" : "tool_unreachable", "%s",
                  err ? err->message : "its reply ended without an answer");
    }
}

static void on_done(void *arg, struct http_transfer *transfer, const struct error *err)
{
    struct post *post = arg;
    struct mcp_reply reply = {0};

    if (post->opens_session)
        keep_session(post->link, http_response_header(transfer, "Mcp-Session-Id"));
    judge(post, err, &reply);
    post->transfer = NULL;
    if (post->done)
        post->done(post->arg, &reply);
    cancel_post(post);
}

/* Sets a header that repeats a value of the body, for gateways to route by. */
static void mirror(struct endpoint *headers, const char *name, struct json value)
{
    scoped_buf struct buf text = {0};
    scoped_buf struct buf encoded = {0};

    if (json_type(value) == JSON_NUMBER || json_type(value) == JSON_BOOL)
        buf_add(&text, value.text, value.len);
    else if (json_type(value) == JSON_STRING)
        json_decode(value, &text);
    else
        return;
    if (is_plain(buf_str(&text), text.len) && strncmp(text.data, "=?", 2) != 0) {
        endpoint_set_header(headers, name, text.data);
        return;
    }
    buf_puts(&encoded, "=?base64?");
    base64_encode(&encoded, buf_str(&text), text.len);
    buf_puts(&encoded, "?=");
    endpoint_set_header(headers, name, encoded.data);
}

static void mirror_arguments(struct endpoint *headers, struct json schema, struct json arguments)
{
    struct json properties = json_get(schema, "properties");

    json_each_member (key, property, properties) {
        scoped_free char *suffix = json_strdup(json_get(property, "x-mcp-header"));
        if (!suffix && !json_get(property, "properties").text)
            continue;
        scoped_free char *name = json_strdup(key);
        struct json value = json_get(arguments, name);
        if (suffix && is_header_name(suffix)) {
            scoped_free char *header = xprintf("Mcp-Param-%s", suffix);
            mirror(headers, header, value);
        }
        mirror_arguments(headers, property, value);
    }
}

static void set_headers(struct endpoint *headers, const struct link *link, const struct post *post,
                        const struct mcp_message *message)
{
    endpoint_add_headers(headers, &link->endpoint);
    endpoint_set_header(headers, "Content-Type", "application/json");
    endpoint_set_header(headers, "Accept", "application/json, text/event-stream");
    if (message->effect_id)
        endpoint_set_header(headers, "Idempotency-Key", message->effect_id);
    if (post->in_session)
        endpoint_set_header(headers, "Mcp-Session-Id", link->session);
    if (message->version)
        endpoint_set_header(headers, "MCP-Protocol-Version", message->version);
    if (message->version && strcmp(message->version, MCP_CURRENT) == 0) {
        struct json params = json_get(message->body, "params");
        mirror(headers, "Mcp-Method", json_get(message->body, "method"));
        mirror(headers, "Mcp-Name", json_get(params, "name"));
        mirror_arguments(headers, message->schema, json_get(params, "arguments"));
    }
}

static void *send_message(void *state, const struct mcp_message *message, mcp_replied *done,
                          void *arg)
{
    static const struct http_handlers handlers = {on_data, on_done};
    struct link *link = state;
    struct post *post = xalloc(sizeof(*post));
    struct endpoint headers = {0};
    bool is_current = message->version && strcmp(message->version, MCP_CURRENT) == 0;

    *post = (struct post){.link = link,
                          .id = message->id,
                          .opens_session = !message->version && message->id,
                          .in_session = link->session && message->version && !is_current,
                          .events.limit = MCP_MAX_MESSAGE,
                          .done = done,
                          .arg = arg};
    LIST_INSERT_HEAD(&link->posts, post, entry);
    if (message->version && message->version != link->version) {
        free(link->version);
        link->version = xstrdup(message->version);
    }
    set_headers(&headers, link, post, message);
    struct http_outgoing outgoing = {
        .method = "POST",
        .url = link->endpoint.url,
        .headers = (const char *const *)headers.headers,
        .body = message->body.text,
        .body_len = message->body.len,
        .timeout_ms = done ? REQUEST_MS : NOTICE_MS,
        .patient = true,
        .is_write = message->effect_id != NULL,
        .decompress = true,
    };
    post->transfer = http_start(link->parts.client, &outgoing, &handlers, post);
    endpoint_free(&headers);
    return post;
}

static void reset_link(void *link)
{
    keep_session(link, NULL);
}

static void close_link(void *state)
{
    struct link *link = state;

    for (struct post *post = LIST_FIRST(&link->posts), *next; post; post = next) {
        next = LIST_NEXT(post, entry);
        cancel_post(post);
    }
    endpoint_free(&link->endpoint);
    endpoint_free(&link->listing);
    credentials_free(link->credentials);
    free(link->session);
    free(link->version);
    free(link);
}

static int read_list_headers(struct link *link, struct json config, const char *path,
                             struct error *err)
{
    if (json_present(json_get(config, "list_headers")) && !link->endpoint.credential_count)
        return error_field(err, "invalid_field", path, "list_headers",
                           "goes only with headers that take a credential");
    if (endpoint_read_headers_at(&link->listing, config, path, "list_headers", err) < 0)
        return -1;
    secrets_add_all(&link->endpoint.secrets, &link->listing.secrets);
    return 0;
}

static void *open_link(const struct mcp_link_parts *parts, struct json config, const char *path,
                       struct error *err)
{
    struct link *link = xnew(struct link, .parts = *parts, .endpoint.takes_credentials = true);

    if (fields_check(config, path, FIELDS(MCP_COMMON_FIELDS, "url", "headers", "list_headers"),
                     err) < 0 ||
        http_tool_read_endpoint(&link->endpoint, config, path, err) < 0 ||
        read_list_headers(link, config, path, err) < 0) {
        close_link(link);
        return NULL;
    }
    return link;
}

static struct secrets *link_secrets(void *state)
{
    struct link *link = state;

    return &link->endpoint.secrets;
}

static const struct endpoint *link_endpoint(const void *state)
{
    const struct link *link = state;

    return &link->endpoint;
}

static void *copy_link(const void *state, const struct mcp_link_parts *parts,
                       const struct credentials *credentials, bool lists)
{
    const struct link *first = state;
    struct link *link =
        xnew(struct link, *parts, .credentials = credentials_hold(credentials), .lists = lists);

    link->parts.client = first->parts.client;
    link->endpoint.url = xstrdup(first->endpoint.url);
    endpoint_add_headers(&link->endpoint, &first->endpoint);
    credentials_add_headers(credentials, &first->endpoint, &link->endpoint,
                            &(struct credential_use){0});
    if (lists)
        endpoint_add_headers(&link->endpoint, &first->listing);
    return link;
}

const struct mcp_transport mcp_http_transport = {
    .open = open_link,
    .close = close_link,
    .send = send_message,
    .cancel = cancel_post,
    .reset = reset_link,
    .secrets = link_secrets,
    .endpoint = link_endpoint,
    .copy = copy_link,
};
