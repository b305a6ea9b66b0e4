#include "server/egress/oauth.h"

#include "base/base64.h"
#include "base/io/access_token.h"
#include "base/io/endpoint.h"
#include "base/io/http_client.h"
#include "base/json/fields.h"
#include "base/mem.h"

#include <string.h>
#include <sys/queue.h>

#define MAX_CLIENTS 64
#define MAX_RESPONSE (64 * KIB)
#define TIMEOUT_MS 15000

struct oauth_wait {
    LIST_ENTRY(oauth_wait) link;
    oauth_done *done;
    void *arg;
};

struct client {
    char *name, *secret;
    struct endpoint endpoint;
    struct buf form;
    struct access_token token;
    struct http_transfer *transfer; /* Or NULL. */
    struct buf response;
    LIST_HEAD(, oauth_wait) waits;
};

struct oauth {
    struct http_client *http;
    size_t count;
    struct client clients[];
};

static void add_to_form(struct buf *form, const char *name, const char *value)
{
    scoped_free char *escaped_name = url_escape(name), *escaped = url_escape(value);

    buf_printf(form, "&%s=%s", escaped_name, escaped);
}

static void authenticate_by_header(struct client *client, const char *id)
{
    scoped_free char *user = url_escape(id), *password = url_escape(client->secret);
    scoped_free char *pair = xprintf("%s:%s", user, password);
    scoped_buf struct buf value = {0};

    buf_puts(&value, "Basic ");
    base64_encode(&value, pair, strlen(pair));
    endpoint_set_header(&client->endpoint, "Authorization", value.data);
    secrets_add(&client->endpoint.secrets, value.data + strlen("Basic "));
}

static int read_client(struct client *client, struct json config, struct error *err)
{
    scoped_free char *path = xprintf("oauth_clients.%s", client->name);
    scoped_free char *url = NULL, *id = NULL;
    int in_form = 0;

    if (fields_check(config, path,
                     FIELDS("token_url", "client_id", "client_secret", "authentication", "scope",
                            "audience", "resource"),
                     err) < 0 ||
        field_require(config, path, "token_url", err) < 0 ||
        field_require(config, path, "client_id", err) < 0 ||
        field_require(config, path, "client_secret", err) < 0 ||
        field_str(config, path, "token_url", &url, err) < 0 ||
        field_secret(config, path, "client_id", &id, err) < 0 ||
        field_secret(config, path, "client_secret", &client->secret, err) < 0 ||
        field_choice(config, path, "authentication", FIELDS("basic", "post"), &in_form, err) < 0 ||
        endpoint_set_url(&client->endpoint, url, "", path, "token_url", err) < 0)
        return -1;
    secrets_add(&client->endpoint.secrets, client->secret);
    endpoint_set_header(&client->endpoint, "Accept", "application/json");
    buf_puts(&client->form, "grant_type=client_credentials");
    for (const char *const *key = FIELDS("scope", "audience", "resource"); *key; key++) {
        scoped_free char *value = NULL;
        if (field_str(config, path, *key, &value, err) < 0)
            return -1;
        if (value)
            add_to_form(&client->form, *key, value);
    }
    if (in_form) {
        add_to_form(&client->form, "client_id", id);
        add_to_form(&client->form, "client_secret", client->secret);
    } else {
        authenticate_by_header(client, id);
    }
    return 0;
}

static struct client *find_client(const struct oauth *oauth, const char *name)
{
    for (size_t i = 0; oauth && i < oauth->count; i++)
        if (strcmp(oauth->clients[i].name, name) == 0)
            return (struct client *)&oauth->clients[i];
    return NULL;
}

static int add_clients(struct oauth *oauth, struct json config, struct error *err)
{
    json_each_member (key, settings, config) {
        scoped_free char *name = json_strdup(key);
        if (oauth->count == MAX_CLIENTS)
            return error_field(err, "invalid_field", "", "oauth_clients", "has more than %d",
                               MAX_CLIENTS);
        if (!is_credential_name(name))
            return error_field(err, "invalid_field", "oauth_clients", name, CREDENTIAL_NAME_RULE);
        if (find_client(oauth, name))
            return error_field(err, "duplicate_field", "oauth_clients", name, "appears twice");
        struct client *client = &oauth->clients[oauth->count++];
        client->name = xstrdup(name);
        if (read_client(client, settings, err) < 0)
            return -1;
    }
    return 0;
}

struct oauth *oauth_new(struct http_client *http, struct json config, struct error *err)
{
    struct oauth *oauth = xalloc(sizeof(*oauth) + MAX_CLIENTS * sizeof(struct client));

    oauth->http = http;
    if (add_clients(oauth, config, err) == 0)
        return oauth;
    oauth_free(oauth);
    return NULL;
}

void oauth_free(struct oauth *oauth)
{
    for (size_t i = 0; oauth && i < oauth->count; i++) {
        struct client *client = &oauth->clients[i];
        http_cancel(client->transfer);
        endpoint_free(&client->endpoint);
        access_token_free(&client->token);
        buf_free(&client->form);
        buf_free(&client->response);
        free(client->name);
        free(client->secret);
    }
    free(oauth);
}

bool oauth_is_busy(const struct oauth *oauth)
{
    for (size_t i = 0; i < oauth->count; i++)
        if (!LIST_EMPTY(&oauth->clients[i].waits))
            return true;
    return false;
}

bool oauth_has(const struct oauth *oauth, const char *name)
{
    return find_client(oauth, name) != NULL;
}

struct credentials *oauth_tokens(const struct oauth *oauth)
{
    scoped_free struct credential *items = NULL;
    size_t count = 0;

    for (size_t i = 0; oauth && i < oauth->count; i++) {
        const struct client *client = &oauth->clients[i];
        /* No run's credential of that name may stand in for it. */
        if (access_token_is_due(&client->token))
            *array_push(items, count) = (struct credential){client->name, ""};
        for (size_t k = 0; k < client->token.count; k++)
            *array_push(items, count) = (struct credential){client->name, client->token.values[k]};
        *array_push(items, count) = (struct credential){NULL, client->secret};
    }
    return credentials_new(items, count);
}

void oauth_discard(struct oauth *oauth, const char *name, const char *rejected)
{
    struct access_token *token = &find_client(oauth, name)->token;

    if (token->count && rejected && strcmp(token->values[0], rejected) == 0)
        access_token_discard(token);
}

static bool on_data(void *arg, struct http_transfer *transfer, const char *bytes, size_t len)
{
    struct client *client = arg;

    buf_add(&client->response, bytes, len);
    return client->response.len <= MAX_RESPONSE;
}

static void explain(const struct client *client, int status, const struct error *cause,
                    struct error *err)
{
    /* A success in another shape may hold a token all the same. */
    scoped_free char *words = status / 100 == 2
                                  ? xstrdup("the response holds none")
                                  : secrets_excerpt(&client->endpoint.secrets, &client->response);
    scoped_free char *answer = xprintf("HTTP %d: %s", status, words);

    error_set(err, ERR_UNAVAILABLE, "tool_unreachable",
              "The OAuth client %s got no token from %s: %s", client->name, client->endpoint.origin,
              cause ? cause->message : answer);
}

static void on_done(void *arg, struct http_transfer *transfer, const struct error *cause)
{
    struct client *client = arg;
    scoped_credentials struct credentials *token = NULL;
    struct error err;

    if (!cause && access_token_read(&client->token, http_status(transfer), &client->response))
        token = credentials_new(&(struct credential){client->name, client->token.values[0]}, 1);
    else
        explain(client, http_status(transfer), cause, &err);
    buf_free(&client->response);
    /* While `transfer` is set, whoever asks from a callback gets this same answer. */
    for (struct oauth_wait *first; (first = LIST_FIRST(&client->waits));) {
        struct oauth_wait wait = *first;
        oauth_cancel(first);
        wait.done(wait.arg, token, token ? NULL : &err);
    }
    client->transfer = NULL;
}

struct oauth_wait *oauth_fetch(struct oauth *oauth, const char *name, oauth_done *done, void *arg)
{
    static const struct http_handlers handlers = {on_data, on_done};
    struct client *client = find_client(oauth, name);
    struct oauth_wait *wait = xnew(struct oauth_wait, .done = done, .arg = arg);
    const struct http_outgoing request = {.method = "POST",
                                          .url = client->endpoint.url,
                                          .headers = (const char *const *)client->endpoint.headers,
                                          .body = client->form.data,
                                          .body_len = client->form.len,
                                          .timeout_ms = TIMEOUT_MS,
                                          .patient = true,
                                          .decompress = true};

    LIST_INSERT_HEAD(&client->waits, wait, link);
    if (!client->transfer)
        client->transfer = http_start(oauth->http, &request, &handlers, client);
    return wait;
}

void oauth_cancel(struct oauth_wait *wait)
{
    LIST_REMOVE(wait, link);
    free(wait);
}
