#include "server/http/auth.h"

#include "base/clock.h"
#include "server/http/sessions.h"

#include <openssl/crypto.h>
#include <string.h>
#include <strings.h>

#define SCHEME "Bearer "

void auth_init(struct auth *auth, const char *admin_key)
{
    sha256_hex(admin_key, strlen(admin_key), auth->admin_digest);
}

int auth_identify(const struct auth *auth, const char *authorization, struct caller *caller,
                  struct error *err)
{
    char digest[DIGEST_SIZE];

    if (!authorization || strncasecmp(authorization, SCHEME, strlen(SCHEME)) != 0)
        return error_set(err, ERR_UNAUTHORIZED, "unauthorized",
                         "send a key in the header \"Authorization: Bearer KEY\"");
    const char *key = authorization + strlen(SCHEME);
    key += strspn(key, " ");
    sha256_hex(key, strlen(key), digest);
    return auth_identify_digest(auth, digest, caller, err);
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

int auth_identify_digest(const struct auth *auth, const char digest[DIGEST_SIZE],
                         struct caller *caller, struct error *err)
{
    if (CRYPTO_memcmp(digest, auth->admin_digest, DIGEST_SIZE) != 0)
        return error_set(err, ERR_UNAUTHORIZED, "unauthorized",
                         "this server does not know that key");
    *caller = (struct caller){.name = "admin", .project = DEFAULT_PROJECT, .scopes = ~0U};
    memcpy(caller->key, digest, DIGEST_SIZE);
    return 0;
}
