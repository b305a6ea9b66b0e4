/* A tool that is one HTTP request. */
#include "server/tools/http_tool.h"

#include "base/base64.h"
#include "base/io/http_client.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/tools/http/encoding.h"

#include <string.h>

#define RESULT_MAX ((size_t)(int)TOOL_MAX_RESULT)
#define ERROR_BODY_MAX (64 * KIB)
#define SHORTEST_TOKEN 16

struct http_operation {
    struct http_tool *service;
    bool owns_service;
    char *name;
    struct route route;
    char *content_type; /* In place of the usual one for its body, or NULL. */
};

struct http_call {
    const struct http_tool *tool;
    const char *name;
    struct error *refusal; /* Why the arguments make no request, or NULL. */
    struct http_transfer *transfer;
    bool write;
    const struct credentials *credentials;
    struct credential_use use;
    struct buf body;
    tool_replied *done;
    void *arg;
};

struct http_tool *http_tool_new(struct http_client *client, const char *name)
{
    struct http_tool *tool = xnew(struct http_tool, .client = client, .name = xstrdup(name),
                                  .endpoint.takes_credentials = true);

    endpoint_set_header(&tool->endpoint, "Accept", "application/json, */*;q=0.5");
    return tool;
}

void http_tool_free(struct http_tool *tool)
{
    endpoint_free(&tool->endpoint);
    free(tool->name);
    free(tool);
}

static void close_operation(void *state)
{
    struct http_operation *operation = state;

    if (operation->owns_service)
        http_tool_free(operation->service);
    route_free(&operation->route);
    free(operation->content_type);
    free(operation->name);
    free(operation);
}

void http_tool_note_secret_url(struct endpoint *endpoint, struct json setting)
{
    if (json_type(setting) != JSON_OBJECT)
        return;
    scoped_free char *address = xmemdup(endpoint->url, strcspn(endpoint->url, "?#"));
    char *rest = strchr(strchr(address, '/') + strlen("//"), '/');

    secrets_add(&endpoint->secrets, endpoint->url);
    /* A segment of the path is often a token, as in a webhook's, and a 404 repeats the path. */
    for (const char *segment; (segment = strsep(&rest, "/"));)
        if (strlen(segment) >= SHORTEST_TOKEN && (!rest || strpbrk(segment, "0123456789")))
            secrets_add(&endpoint->secrets, segment);
}

int http_tool_read_endpoint(struct endpoint *endpoint, struct json config, const char *path,
                            struct error *err)
{
    scoped_free char *url = NULL;

    if (field_require(config, path, "url", err) < 0 ||
        field_secret(config, path, "url", &url, err) < 0 ||
        endpoint_set_url(endpoint, url, "", path, "url", err) < 0)
        return -1;
    http_tool_note_secret_url(endpoint, json_get(config, "url"));
    return endpoint_read_headers(endpoint, config, path, err);
}

void *http_operation_new(struct http_tool *service, const char *name, const char *url,
                         struct json config, const char *path, struct error *err)
{
    struct http_operation *operation = xnew(struct http_operation, service, .name = xstrdup(name));

    if (route_read(&operation->route, url, config, path, err) == 0 &&
        field_str(config, path, "content_type", &operation->content_type, err) == 0) {
        if (!operation->content_type || operation->route.body != BODY_MULTIPART)
            return operation;
        error_field(err, "invalid_field", path, "content_type", "a multipart body has its own");
    }
    close_operation(operation);
    return NULL;
}

static void *open_tool(struct http_client *client, const char *name, struct json config,
                       const char *path, struct error *err)
{
    const char *const *known =
        FIELDS(TOOL_COMMON_FIELDS, ROUTE_FIELDS, "url", "headers", "content_type");
    struct http_tool *tool = http_tool_new(client, name);
    struct http_operation *operation = NULL;

    if (fields_check(config, path, known, err) == 0 &&
        http_tool_read_endpoint(&tool->endpoint, config, path, err) == 0)
        operation = http_operation_new(tool, name, tool->endpoint.url, config, path, err);
    if (!operation) {
        http_tool_free(tool);
        return NULL;
    }
    operation->owns_service = true;
    if (route_check_names(&operation->route, json_get(config, "parameters"), path, err) == 0)
        return operation;
    close_operation(operation);
    return NULL;
}

static int derive(void *state, const struct tool_inspector *inspector, struct buf *out,
                  struct error *err)
{
    const struct http_operation *operation = state;

    json_put_str(out, "effect", route_reads(&operation->route) ? "read" : "write");
    return 0;
}

void http_tool_cancel(void *state)
{
    struct http_call *call = state;

    http_cancel(call->transfer);
    buf_free(&call->body);
    free(call->refusal);
    free(call);
}

static bool on_data(void *arg, struct http_transfer *transfer, const char *bytes, size_t len)
{
    struct http_call *call = arg;

    buf_add(&call->body, bytes, len);
    return call->body.len <= (http_status(transfer) / 100 == 2 ? RESULT_MAX : ERROR_BODY_MAX);
}

static void put_text_or_bytes(struct buf *result, const struct buf *reply)
{
    scoped_buf struct buf encoded = {0};

    if (utf8_valid(reply->data, reply->len)) {
        json_put_buf(result, NULL, reply);
        return;
    }
    base64_encode(&encoded, reply->data, reply->len);
    json_open(result, NULL, '{');
    json_put_buf(result, "body_base64", &encoded);
    json_close(result, '}');
}

int http_tool_read_result(const void *tool, struct buf *reply, struct buf *result,
                          struct error *err)
{
    const struct secrets *secrets = &((const struct http_tool *)tool)->endpoint.secrets;
    struct json value;

    if (strspn(buf_str(reply), " \t\r\n") == reply->len) {
        json_put_null(result, NULL);
    } else if (json_parse(reply->data, reply->len, &value, err) == 0) {
        secrets_scrub_json(secrets, value, result);
    } else {
        secrets_scrub(secrets, SECRET_SHORTEST, reply);
        put_text_or_bytes(result, reply);
    }
    return 0;
}

static void judge_status(const struct http_call *call, int status, struct tool_outcome *outcome)
{
    scoped_free char *words = secrets_excerpt(&call->tool->endpoint.secrets, &call->body);

    /* A gateway's 502 or 504 does not say what the service behind it did, and 302 and 303 are how
     * many services send a client on to the result of a POST that they have carried out. */
    bool doubtful = status == 302 || status == 303 || status == 502 || status == 504;
    outcome->status = call->write && doubtful ? TOOL_UNKNOWN : TOOL_FAILED;
    outcome->write = write_outcome_of_status(status, false);
    outcome->http_status = status;
    error_set(&outcome->error, ERR_UNPROCESSABLE, "tool_error", "%s answered HTTP %d%s%s%s",
              call->name, status, status / 100 == 3 ? ", a redirect that is not followed" : "",
              *words ? ": " : "", words);
}

static void judge_no_reply(const struct http_call *call, bool sent, const struct error *err,
                           struct tool_outcome *outcome)
{
    const char *code = strcmp(err->code, "http_timeout") == 0 ? "tool_timeout" : "tool_error";

    outcome->status = call->write && sent ? TOOL_UNKNOWN : TOOL_FAILED;
    outcome->write = sent ? WRITE_UNKNOWN : WRITE_REFUSED;
    error_set(&outcome->error, ERR_UNAVAILABLE, sent ? code : "tool_unreachable", "%s %s: %s",
              call->name, sent ? "gave no whole reply" : "could not be reached", err->message);
}

static void on_done(void *arg, struct http_transfer *transfer, const struct error *err)
{
    struct http_call *call = arg;
    struct tool_outcome failure = {0};
    int status = http_status(transfer);
    bool answered = status / 100 == 2 && (!err || call->body.len > RESULT_MAX);

    /* Before an excerpt is cut from it, which could leave half of a token. */
    if (!answered)
        credentials_scrub_reply(call->credentials, &call->body);
    if (call->refusal)
        failure =
            (struct tool_outcome){TOOL_FAILED, .error = *call->refusal, .write = WRITE_REFUSED};
    else if (!answered && err && status < 300)
        judge_no_reply(call, http_may_have_sent(transfer), err, &failure);
    else if (!answered)
        judge_status(call, status, &failure);
    if (!call->refusal)
        credential_use_judge(&call->use, &failure);
    call->transfer = NULL;
    call->done(call->arg, answered ? &call->body : NULL, &failure);
    http_tool_cancel(call);
}

static const struct http_handlers handlers = {on_data, on_done};

void *http_tool_get(const struct http_tool *tool, const char *url,
                    const struct tool_request *request, tool_replied *done, void *arg)
{
    struct http_call *call = xalloc(sizeof(*call));
    struct http_outgoing outgoing = {"GET",
                                     url,
                                     (const char *const *)tool->endpoint.headers,
                                     .timeout_ms = request->timeout_ms,
                                     .patient = true,
                                     .decompress = true};

    *call = (struct http_call){.tool = tool,
                               .name = tool->name,
                               .credentials = request->credentials,
                               .done = done,
                               .arg = arg};
    call->transfer = http_start(tool->client, &outgoing, &handlers, call);
    return call;
}

/* The Content-Type line to add, or NULL if a configured header stands. */
static char *content_type_of(const struct http_operation *operation,
                             const struct encoded_request *encoded)
{
    const struct endpoint *endpoint = &operation->service->endpoint;

    for (size_t i = 0; i < endpoint->header_count; i++)
        if (strncasecmp(endpoint->headers[i], "Content-Type:", strlen("Content-Type:")) == 0)
            return NULL;
    /* With no value, it keeps libcurl from calling an empty body a form. */
    if (!encoded->content_type)
        return xstrdup("Content-Type:");
    return xprintf("Content-Type: %s", operation->content_type ?: encoded->content_type);
}

static void *start_call(void *state, const struct tool_request *request, tool_replied *done,
                        void *arg)
{
    const struct http_operation *operation = state;
    const struct http_tool *tool = operation->service;
    struct http_call *call =
        xnew(struct http_call, tool, operation->name, .write = request->effect_id != NULL,
             .credentials = request->credentials, .done = done, .arg = arg);
    scoped_encoded_request struct encoded_request encoded = {0};
    scoped_endpoint struct endpoint own = {0};
    bool may_send = credentials_add_headers(call->credentials, &tool->endpoint, &own, &call->use);
    struct error err;

    if (request_encode(&encoded, &operation->route, request->arguments, &err) < 0) {
        call->refusal = xalloc(sizeof(*call->refusal));
        error_set(call->refusal, err.kind, err.code, "%s(): %s", call->name, err.message);
    }
    scoped_free char *type = content_type_of(operation, &encoded);
    scoped_free char *key = call->write ? xprintf("Idempotency-Key: %s", request->effect_id) : NULL;
    scoped_free const char **headers =
        xalloc((tool->endpoint.header_count + own.header_count + encoded.header_count + 3) *
               sizeof(*headers));
    size_t count = 0;

    for (size_t i = 0; i < tool->endpoint.header_count; i++)
        headers[count++] = tool->endpoint.headers[i];
    for (size_t i = 0; i < own.header_count; i++)
        headers[count++] = own.headers[i];
    for (size_t i = 0; i < encoded.header_count; i++)
        headers[count++] = encoded.headers[i];
    if (type)
        headers[count++] = type;
    headers[count] = key;
    struct http_outgoing outgoing = {
        .method = operation->route.method,
        .url = buf_str(&encoded.url),
        .headers = headers,
        .body = encoded.body.data,
        .body_len = encoded.body.len,
        .timeout_ms = request->timeout_ms,
        .patient = true,
        .is_write = call->write,
        .decompress = true,
        .refusal = call->refusal ? call->refusal->message
                   : may_send    ? NULL
                                 : "a credential is missing",
    };
    call->transfer = http_start(tool->client, &outgoing, &handlers, call);
    return call;
}

static int read_result(const void *state, struct buf *reply, struct buf *result, struct error *err)
{
    const struct http_operation *operation = state;

    return http_tool_read_result(operation->service, reply, result, err);
}

static void put_address(const void *state, struct buf *out)
{
    const struct http_operation *operation = state;

    json_put_str(out, "method", operation->route.method);
    json_put_str(out, "url", operation->route.url);
}

const struct tool_kind http_tool_kind = {
    .type = "http",
    .open = open_tool,
    .derive = derive,
    .close = close_operation,
    .start = start_call,
    .cancel = http_tool_cancel,
    .read_result = read_result,
    .put_address = put_address,
};
