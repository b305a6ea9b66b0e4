/* Who is calling, and what they may do. */
#pragma once

#include "base/crypto.h"
#include "base/error.h"

/* Each includes those before it. */
enum scope {
    SCOPE_PUBLIC,
    SCOPE_READ,
    SCOPE_WRITE,
};

struct caller {
    char name[64]; /* The key's name; "" on a public route. */
    enum scope scope;
    char key[DIGEST_SIZE];     /* The key's digest. */
    char session[DIGEST_SIZE]; /* The cookie's token; "" if the key itself was sent. */
};

struct auth {
    char admin_digest[DIGEST_SIZE];
    struct sessions *sessions; /* Borrowed. NULL if no browser can sign in. */
};

void auth_init(struct auth *auth, const char *admin_key);
/* `authorization` is that header's value, or NULL. Fails with `unauthorized`. The time taken says
 * nothing about the right key. */
int auth_identify(const struct auth *auth, const char *authorization, struct caller *caller,
                  struct error *err);
/* The same for a Cookie header. A session lasts only while its key does. */
int auth_identify_cookie(const struct auth *auth, const char *cookie, struct caller *caller,
                         struct error *err);
/* The same for a key's digest. Every way of identifying a caller ends here. */
int auth_identify_digest(const struct auth *auth, const char digest[DIGEST_SIZE],
                         struct caller *caller, struct error *err);
