#include "server/policy/plain_request.h"

#include "base/json/fields.h"
#include "base/json/scan.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/policy/placeholders.h"

#include <ctype.h>
#include <fnmatch.h>
#include <string.h>

#define FORM_TYPE "application/x-www-form-urlencoded"
#define MAX_BOUNDARY 200

/* Stored digests depend on these lists. A write that has a header which is added here, and was made
 * before that, becomes a near match of its repeat. */
static const char *const varying_headers[] = {
    /* Keys. */
    "*idempotency-key", "*idempotency-token", "*request-id", "repeatability-*",
    /* Credentials and signatures. */
    "authorization", "cookie", "*api-key", "apikey", "*subscription-key", "*auth-token",
    "*access-token", "*security-token", "*session-token", "private-token", "*csrf-token",
    "*csrftoken", "*xsrf-token", "dpop", "*signature", "signature-input", "*nonce",
    /* Dates. */
    "date", "x-date", "x-amz-date", "x-goog-date", "x-ms-date", "*timestamp",
    /* Traces. */
    "traceparent", "tracestate", "baggage", "b3", "x-b3-*", "*trace-id", "*correlation-id",
    "sentry-trace", "x-datadog-*", "x-cloud-trace-context", "newrelic",
    /* Telemetry, retry counts and the client's name. */
    "*user-agent", "*telemetry", "x-stainless-*", "amz-sdk-*", "x-goog-api-client", "*retry-count",
    "*retry-attempt",
    /* What follows from the body, or from how it is framed. */
    "content-md5", "content-digest", "digest", "x-amz-content-sha256", "x-amz-checksum-crc*",
    "x-amz-checksum-sha*", "x-amz-sdk-checksum-algorithm", "x-amz-trailer",
    "x-amz-decoded-content-length", NULL};

/* These hold what the user stores with an object, under names of the user's choice. */
static const char *const metadata_headers[] = {"x-amz-meta-*", "x-goog-meta-*", "x-ms-meta-*",
                                               NULL};

/* The parameters of a signed URL or form. They count as such only beside the first two of their
 * row, since "sig" or "expires" can be a request's own word. */
static const char *const *const signing_parameters[] = {
    FIELDS("x-amz-signature", "x-amz-algorithm", "x-amz-credential", "x-amz-date", "x-amz-expires",
           "x-amz-signedheaders", "x-amz-security-token", "policy"),
    FIELDS("x-goog-signature", "x-goog-algorithm", "x-goog-credential", "x-goog-date",
           "x-goog-expires", "x-goog-signedheaders", "policy"),
    FIELDS("awsaccesskeyid", "signature", "expires", "timestamp", "x-amz-security-token", "policy"),
    FIELDS("googleaccessid", "signature", "expires", "policy"),
    FIELDS("key-pair-id", "signature", "expires", "policy"),
    FIELDS("oauth_signature", "oauth_nonce", "oauth_timestamp"),
    /* Azure's shared access signatures. */
    FIELDS("sig", "sv", "st", "se", "sp", "spr", "skoid", "sktid", "skt", "ske", "sks", "skv"),
};

static bool has_lone_surrogate(struct json value, const struct buf *canonical)
{
    return memmem(canonical->data, canonical->len, UTF8_REPLACEMENT, strlen(UTF8_REPLACEMENT)) &&
           (memmem(value.text, value.len, "\\ud", 3) || memmem(value.text, value.len, "\\uD", 3));
}

/* The length of a token, less the zeros that end a fraction. */
static size_t level_length(struct json token)
{
    size_t len = token.len;

    if (json_type(token) != JSON_NUMBER || !memchr(token.text, '.', len) ||
        memchr(token.text, 'e', len) || memchr(token.text, 'E', len))
        return len;
    while (token.text[len - 1] == '0')
        len--;
    return len - (token.text[len - 1] == '.');
}

void plain_json(struct buf *out, struct json value)
{
    scoped_buf struct buf sorted = {0};
    struct error repeated;

    value = json_or_null(value);
    if (json_canonical(&sorted, value, &repeated) < 0 || has_lone_surrogate(value, &sorted)) {
        buf_free(&sorted);
        json_minify(&sorted, value);
    }
    const char *copied = sorted.data;
    for (struct json token = {0}; json_next_scalar(json_of(&sorted), &token);) {
        buf_add(out, copied, (size_t)(token.text - copied) + level_length(token));
        copied = token.text + token.len;
    }
    buf_add(out, copied, (size_t)(sorted.data + sorted.len - copied));
}

static bool matches_any(const char *name, const char *const *patterns)
{
    while (*patterns && fnmatch(*patterns, name, 0) != 0)
        patterns++;
    return *patterns != NULL;
}

static bool is_called(const struct named_value *item, const char *name)
{
    return item->name.len == strlen(name) && strcasecmp(item->name.data, name) == 0;
}

static bool is_among(const struct named_value *item, const void *names)
{
    for (const char *const *name = names; *name; name++)
        if (is_called(item, *name))
            return true;
    return false;
}

static bool has_field(const struct named_values *fields, const char *name)
{
    for (size_t i = 0; i < fields->count; i++)
        if (is_called(&fields->all[i], name))
            return true;
    return false;
}

static void level_fields(struct named_values *fields)
{
    for (size_t row = 0; row < countof(signing_parameters); row++) {
        const char *const *names = signing_parameters[row];
        if (has_field(fields, names[0]) && has_field(fields, names[1]))
            named_values_remove(fields, is_among, names);
    }
    named_values_sort(fields);
}

/* Notes the secrets that `text` stands for, and appends it to `out` without their names. */
static void take_secrets(struct plain_request *request, const char *text, size_t len,
                         struct buf *out)
{
    const char *end = text + len;

    for (const char *at;
         (at = memmem(text, (size_t)(end - text), PLACEHOLDER_LEAD, strlen(PLACEHOLDER_LEAD)));) {
        scoped_free char *name = placeholder_name(at);
        scoped_free char *whole = name ? placeholder_of(name) : xstrdup(PLACEHOLDER_LEAD);
        bool noted = !name;
        for (size_t i = 0; i < request->secrets.count && !noted; i++)
            noted = named_value_is(&request->secrets.all[i], name);
        if (!noted)
            named_values_add(&request->secrets, name);
        buf_add(out, text, (size_t)(at - text) + strlen(PLACEHOLDER_LEAD));
        text = at + strlen(whole);
    }
    buf_add(out, text, (size_t)(end - text));
}

static void read_address(struct plain_request *request)
{
    const struct exchange *sent = &request->sent;
    const char *at = strchrnul(strchr(sent->address, '/') + strlen("//"), '/');
    struct buf *out = &request->address;
    bool is_ipv6 = strchr(sent->to.host, ':');

    buf_printf(out, is_ipv6 ? "%s://[%s]" : "%s://%s", sent->secure ? "https" : "http",
               sent->to.host);
    if (sent->to.port != (sent->secure ? 443 : 80))
        buf_printf(out, ":%d", sent->to.port);
    buf_puts(out, *at ? "" : "/");
    for (const char *end = at + strlen(at); at < end;) {
        int byte = percent_byte(at, end);
        if (byte < 0)
            buf_putc(out, *at);
        else /* Only these mean the same either way. */
            buf_printf(out, isalnum(byte) || (byte && strchr("-_~", byte)) ? "%c" : "%%%02X", byte);
        at += byte < 0 ? 1 : 3;
    }
}

static void read_query(struct plain_request *request)
{
    const char *query = request->sent.query + (*request->sent.query == '?');
    scoped_buf struct buf nameless = {0};

    take_secrets(request, query, strlen(query), &nameless);
    named_values_read_form(&request->query, buf_str(&nameless), nameless.len);
    level_fields(&request->query);
}

static const char *header_of(const struct exchange *sent, const char *name)
{
    for (size_t i = 0; i < sent->header_count; i++)
        if (strcasecmp(sent->headers[i].name, name) == 0)
            return sent->headers[i].value;
    return "";
}

/* S3's clients frame an upload in chunks, with signatures or a checksum between them. */
static bool join_chunks(struct buf *body)
{
    scoped_buf struct buf joined = {0};
    const char *at = buf_str(body), *end = at + body->len;

    while (isxdigit((unsigned char)*at)) {
        size_t size = strtoul(at, NULL, 16);
        const char *line_end = memmem(at, (size_t)(end - at), "\r\n", 2);
        if (!line_end || size > (size_t)(end - line_end - 2))
            return false;
        if (!size) {
            buf_truncate(body, 0);
            buf_add(body, buf_str(&joined), joined.len);
            return true;
        }
        at = line_end + 2 + size;
        if (strncmp(at, "\r\n", 2) != 0)
            return false;
        buf_add(&joined, line_end + 2, size);
        at += 2;
    }
    return false;
}

/* Appends a Content-Type or Content-Encoding without spaces, and without the `unwanted` items. */
static void add_items(struct buf *out, const char *value, const char *separator,
                      const char *const *unwanted)
{
    scoped_free char *copy = xstrdup(value);

    for (char *rest = copy, *item; (item = strsep(&rest, separator));) {
        item += strspn(item, " \t");
        const char *const *pattern = unwanted;
        while (*pattern && fnmatch(*pattern, item, FNM_CASEFOLD) != 0)
            pattern++;
        if (*item && !*pattern)
            buf_printf(out, "%s%s", out->len ? separator : "", item);
    }
}

static bool read_multipart(struct plain_request *request, const char *type)
{
    const char *at = strcasestr(type, "boundary=");

    if (strncasecmp(type, "multipart/", strlen("multipart/")) != 0 || !at)
        return false;
    at += strlen("boundary=");
    bool quoted = *at == '"';
    scoped_free char *boundary = xmemdup(at + quoted, strcspn(at + quoted, quoted ? "\"" : "; \t"));
    return *boundary && strlen(boundary) <= MAX_BOUNDARY &&
           named_values_read_multipart(&request->fields, &request->body, boundary);
}

static bool looks_like_form(const struct buf *body)
{
    for (size_t i = 0; i < body->len; i++)
        if (iscntrl((unsigned char)body->data[i]))
            return false;
    return strchr(buf_str(body), '=');
}

static bool read_json(struct plain_request *request, const char *media)
{
    struct buf plain = {0};
    struct json value;
    struct error not_json;
    bool declared = matches_any(media, FIELDS("*/json", "*+json", "application/x-amz-json-*"));
    /* urllib and curl call any body a form. What is PUT may be a file, which is its bytes. */
    bool likely = (!*media || strcmp(media, FORM_TYPE) == 0) &&
                  strcmp(request->sent.method, "PUT") != 0 && *buf_str(&request->body) == '{';

    if ((!declared && !likely) ||
        json_parse(buf_str(&request->body), request->body.len, &value, &not_json) < 0)
        return false;
    plain_json(&plain, value);
    buf_free(&request->body);
    request->body = plain;
    return true;
}

static char *lower_case(const char *text, size_t len)
{
    char *copy = xmemdup(text, len);

    for (char *at = copy; *at; at++)
        *at = (char)tolower((unsigned char)*at);
    return copy;
}

static void read_body(struct plain_request *request)
{
    const char *type = header_of(&request->sent, "Content-Type");
    const char *encoding = header_of(&request->sent, "Content-Encoding");
    scoped_free char *media = lower_case(type, strcspn(type, "; \t"));
    struct buf *body = &request->body;

    *body = request->sent.body;
    request->sent.body = (struct buf){0};
    if (strcasestr(encoding, "aws-chunked") && !join_chunks(body))
        return;
    /* Four bytes of gzip's header say when it was made. */
    if (strcasestr(encoding, "gzip") && body->len > 10 && memcmp(body->data, "\x1f\x8b", 2) == 0)
        memset(body->data + 4, 0, 4);
    else if (read_json(request, media))
        request->kind = BODY_JSON;
    else if (read_multipart(request, type))
        request->kind = BODY_MULTIPART;
    else if (strcmp(media, FORM_TYPE) == 0 && looks_like_form(body) &&
             named_values_read_form(&request->fields, body->data, body->len))
        request->kind = BODY_FORM;
    if (request->kind == BODY_FORM || request->kind == BODY_MULTIPART)
        buf_free(body);
    level_fields(&request->fields);
}

static void read_header(struct plain_request *request, const struct header *header)
{
    scoped_free char *name = lower_case(header->name, strlen(header->name));
    scoped_free char *credentials = basic_credentials(header->value);
    const char *text = credentials ? credentials : header->value;
    scoped_buf struct buf unused = {0};
    scoped_buf struct buf value = {0};
    bool says_nothing = false;

    take_secrets(request, text, strlen(text), &unused);
    if (strcmp(name, "content-type") == 0) {
        const char *boundary = request->kind == BODY_MULTIPART ? "boundary=*" : NULL;
        add_items(&value, header->value, ";", FIELDS("charset=utf-8", boundary));
        says_nothing =
            !request->body.len && !request->fields.count && strcmp(buf_str(&value), FORM_TYPE) == 0;
    } else if (strcmp(name, "content-encoding") == 0) {
        add_items(&value, header->value, ",", FIELDS("aws-chunked"));
        says_nothing = !value.len;
    } else {
        buf_puts(&value, header->value);
        says_nothing = strcmp(name, "accept") == 0 && strcmp(header->value, "*/*") == 0;
    }
    if (says_nothing ||
        (matches_any(name, varying_headers) && !matches_any(name, metadata_headers)))
        return;
    buf_puts(&named_values_add(&request->headers, name)->value, buf_str(&value));
}

bool plain_request_read(struct json target, struct json arguments, struct plain_request *request)
{
    struct error unreadable;

    if (!exchange_is_target(target) ||
        exchange_read(target, arguments, &request->sent, &unreadable) < 0)
        return false;
    read_address(request);
    read_query(request);
    read_body(request);
    for (size_t i = 0; i < request->sent.header_count; i++)
        read_header(request, &request->sent.headers[i]);
    named_values_sort(&request->headers);
    named_values_sort(&request->secrets);
    return true;
}

void plain_request_free(struct plain_request *request)
{
    exchange_free(&request->sent);
    buf_free(&request->address);
    buf_free(&request->body);
    named_values_free(&request->query);
    named_values_free(&request->headers);
    named_values_free(&request->secrets);
    named_values_free(&request->fields);
}
