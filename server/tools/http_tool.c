/* A tool that is a POST of its arguments. */
#include "server/tools/http_tool.h"

#include "base/base64.h"
#include "base/io/http_client.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "base/text.h"

#include <string.h>

#define RESULT_MAX ((size_t)(int)TOOL_MAX_RESULT)
#define ERROR_BODY_MAX (64 * KIB)
#define SHORTEST_TOKEN 16

struct http_call {
    const struct http_tool *tool;
    struct http_transfer *transfer;
    bool write;
    struct buf body;
    tool_replied *done;
    void *arg;
};

static void close_tool(void *state)
{
    struct http_tool *tool = state;

    endpoint_free(&tool->endpoint);
    free(tool->name);
    free(tool);
}

void http_tool_note_secret_url(struct endpoint *endpoint, struct json config)
{
    if (json_type(json_get(config, "url")) != JSON_OBJECT)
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
    http_tool_note_secret_url(endpoint, config);
    return endpoint_read_headers(endpoint, config, path, err);
}

static void *open_tool(struct http_client *client, const char *name, struct json config,
                       const char *path, struct error *err)
{
    struct http_tool *tool = xnew(struct http_tool, .client = client, .name = xstrdup(name));

    endpoint_set_header(&tool->endpoint, "Content-Type", "application/json");
    endpoint_set_header(&tool->endpoint, "Accept", "application/json, */*;q=0.5");
    if (fields_check(config, path, FIELDS(TOOL_COMMON_FIELDS, "url", "headers"), err) < 0 ||
        http_tool_read_endpoint(&tool->endpoint, config, path, err) < 0) {
        close_tool(tool);
        return NULL;
    }
    return tool;
}

void http_tool_cancel(void *state)
{
    struct http_call *call = state;

    http_cancel(call->transfer);
    buf_free(&call->body);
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
              call->tool->name, status,
              status / 100 == 3 ? ", a redirect that is not followed" : "", *words ? ": " : "",
              words);
}

static void judge_no_reply(const struct http_call *call, bool sent, const struct error *err,
                           struct tool_outcome *outcome)
{
    const char *code = strcmp(err->code, "http_timeout") == 0 ? "tool_timeout" : "tool_error";

    outcome->status = call->write && sent ? TOOL_UNKNOWN : TOOL_FAILED;
    outcome->write = sent ? WRITE_UNKNOWN : WRITE_REFUSED;
    error_set(&outcome->error, ERR_UNAVAILABLE, sent ? code : "tool_unreachable", "%s %s: %s",
              call->tool->name, sent ? "gave no whole reply" : "could not be reached",
              err->message);
}

static void on_done(void *arg, struct http_transfer *transfer, const struct error *err)
{
    struct http_call *call = arg;
    struct tool_outcome failure = {0};
    int status = http_status(transfer);
    bool answered = status / 100 == 2 && (!err || call->body.len > RESULT_MAX);

    if (!answered && err && status < 300)
        judge_no_reply(call, http_may_have_sent(transfer), err, &failure);
    else if (!answered)
        judge_status(call, status, &failure);
    call->transfer = NULL;
    call->done(call->arg, answered ? &call->body : NULL, &failure);
    http_tool_cancel(call);
}

static const struct http_handlers handlers = {on_data, on_done};

void *http_tool_get(const struct http_tool *tool, const char *url, int64_t timeout_ms,
                    tool_replied *done, void *arg)
{
    struct http_call *call = xalloc(sizeof(*call));
    struct http_outgoing outgoing = {"GET",
                                     url,
                                     (const char *const *)tool->endpoint.headers,
                                     .timeout_ms = timeout_ms,
                                     .patient = true,
                                     .decompress = true};

    *call = (struct http_call){.tool = tool, .done = done, .arg = arg};
    call->transfer = http_start(tool->client, &outgoing, &handlers, call);
    return call;
}

static void *start_call(void *state, const struct tool_request *request, tool_replied *done,
                        void *arg)
{
    const struct http_tool *tool = state;
    size_t count = tool->endpoint.header_count;
    struct http_call *call = xalloc(sizeof(*call));
    scoped_free const char **headers = xalloc((count + 2) * sizeof(*headers));
    scoped_free char *key =
        request->effect_id ? xprintf("Idempotency-Key: %s", request->effect_id) : NULL;

    for (size_t i = 0; i < count; i++)
        headers[i] = tool->endpoint.headers[i];
    headers[count] = key;
    *call = (struct http_call){.tool = tool, .write = key != NULL, .done = done, .arg = arg};
    struct http_outgoing outgoing = {
        .method = "POST",
        .url = tool->endpoint.url,
        .headers = headers,
        .body = request->arguments.text,
        .body_len = request->arguments.len,
        .timeout_ms = request->timeout_ms,
        .patient = true,
        .fresh_connection = call->write,
        .decompress = true,
    };
    call->transfer = http_start(tool->client, &outgoing, &handlers, call);
    return call;
}

const struct tool_kind http_tool_kind = {
    .type = "http",
    .open = open_tool,
    .close = close_tool,
    .start = start_call,
    .cancel = http_tool_cancel,
    .read_result = http_tool_read_result,
};
