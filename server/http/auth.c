#include "server/http/auth.h"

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
    if (CRYPTO_memcmp(digest, auth->admin_digest, sizeof(digest)) != 0)
        return error_set(err, ERR_UNAUTHORIZED, "unauthorized",
                         "this server does not know that key");
    *caller = (struct caller){.name = "admin", .scope = SCOPE_WRITE};
    return 0;
}
