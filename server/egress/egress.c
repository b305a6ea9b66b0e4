#include "server/egress/egress.h"

#include "base/base64.h"
#include "base/io/http_client.h"
#include "base/io/offload.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/egress/masks.h"
#include "server/egress/vault.h"

#include <curl/curl.h>
#include <string.h>

#define TIMEOUT_MS 120000
#define MAX_REPLY_HEADERS 256
/* A body is kept as text only if that makes it no longer than this, so that it fits a frame. */
#define MAX_ESCAPED_BODY (14 * MIB)

struct egress {
    /* Its own, because a connection that is used again is not checked again. */
    struct http_client *client;
    struct json ceiling;
    struct vault *vault;
    size_t calls;
};

struct egress_call {
    struct egress *egress;
    struct offload *pool;
    const char *project;
    struct exchange request;
    char *origin;
    bool write;
    struct credentials *credentials;
    struct credential_use use;
    struct http_transfer *transfer; /* NULL once the reply has come. */
    bool address_refused, address_permitted;
    struct buf body, result;
    struct tool_outcome outcome;
    tool_done *done; /* NULL once cancelled. */
    void *arg;
};

struct egress *egress_new(struct event_base *base, struct json ceiling, struct json secrets,
                          struct error *err)
{
    struct vault *vault = vault_new(secrets, err);

    if (!vault)
        return NULL;
    struct egress *egress = xalloc(sizeof(*egress));
    *egress = (struct egress){http_client_new(base), ceiling, vault};
    return egress;
}

void egress_free(struct egress *egress)
{
    if (!egress)
        return;
    http_client_free(egress->client);
    vault_free(egress->vault);
    free(egress);
}

bool egress_is_busy(const struct egress *egress)
{
    return egress->calls > 0;
}

struct json egress_secrets(const struct egress *egress)
{
    return vault_describe(egress->vault);
}

static void finish(void *arg, const struct error *err)
{
    struct egress_call *call = arg;

    exchange_free(&call->request);
    buf_free(&call->body);
    credential_use_judge(&call->use, &call->outcome);
    if (call->done)
        call->done(call->arg, &call->outcome);
    buf_free(&call->result);
    credentials_free(call->credentials);
    call->egress->calls--;
    free(call->origin);
    free(call);
}

void egress_cancel(struct egress_call *call)
{
    call->done = NULL;
    if (!call->transfer)
        return;
    http_cancel(call->transfer);
    finish(call, NULL);
}

static bool may_connect(void *arg, const struct ip *ip)
{
    struct egress_call *call = arg;
    const struct exchange *request = &call->request;
    bool permitted = hosts_permit_address(call->egress->ceiling, &request->to, request->method, ip);

    call->address_permitted |= permitted;
    call->address_refused |= !permitted;
    return permitted;
}

static bool on_data(void *arg, struct http_transfer *transfer, const char *bytes, size_t len)
{
    struct egress_call *call = arg;

    buf_add(&call->body, bytes, len);
    return call->body.len <= EXCHANGE_MAX_BODY;
}

static char *scrubbed(const struct egress_call *call, const char *text)
{
    struct buf copy = {0};

    buf_puts(&copy, text);
    vault_scrub(call->egress->vault, &copy);
    credentials_scrub(call->credentials, &copy);
    return buf_take(&copy);
}

static bool is_passed_on(const struct egress_call *call, const char *name)
{
    /* AWS's clients check these against the body, which they get decompressed. */
    bool is_checksum = strncasecmp(name, "X-Amz-Checksum-", strlen("X-Amz-Checksum-")) == 0 ||
                       strcasecmp(name, "X-Amz-Crc32") == 0;
    bool describes_encoding =
        strcasecmp(name, "Content-Length") == 0 || strcasecmp(name, "Content-Encoding") == 0 ||
        (is_checksum && http_response_header(call->transfer, "Content-Encoding"));

    return is_header_name(name) && !is_hop_header(name) &&
           (!describes_encoding || strcmp(call->request.method, "HEAD") == 0);
}

/* Writes the first header with all others of its name, and clears their names. */
static void put_header(struct buf *out, const struct egress_call *call, const char **names,
                       const char **values, size_t count)
{
    const char *name = names[0];
    scoped_free char *key = scrubbed(call, name);
    bool repeated = false;

    for (size_t i = 1; i < count; i++)
        repeated |= names[i] && strcasecmp(names[i], name) == 0;
    if (repeated)
        json_open(out, key, '[');
    for (size_t i = 0; i < count; i++) {
        if (!names[i] || strcasecmp(names[i], name) != 0)
            continue;
        scoped_free char *value = scrubbed(call, values[i]);
        json_put_str(out, repeated ? NULL : key, value);
        names[i] = NULL;
    }
    if (repeated)
        json_close(out, ']');
}

static bool put_headers(struct buf *out, const struct egress_call *call)
{
    const char *names[MAX_REPLY_HEADERS], *values[MAX_REPLY_HEADERS];
    size_t count = 0;

    for (const char *name = NULL, *value; http_next_header(call->transfer, &name, &value);) {
        if (count == MAX_REPLY_HEADERS)
            return false;
        names[count] = name;
        values[count] = value;
        count += is_passed_on(call, name);
    }
    json_open(out, "headers", '{');
    for (size_t i = 0; i < count; i++)
        if (names[i])
            put_header(out, call, names + i, values + i, count - i);
    json_close(out, '}');
    return true;
}

static bool is_text(const struct buf *body)
{
    size_t escaped = body->len;

    for (size_t i = 0; i < body->len; i++) {
        unsigned char byte = (unsigned char)body->data[i];
        if (byte < ' ' && byte != '\t' && byte != '\r' && byte != '\n')
            return false;
        escaped += byte < ' ' || byte == '"' || byte == '\\';
    }
    return escaped <= MAX_ESCAPED_BODY && utf8_valid(buf_str(body), body->len);
}

/* A gateway's 502 or 504 does not say what the service behind it did. */
static bool is_gateway_failure(const struct egress_call *call)
{
    return call->write && (call->outcome.http_status == 502 || call->outcome.http_status == 504);
}

/* Ends the result, and makes it the outcome unless it is too large. */
static int put_body(void *arg, struct error *err)
{
    struct egress_call *call = arg;
    struct buf *out = &call->result;
    scoped_buf struct buf encoded = {0};

    vault_scrub(call->egress->vault, &call->body);
    credentials_scrub_reply(call->credentials, &call->body);
    if (call->body.len > EXCHANGE_MAX_BODY)
        return 0;
    if (is_text(&call->body)) {
        json_put_buf(out, "body", &call->body);
    } else {
        base64_encode(&encoded, call->body.data, call->body.len);
        json_put_buf(out, "body_base64", &encoded);
    }
    json_close(out, '}');
    if (out->len > (size_t)(int)TOOL_MAX_RESULT)
        return 0;
    call->outcome.result = json_of(out);
    call->outcome.write = write_outcome_of_status(call->outcome.http_status, true);
    if (!is_gateway_failure(call))
        call->outcome.status = TOOL_SUCCEEDED;
    return 0;
}

static void explain_failure(const struct egress_call *call, const struct error *cause,
                            struct error *err)
{
    scoped_free char *words = scrubbed(call, cause->message);

    if (http_may_have_sent(call->transfer))
        error_set(err, ERR_UNAVAILABLE, cause->code, "%s gave no whole reply: %s", call->origin,
                  words);
    else if (call->address_refused && !call->address_permitted)
        error_set(err, ERR_FORBIDDEN, "address_not_allowed",
                  "%s is at an address that is not public, and this server's ceiling does not "
                  "name it",
                  call->origin);
    else
        error_set(err, ERR_UNAVAILABLE, "host_unreachable", "%s could not be reached: %s",
                  call->origin, words);
}

static void on_done(void *arg, struct http_transfer *transfer, const struct error *err)
{
    struct egress_call *call = arg;
    int status = http_status(transfer);
    struct error *fault = &call->outcome.error;
    bool has_result = false;

    /* Until the reply has been read whole. */
    bool refused =
        !http_may_have_sent(transfer) || write_outcome_of_status(status, true) == WRITE_REFUSED;
    call->outcome.status = call->write && !refused ? TOOL_UNKNOWN : TOOL_FAILED;
    call->outcome.write = refused ? WRITE_REFUSED : WRITE_UNKNOWN;
    call->outcome.http_status = status;
    if (err && call->body.len <= EXCHANGE_MAX_BODY) {
        explain_failure(call, err, fault);
    } else if (is_gateway_failure(call)) {
        error_set(fault, ERR_UNAVAILABLE, "http_failed", "%s answered HTTP %d", call->origin,
                  status);
    } else {
        error_set(fault, ERR_TOO_LARGE, "response_too_large",
                  "%s answered HTTP %d, but with more than 10 MiB or %d headers", call->origin,
                  status, MAX_REPLY_HEADERS);
    }
    if (!err) {
        json_open(&call->result, NULL, '{');
        json_put_int(&call->result, "status", status);
        has_result = put_headers(&call->result, call);
    }
    call->transfer = NULL;
    if (has_result)
        offload_if_large(call->pool, call->project, call->body.len, put_body, finish, call);
    else
        finish(call, NULL);
}

static bool has_header(const struct exchange *request, const char *name)
{
    for (size_t i = 0; i < request->header_count; i++)
        if (strcasecmp(request->headers[i].name, name) == 0)
            return true;
    return false;
}

/* NULL-terminated, in libcurl's notation: "Name;" is an empty header, and "Name:" is none. */
static char **header_lines(const struct egress_call *call, const char *effect_id)
{
    const struct exchange *request = &call->request;
    /* A secret that came back a few bytes at a time would get past the scrubber. */
    bool whole_only = vault_trusts(call->egress->vault, &request->to);
    char **lines = NULL;
    size_t count = 0;

    for (size_t i = 0; i < request->header_count; i++) {
        const char *name = request->headers[i].name, *value = request->headers[i].value;
        if (whole_only && (!strcasecmp(name, "Range") || !strcasecmp(name, "Request-Range") ||
                           !strcasecmp(name, "X-MS-Range")))
            continue;
        struct buf line = {0};
        buf_printf(&line, value[strspn(value, " \t")] ? "%s: %s" : "%s;", name, value);
        if (masks_cover_header(name))
            credentials_unmask(call->credentials, &line);
        *array_push(lines, count) = buf_take(&line);
    }
    if (effect_id && !has_header(request, "Idempotency-Key"))
        *array_push(lines, count) = xprintf("Idempotency-Key: %s", effect_id);
    if (!has_header(request, "Content-Type"))
        *array_push(lines, count) = xstrdup("Content-Type:");
    *array_push(lines, count) = NULL;
    return lines;
}

/* Whether libcurl, which will send the request, sees the same host and port in its URL. */
static bool curl_agrees(const char *text, const struct host_port *to)
{
    CURLU *url = curl_url();
    bool valid = curl_url_set(url, CURLUPART_URL, text, 0) == CURLUE_OK;
    scoped_free char *host = url_part(url, CURLUPART_HOST, 0);
    scoped_free char *port = url_part(url, CURLUPART_PORT, CURLU_DEFAULT_PORT);
    struct host_port seen;

    curl_url_cleanup(url);
    return valid && *port && host_port_parse(host, strlen(host), &seen) &&
           strcmp(seen.host, to->host) == 0 && strtol(port, NULL, 10) == to->port;
}

struct egress_call *egress_start(struct egress *egress, struct offload *pool, const char *project,
                                 struct json target, struct json arguments, const char *effect_id,
                                 const struct credentials *credentials, tool_done *done, void *arg)
{
    static const struct http_handlers handlers = {on_data, on_done};
    struct egress_call *call = xalloc(sizeof(*call));
    struct exchange *request = &call->request;
    struct error err;

    *call = (struct egress_call){.egress = egress,
                                 .pool = pool,
                                 .project = project,
                                 .origin = json_strdup(target),
                                 .write = effect_id != NULL,
                                 .credentials = credentials_hold(credentials),
                                 .done = done,
                                 .arg = arg};
    egress->calls++;
    /* exchange_check() has read the same call. If it cannot be read after all, it fails unsent. */
    bool readable = exchange_read(target, arguments, request, &err) == 0;
    if (readable)
        vault_fill(egress->vault, credentials, request, &call->use);
    scoped_free char *url =
        readable ? xprintf("%s%s", request->address, request->query) : xstrdup("");
    scoped_free char **lines = header_lines(call, effect_id);
    struct http_outgoing outgoing = {
        .method = request->method,
        /* No request goes to a host other than the one that was judged. */
        .url = curl_agrees(url, &request->to) ? url : "",
        .headers = (const char *const *)lines,
        .body = request->body.data,
        .body_len = request->body.len,
        .timeout_ms = TIMEOUT_MS,
        .patient = true,
        .is_write = call->write,
        .decompress = true,
        .exact_path = true,
        .refusal = *call->use.missing.text ? "a credential is missing" : NULL,
        .may_connect = may_connect,
    };
    call->transfer = http_start(egress->client, &outgoing, &handlers, call);
    for (char **line = lines; *line; line++)
        free(*line);
    buf_free(&request->body);
    return call;
}
