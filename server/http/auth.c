#include "server/http/auth.h"

#include "base/base64.h"
#include "base/clock.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/http/sessions.h"
#include "server/request/projects.h"
#include "storage/store.h"

#include <openssl/crypto.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define SCHEME "Bearer "

const char *const key_scope_names[] = {"read", "run", "review", "admin", "metrics", NULL};

const char *scope_name(enum scope scope)
{
    if (scope == SCOPE_PUBLIC)
        return "public";
    return scope == SCOPE_SERVER ? "server" : key_scope_names[__builtin_ctz(scope)];
}

void auth_init(struct auth *auth, const char *admin_key)
{
    sha256_hex(admin_key, strlen(admin_key), auth->admin_digest);
}

int auth_note_key(void *arg, const struct key_row *row)
{
    struct auth *auth = arg;
    struct key_row *key = map_get(&auth->keys, row->digest) ?: xalloc(sizeof(*key));

    *key = *row;
    map_put(&auth->keys, row->digest, key);
    return 0;
}

static int read_keys(struct db *db, void *auth, struct error *err)
{
    return keys_all(db, auth_note_key, auth, err);
}

int auth_load_keys(struct auth *auth, struct error *err)
{
    return store_read_at_start(auth->store, read_keys, auth, err);
}

int auth_identify(const struct auth *auth, const char *authorization, struct caller *caller,
                  struct error *err)
{
    if (!authorization || strncasecmp(authorization, SCHEME, strlen(SCHEME)) != 0)
        return error_set(err, ERR_UNAUTHORIZED, "unauthorized",
                         "send a key in the header \"Authorization: Bearer KEY\"");
    const char *key = authorization + strlen(SCHEME);
    return auth_identify_key(auth, key + strspn(key, " "), caller, err);
}

int auth_identify_key(const struct auth *auth, const char *key, struct caller *caller,
                      struct error *err)
{
    char digest[DIGEST_SIZE];

    sha256_hex(key, strlen(key), digest);
    return auth_identify_digest(auth, digest, caller, err);
}

void auth_issue_token(const struct auth *auth, const struct caller *caller, const char *run,
                      struct buf *token)
{
    scoped_buf struct buf plain = {0}, encrypted = {0};

    json_open(&plain, NULL, '[');
    json_put_str(&plain, NULL, caller->key);
    json_put_str(&plain, NULL, caller->project);
    json_put_str(&plain, NULL, run);
    json_close(&plain, ']');
    aead_encrypt(auth->token_secret, TOKEN_HEADER, &plain, &encrypted);
    base64_encode(token, encrypted.data, encrypted.len);
}

int auth_identify_token(const struct auth *auth, const char *token, struct caller *caller,
                        char run[ID_SIZE], struct error *err)
{
    scoped_buf struct buf plain = {0}, encrypted = {0};
    char digest[DIGEST_SIZE] = "", project[NAME_SIZE];

    if (!*auth->token_secret || !base64_decode(&encrypted, token, strlen(token)) ||
        !aead_decrypt(auth->token_secret, TOKEN_HEADER, &encrypted, &plain))
        return error_set(err, ERR_UNAUTHORIZED, "unauthorized",
                         "this server did not issue that access token");
    json_copy(json_at(json_of(&plain), 0), digest, sizeof(digest));
    json_copy(json_at(json_of(&plain), 1), project, sizeof(project));
    json_copy(json_at(json_of(&plain), 2), run, ID_SIZE);
    if (auth_identify_digest(auth, digest, caller, err) < 0)
        return -1;
    return auth_enter_project(auth, caller, project, err);
}

int auth_identify_cookie(const struct auth *auth, const char *cookie, struct caller *caller,
                         struct error *err)
{
    char token[DIGEST_SIZE];
    const char *key = NULL;

    if (auth->sessions) {
        sessions_read_cookie(auth->sessions, cookie, token);
        key = ticket_key(auth->sessions, TICKET_SESSION, token, clock_unix_ms());
    }
    if (!key)
        return error_set(err, ERR_UNAUTHORIZED, "unauthorized", "you are not signed in");
    if (auth_identify_digest(auth, key, caller, err) < 0)
        return -1;
    memcpy(caller->session, token, sizeof(token));
    return 0;
}

/* Whoever may act on a run is answered with it, so every key may read, but one for metrics. */
static unsigned with_included(unsigned scopes)
{
    return scopes | (scopes == SCOPE_METRICS ? 0 : SCOPE_READ) |
           (scopes & SCOPE_ADMIN ? SCOPE_RUN | SCOPE_REVIEW : 0);
}

static int identify_stored(const struct auth *auth, const char *digest, struct caller *caller,
                           struct error *err)
{
    const struct key_row *key = map_get(&auth->keys, digest);

    if (!key)
        return error_set(err, ERR_UNAUTHORIZED, "unauthorized",
                         "this server does not know that key");
    if (key->revoked_at)
        return error_set(err, ERR_UNAUTHORIZED, "unauthorized", KEY_REVOKED);
    if (!projects_find(auth->projects, key->project))
        return error_set(err, ERR_UNAUTHORIZED, "unauthorized",
                         "the key's project, %s, is no longer in the configuration", key->project);
    *caller = (struct caller){.scopes = with_included(key->scopes)};
    memcpy(caller->name, key->name, NAME_SIZE);
    memcpy(caller->project, key->project, NAME_SIZE);
    return 0;
}

int auth_identify_digest(const struct auth *auth, const char digest[DIGEST_SIZE],
                         struct caller *caller, struct error *err)
{
    if (CRYPTO_memcmp(digest, auth->admin_digest, DIGEST_SIZE) == 0 ||
        (*auth->previous_admin_digest &&
         CRYPTO_memcmp(digest, auth->previous_admin_digest, DIGEST_SIZE) == 0))
        *caller = (struct caller){ADMIN_NAME, DEFAULT_PROJECT,
                                  with_included(SCOPE_ADMIN | SCOPE_METRICS | SCOPE_SERVER)};
    else if (identify_stored(auth, digest, caller, err) < 0)
        return -1;
    memcpy(caller->key, digest, DIGEST_SIZE);
    return 0;
}

int auth_enter_project(const struct auth *auth, struct caller *caller, const char *project,
                       struct error *err)
{
    if (!project || strcmp(project, caller->project) == 0)
        return 0;
    if (!caller_may(caller, SCOPE_SERVER))
        return error_set(err, ERR_FORBIDDEN, "forbidden", "this key acts only in the project %s",
                         caller->project);
    if (!auth->projects || !projects_find(auth->projects, project))
        return error_set(err, ERR_INVALID, "unknown_project",
                         "the configuration has no project called \"%.80s\"", project);
    snprintf(caller->project, NAME_SIZE, "%s", project);
    return 0;
}
