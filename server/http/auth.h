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
};

struct auth {
    char admin_digest[DIGEST_SIZE];
};

void auth_init(struct auth *auth, const char *admin_key);
/* `authorization` is that header's value, or NULL. Fails with `unauthorized`. The time taken says
 * nothing about the right key. */
int auth_identify(const struct auth *auth, const char *authorization, struct caller *caller,
                  struct error *err);
