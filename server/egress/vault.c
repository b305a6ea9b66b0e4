#include "server/egress/vault.h"

#include "base/base64.h"
#include "base/io/endpoint.h"
#include "base/io/http_client.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/egress/scrubber.h"

#include <curl/curl.h>
#include <string.h>

#define MAX_SECRETS 256

struct secret {
    char *placeholder;
    char *value, *credential; /* One is NULL. */
};

struct vault {
    struct secret *secrets;
    size_t count;
    struct buf described;
    struct scrubber scrubber;
};

static int check_name(const char *name, struct error *err)
{
    static const char *const taken[] = {
        "PATH",       "HOME",        "USER",         "LANG",           "TZ",
        "HTTP_PROXY", "HTTPS_PROXY", "SSL_CERT_DIR", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE",
    };

    if (!is_python_name(name))
        return error_field(err, "invalid_field", "secrets", name,
                           "expected the name of an environment variable, such as API_KEY");
    for (size_t i = 0; i < countof(taken); i++)
        if (strcasecmp(name, taken[i]) == 0)
            return error_field(err, "invalid_field", "secrets", name,
                               "a sandbox needs this variable for itself");
    return 0;
}

static int read_value(struct secret *secret, struct json config, const char *path,
                      struct error *err)
{
    struct json source = json_get(config, "value");
    scoped_free char *value_path = xprintf("%s.value", path);

    if (json_get(source, "credential").text)
        return fields_check(source, value_path, FIELDS("credential"), err) < 0
                   ? -1
                   : credential_name_read(source, value_path, &secret->credential, err);
    if (field_require(config, path, "value", err) < 0 ||
        field_secret(config, path, "value", &secret->value, err) < 0)
        return -1;
    return scrubber_takes(secret->value)
               ? 0
               : error_field(err, "invalid_field", path, "value", SCRUBBER_RULE);
}

static int add_secret(struct vault *vault, const char *name, struct json config, struct error *err)
{
    scoped_free char *path = xprintf("secrets.%s", name);
    struct secret *secret = array_push(vault->secrets, vault->count);
    struct json hosts = {0};
    bool allow_http = false;

    if (check_name(name, err) < 0 ||
        fields_check(config, path, FIELDS("value", "hosts", "allow_http"), err) < 0 ||
        read_value(secret, config, path, err) < 0 ||
        field_get(config, path, "hosts", JSON_ARRAY, &hosts, err) < 0 ||
        hosts_check(hosts, path, "hosts", err) < 0 ||
        field_bool(config, path, "allow_http", &allow_http, err) < 0)
        return -1;
    if (!json_count(hosts))
        return error_field(err, "invalid_field", path, "hosts",
                           "expected the hosts that this secret may be sent to");
    secret->placeholder = placeholder_of(name);
    if (secret->value)
        scrubber_add(&vault->scrubber, secret->value, secret->placeholder);
    json_open(&vault->described, name, '{');
    json_put(&vault->described, "hosts", hosts);
    json_put_bool(&vault->described, "allow_http", allow_http);
    json_close(&vault->described, '}');
    return 0;
}

static int add_secrets(struct vault *vault, struct json config, struct error *err)
{
    scoped_map struct map seen = {0};

    if (json_count(config) > MAX_SECRETS)
        return error_field(err, "invalid_field", "", "secrets", "has more than %d", MAX_SECRETS);
    json_open(&vault->described, NULL, '{');
    json_each_member (key, entry, config) {
        scoped_free char *name = json_strdup(key);
        if (map_count_up(&seen, name) > 1)
            return error_field(err, "duplicate_field", "secrets", name, "is given twice");
        if (add_secret(vault, name, entry, err) < 0)
            return -1;
    }
    json_close(&vault->described, '}');
    return 0;
}

struct vault *vault_new(struct json config, struct error *err)
{
    struct vault *vault = xalloc(sizeof(*vault));

    if (add_secrets(vault, config, err) == 0)
        return vault;
    vault_free(vault);
    return NULL;
}

void vault_free(struct vault *vault)
{
    if (!vault)
        return;
    for (size_t i = 0; i < vault->count; i++) {
        free(vault->secrets[i].placeholder);
        free(vault->secrets[i].value);
        free(vault->secrets[i].credential);
    }
    free(vault->secrets);
    buf_free(&vault->described);
    scrubber_free(&vault->scrubber);
    free(vault);
}

struct json vault_describe(const struct vault *vault)
{
    return json_of(&vault->described);
}

static const struct secret *secret_at(const struct vault *vault, const char *text)
{
    for (const struct secret *it = vault->secrets; it < vault->secrets + vault->count; it++)
        if (strncmp(text, it->placeholder, strlen(it->placeholder)) == 0)
            return it;
    return NULL;
}

/* Replaces `*text`, and says whether it held a placeholder. */
static bool fill(const struct vault *vault, const struct credentials *credentials,
                 struct credential_use *use, char **text, bool in_query)
{
    struct buf filled = {0};
    bool found = false;

    for (const char *at = *text; *at;) {
        bool lead = strncmp(at, PLACEHOLDER_LEAD, strlen(PLACEHOLDER_LEAD)) == 0;
        const struct secret *secret = lead ? secret_at(vault, at) : NULL;
        if (!secret) {
            buf_putc(&filled, *at++);
            continue;
        }
        const char *value =
            secret->value ?: credentials_lend(credentials, secret->credential, use) ?: "";
        scoped_free char *escaped = in_query ? url_escape(value) : NULL;
        buf_puts(&filled, escaped ? escaped : value);
        at += strlen(secret->placeholder);
        found = true;
    }
    free(*text);
    *text = buf_take(&filled);
    return found;
}

void vault_fill(const struct vault *vault, const struct credentials *credentials,
                struct exchange *exchange, struct credential_use *use)
{
    if (!vault->count)
        return;
    fill(vault, credentials, use, &exchange->query, true);
    for (size_t i = 0; i < exchange->header_count; i++) {
        char **value = &exchange->headers[i].value;
        scoped_free char *plain = basic_credentials(*value);
        if (!plain) {
            fill(vault, credentials, use, value, false);
        } else if (fill(vault, credentials, use, &plain, false)) {
            struct buf encoded = {0};
            buf_puts(&encoded, BASIC);
            base64_encode(&encoded, plain, strlen(plain));
            free(*value);
            *value = buf_take(&encoded);
        }
    }
}

bool vault_trusts(const struct vault *vault, const struct host_port *to)
{
    /* By whatever method: a POST can store what a GET then fetches. */
    json_each_member (name, secret, vault_describe(vault))
        if (hosts_reach(json_get(secret, "hosts"), to))
            return true;
    return false;
}

void vault_scrub(const struct vault *vault, struct buf *text)
{
    scrubber_apply(&vault->scrubber, text);
}
