#include "server/model/cloud/google_token.h"

#include "base/base64.h"
#include "base/clock.h"
#include "base/crypto.h"
#include "base/file.h"
#include "base/io/access_token.h"
#include "base/io/http_client.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"

#include <string.h>

#define FILE_MAX (64 * KIB)
#define USUAL_URL "https://oauth2.googleapis.com/token"
#define SCOPE "https://www.googleapis.com/auth/cloud-platform"
#define LIFE_SECONDS 3600

struct google_token {
    struct buf text;
    struct json file; /* Borrows `text`. */
    char *url;
    struct endpoint *endpoint;
    struct access_token access;
};

static void put_base64url(struct buf *out, const void *bytes, size_t len)
{
    size_t start = out->len;

    base64_encode(out, bytes, len);
    buf_truncate(out, start + strcspn(out->data + start, "="));
    for (char *at = out->data + start; (at = strpbrk(at, "+/")); at++)
        *at = *at == '+' ? '-' : '_';
}

/* Appends a JWT that the service account has signed. Returns false if its key is no RSA key. */
static bool put_assertion(const struct google_token *token, struct buf *out)
{
    static const char header[] = "{\"alg\":\"RS256\",\"typ\":\"JWT\"}";
    scoped_free char *key = json_strdup(json_get(token->file, "private_key"));
    scoped_buf struct buf claims = {0};
    scoped_buf struct buf signature = {0};
    int64_t now = clock_unix_ms() / 1000;
    size_t start = out->len;

    json_open(&claims, NULL, '{');
    json_put(&claims, "iss", json_get(token->file, "client_email"));
    json_put_str(&claims, "scope", SCOPE);
    json_put_str(&claims, "aud", token->url);
    json_put_int(&claims, "iat", now);
    json_put_int(&claims, "exp", now + LIFE_SECONDS);
    json_close(&claims, '}');
    put_base64url(out, header, strlen(header));
    buf_putc(out, '.');
    put_base64url(out, claims.data, claims.len);
    if (!key || !rsa_sign_sha256(key, out->data + start, out->len - start, &signature))
        return false;
    buf_putc(out, '.');
    put_base64url(out, signature.data, signature.len);
    return true;
}

static bool is_service_account(const struct google_token *token)
{
    return json_is(json_get(token->file, "type"), "service_account");
}

static int read_file(struct google_token *token, const char *file, struct error *err)
{
    const char *const *of_account = FIELDS("client_email", "private_key");
    const char *const *of_user = FIELDS("client_id", "client_secret", "refresh_token");
    scoped_buf struct buf trial = {0};
    scoped_free char *billed = NULL;

    if (file_read(file, FILE_MAX, &token->text, err) < 0)
        return -1;
    if (json_parse(buf_str(&token->text), token->text.len, &token->file, err) < 0 ||
        (!is_service_account(token) && !json_is(json_get(token->file, "type"), "authorized_user")))
        return error_set(err, ERR_INVALID, "invalid_field",
                         "%s is not JSON of the type service_account or authorized_user", file);
    for (const char *const *key = is_service_account(token) ? of_account : of_user; *key; key++)
        if (!json_has_text(json_get(token->file, *key)))
            return error_set(err, ERR_INVALID, "invalid_field", "%s has no %s", file, *key);
    if (field_str(token->file, "", "token_uri", &token->url, err) < 0 ||
        field_str(token->file, "", "quota_project_id", &billed, err) < 0)
        return -1;
    if (is_service_account(token) && !put_assertion(token, &trial))
        return error_set(err, ERR_INVALID, "invalid_field", "the private_key of %s is no RSA key",
                         file);
    if (billed)
        endpoint_set_header(token->endpoint, "x-goog-user-project", billed);
    for (const char *const *key = FIELDS("client_secret", "refresh_token"); *key; key++) {
        scoped_free char *secret = json_strdup(json_get(token->file, *key));
        secrets_add(&token->endpoint->secrets, secret ? secret : "");
    }
    return 0;
}

struct google_token *google_token_new(const char *file, struct endpoint *endpoint,
                                      struct error *err)
{
    struct google_token *token =
        xnew(struct google_token, .url = xstrdup(USUAL_URL), .endpoint = endpoint);

    if (read_file(token, file, err) == 0)
        return token;
    google_token_free(token);
    return NULL;
}

void google_token_free(struct google_token *token)
{
    if (!token)
        return;
    buf_free(&token->text);
    free(token->url);
    access_token_free(&token->access);
    free(token);
}

char *google_token_project(const struct google_token *token)
{
    return json_strdup(
        json_get(token->file, is_service_account(token) ? "project_id" : "quota_project_id"));
}

bool google_token_is_due(const struct google_token *token)
{
    return access_token_is_due(&token->access);
}

void google_token_discard(struct google_token *token)
{
    access_token_discard(&token->access);
}

const char *google_token_request(const struct google_token *token, struct buf *form)
{
    if (is_service_account(token)) {
        buf_puts(form,
                 "grant_type=urn%3Aietf%3Aparams%3Aoauth%3Agrant-type%3Ajwt-bearer&assertion=");
        put_assertion(token, form);
        return token->url;
    }
    buf_puts(form, "grant_type=refresh_token");
    for (const char *const *key = FIELDS("client_id", "client_secret", "refresh_token"); *key;
         key++) {
        scoped_free char *value = json_strdup(json_get(token->file, *key));
        scoped_free char *escaped = url_escape(value);
        buf_printf(form, "&%s=%s", *key, escaped);
    }
    return token->url;
}

void google_token_read(struct google_token *token, int status, const struct buf *body,
                       struct answer *answer)
{
    struct access_token *access = &token->access;
    scoped_free char *oldest =
        access->count == ACCESS_TOKENS_KEPT ? xstrdup(access->values[access->count - 1]) : NULL;

    if (!access_token_read(access, status, body)) {
        bool lasting = status >= 300 && status < 500 && status != 408 && status != 429;
        answer_fail(answer, lasting ? FAULT_PERMANENT : FAULT_TRANSIENT,
                    "the credentials were not exchanged for a token: ");
        buf_puts(&answer->words, status == 200 ? "the response holds none" : buf_str(body));
        return;
    }
    if (oldest)
        secrets_remove(&token->endpoint->secrets, oldest);
    for (size_t i = 0; i < access->count; i++)
        secrets_add(&token->endpoint->secrets, access->values[i]);
    scoped_free char *bearer = xprintf("Bearer %s", access->values[0]);
    endpoint_set_header(token->endpoint, "Authorization", bearer);
}
