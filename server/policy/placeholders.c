#include "server/policy/placeholders.h"

#include "base/base64.h"
#include "base/crypto.h"
#include "base/mem.h"

#include <string.h>

#define LONGEST_NAME 128 /* As is_python_name() has it. */

#define deny(err, ...) error_set(err, ERR_FORBIDDEN, "secret_not_allowed", __VA_ARGS__)

char *placeholder_of(const char *name)
{
    char digest[DIGEST_SIZE];

    /* The digest keeps one name's placeholder from being the start of another's. */
    sha256_hex(name, strlen(name), digest);
    return xprintf(PLACEHOLDER_LEAD "%s_%.8s", name, digest);
}

char *placeholder_name(const char *text)
{
    if (strncmp(text, PLACEHOLDER_LEAD, strlen(PLACEHOLDER_LEAD)) != 0)
        return NULL;
    const char *start = text + strlen(PLACEHOLDER_LEAD);
    for (size_t len = 0; len <= LONGEST_NAME && start[len]; len++) {
        if (start[len] != '_' || strspn(start + len + 1, "0123456789abcdef") < 8)
            continue;
        char *name = xmemdup(start, len);
        scoped_free char *placeholder = placeholder_of(name);
        if (strncmp(text, placeholder, strlen(placeholder)) == 0)
            return name;
        free(name);
    }
    return NULL;
}

char *basic_credentials(const char *value)
{
    scoped_buf struct buf plain = {0};

    if (strncasecmp(value, BASIC, strlen(BASIC)) != 0)
        return NULL;
    value += strlen(BASIC);
    value += strspn(value, " ");
    if (!base64_decode(&plain, value, strlen(value)) || strlen(buf_str(&plain)) != plain.len)
        return NULL;
    return buf_take(&plain);
}

static bool is_to_be_filled(const struct exchange *exchange, const char *placeholder)
{
    for (size_t i = 0; i < exchange->header_count; i++) {
        scoped_free char *plain = basic_credentials(exchange->headers[i].value);
        if (strstr(plain ? plain : exchange->headers[i].value, placeholder))
            return true;
    }
    return strstr(exchange->query, placeholder) != NULL;
}

static bool is_misplaced(const struct exchange *exchange, const char *placeholder)
{
    for (size_t i = 0; i < exchange->header_count; i++)
        if (strcasestr(exchange->headers[i].name, placeholder))
            return true;
    return strcasestr(exchange->address, placeholder) ||
           memmem(buf_str(&exchange->body), exchange->body.len, placeholder, strlen(placeholder));
}

static bool is_listed(struct json names, const char *name)
{
    json_each (item, names)
        if (json_is(item, name))
            return true;
    return false;
}

static int check_use(const char *name, struct json secret, struct json granted,
                     const struct exchange *exchange, struct error *err)
{
    scoped_free char *placeholder = placeholder_of(name);
    const struct host_port *to = &exchange->to;

    if (is_misplaced(exchange, placeholder))
        return deny(err, "The secret %s may only stand in a header's value or the query", name);
    if (!is_to_be_filled(exchange, placeholder))
        return 0;
    if (!is_listed(granted, name))
        return deny(err, "This run was not granted the secret %s", name);
    if (!secret.text)
        return deny(err, "The secret %s is no longer configured", name);
    if (!hosts_allow(json_get(secret, "hosts"), to, exchange->method))
        return deny(err, "The secret %s may not go with a %s to %s, port %d", name,
                    exchange->method, to->host, to->port);
    if (!exchange->secure && !host_is_loopback(to->host) &&
        !json_true(json_get(secret, "allow_http")))
        return deny(err, "The secret %s may only be sent over HTTPS", name);
    return 0;
}

int placeholders_check(struct json described, struct json granted, const struct exchange *exchange,
                       struct error *err)
{
    if (!is_misplaced(exchange, PLACEHOLDER_LEAD) && !is_to_be_filled(exchange, PLACEHOLDER_LEAD))
        return 0;
    json_each_member (key, secret, described) {
        scoped_free char *name = json_strdup(key);
        if (check_use(name, secret, granted, exchange, err) < 0)
            return -1;
    }
    json_each (item, granted) {
        scoped_free char *name = json_strdup(item);
        if (name && !json_get(described, name).text &&
            check_use(name, (struct json){0}, granted, exchange, err) < 0)
            return -1;
    }
    return 0;
}
