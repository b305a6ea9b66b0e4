#include "server/request/webhook_config.h"

#include "base/base64.h"
#include "base/ip.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/policy/hosts.h"

#include <inttypes.h>
#include <openssl/hmac.h>
#include <string.h>

#define MAX_WEBHOOKS 256
#define MAX_URL (8 * KIB)
#define KEY_PREFIX "whsec_"
#define SHORTEST_KEY 24
#define LONGEST_KEY 64

static int add_key(struct webhook *webhook, struct json source, const char *path, struct error *err)
{
    scoped_buf struct buf wrapper = {0};
    scoped_free char *text = NULL;
    struct buf *key = array_push(webhook->keys, webhook->key_count);
    const size_t skip = strlen(KEY_PREFIX);

    json_open(&wrapper, NULL, '{');
    json_put(&wrapper, "secret", source);
    json_close(&wrapper, '}');
    if (field_secret(json_of(&wrapper), path, "secret", &text, err) < 0)
        return -1;
    if (text && strncmp(text, KEY_PREFIX, skip) == 0 &&
        base64_decode(key, text + skip, strlen(text + skip)) && key->len >= SHORTEST_KEY &&
        key->len <= LONGEST_KEY)
        return 0;
    return error_field(err, "invalid_field", path, "secret",
                       "expected " KEY_PREFIX " and then %d to %d random bytes in base64",
                       SHORTEST_KEY, LONGEST_KEY);
}

static int read_keys(struct webhook *webhook, struct json config, const char *path,
                     struct error *err)
{
    struct json secret = json_get(config, "secret");

    if (field_require(config, path, "secret", err) < 0)
        return -1;
    if (json_type(secret) != JSON_ARRAY || !json_count(secret))
        return add_key(webhook, secret, path, err);
    json_each (item, secret)
        if (add_key(webhook, item, path, err) < 0)
            return -1;
    return 0;
}

static int read_filters(struct webhook *webhook, struct json config, const char *path,
                        struct error *err)
{
    const char *const *types =
        FIELDS("run.succeeded", "run.failed", "run.cancelled", "run.waiting", WEBHOOK_NEW_CAUSE);

    if (field_get(config, path, "events", JSON_ARRAY, &webhook->events, err) < 0 ||
        field_get(config, path, "projects", JSON_ARRAY, &webhook->projects, err) < 0)
        return -1;
    json_each (type, webhook->events)
        if (choice_index(type, types) < 0)
            return error_field(err, "invalid_field", path, "events",
                               "expected run.succeeded, run.failed, run.cancelled, run.waiting "
                               "or " WEBHOOK_NEW_CAUSE);
    json_each (project, webhook->projects)
        if (json_type(project) != JSON_STRING)
            return error_field(err, "invalid_field", path, "projects", "expected names");
    return 0;
}

static int read_webhook(struct webhook *webhook, struct json config, struct error *err)
{
    scoped_free char *path = xprintf("webhooks.%s", webhook->name);
    scoped_free char *url = NULL;

    if (fields_check(config, path, FIELDS("url", "allow_hosts", "secret", "events", "projects"),
                     err) < 0 ||
        field_secret(config, path, "url", &url, err) < 0 ||
        field_get(config, path, "allow_hosts", JSON_ARRAY, &webhook->allow_hosts, err) < 0 ||
        hosts_check(webhook->allow_hosts, path, "allow_hosts", err) < 0 ||
        read_filters(webhook, config, path, err) < 0 || read_keys(webhook, config, path, err) < 0)
        return -1;
    if ((url != NULL) == json_present(webhook->allow_hosts))
        return error_field(err, "invalid_field", path, "url",
                           "give either this or, for URLs that runs bring, allow_hosts");
    return url ? endpoint_set_url(&webhook->endpoint, url, "", path, "url", err) : 0;
}

int webhook_list_read(struct json config, struct webhook_list *list, struct error *err)
{
    scoped_map struct map seen = {0};

    if (json_count(config) > MAX_WEBHOOKS)
        return error_field(err, "invalid_field", "", "webhooks", "has more than %d entries",
                           MAX_WEBHOOKS);
    json_each_member (name, entry, config) {
        struct webhook *webhook = array_push(list->items, list->count);
        webhook->name = json_strdup(name);
        if (map_count_up(&seen, webhook->name) > 1)
            return error_field(err, "duplicate_field", "webhooks", webhook->name, "is repeated");
        if (read_webhook(webhook, entry, err) < 0)
            return -1;
    }
    return 0;
}

void webhook_list_free(struct webhook_list *list)
{
    for (size_t i = 0; i < list->count; i++) {
        struct webhook *webhook = &list->items[i];
        for (size_t k = 0; k < webhook->key_count; k++)
            buf_free(&webhook->keys[k]);
        free(webhook->keys);
        free(webhook->name);
        endpoint_free(&webhook->endpoint);
    }
    free(list->items);
    *list = (struct webhook_list){0};
}

static bool passes(struct json filter, const char *name)
{
    json_each (item, filter)
        if (json_is(item, name))
            return true;
    return !json_present(filter);
}

bool webhook_wants(const struct webhook *webhook, const char *project, const char *type)
{
    if (!json_present(webhook->events) && strcmp(type, WEBHOOK_NEW_CAUSE) == 0)
        return false;
    return passes(webhook->projects, project) && passes(webhook->events, type);
}

/* By libcurl's own reading, so that the host that is judged is the one that is sent to. */
bool webhook_destination(const char *url, struct host_port *to)
{
    struct endpoint endpoint = {0};
    bool valid = endpoint_set_url(&endpoint, url, "", "", "", IGNORE_ERROR) == 0;

    if (valid) {
        const char *authority = strchr(endpoint.origin, ':') + strlen("://");
        valid = host_port_parse(authority, strlen(authority), to);
    }
    endpoint_free(&endpoint);
    return valid;
}

bool webhook_allows(const struct webhook *webhook, const char *url, const struct ip *ip)
{
    struct host_port to;

    return webhook_destination(url, &to) && hosts_allow(webhook->allow_hosts, &to, "POST") &&
           (!ip || hosts_permit_address(webhook->allow_hosts, &to, "POST", ip));
}

int webhook_list_check(const struct webhook_list *list, const char *project, struct json wanted,
                       struct error *err)
{
    scoped_free char *url = NULL;

    if (!json_present(wanted))
        return 0;
    if (fields_check(wanted, "webhook", FIELDS("name", "url"), err) < 0 ||
        field_require(wanted, "webhook", "name", err) < 0 ||
        field_require(wanted, "webhook", "url", err) < 0 ||
        field_str(wanted, "webhook", "url", &url, err) < 0)
        return -1;
    for (size_t i = 0; list && i < list->count; i++) {
        const struct webhook *webhook = &list->items[i];
        if (!json_is(json_get(wanted, "name"), webhook->name) || webhook->endpoint.url ||
            !passes(webhook->projects, project))
            continue;
        if (strlen(url) <= MAX_URL && webhook_allows(webhook, url, NULL))
            return 0;
        return error_field(err, "invalid_field", "webhook", "url",
                           "expected an http or https URL of at most 8 KiB, on a host that this "
                           "webhook's allow_hosts has");
    }
    return error_field(err, "invalid_field", "webhook", "name",
                       "this project has no such webhook that takes a run's own URL");
}

char *webhook_sign(const struct webhook *webhook, const char *id, int64_t seconds, const char *body)
{
    scoped_free char *content = xprintf("%s.%" PRId64 ".%s", id, seconds, body);
    struct buf header = {0};

    for (size_t i = 0; i < webhook->key_count; i++) {
        unsigned char digest[EVP_MAX_MD_SIZE];
        unsigned len = 0;
        HMAC(EVP_sha256(), webhook->keys[i].data, (int)webhook->keys[i].len,
             (const unsigned char *)content, strlen(content), digest, &len);
        buf_puts(&header, i ? " v1," : "v1,");
        base64_encode(&header, digest, len);
    }
    return buf_take(&header);
}
