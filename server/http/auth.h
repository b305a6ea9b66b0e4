/* Who is calling, and what they may do. */
#pragma once

#include "base/crypto.h"
#include "base/error.h"
#include "base/id.h"
#include "base/map.h"
#include "storage/tables/keys.h"

/* What a route needs. A caller has a set of them. */
enum scope {
    SCOPE_PUBLIC = 0,
    SCOPE_READ = 1 << 0,
    SCOPE_RUN = 1 << 1,     /* Make, fork and cancel runs; bring files; store agents. */
    SCOPE_REVIEW = 1 << 2,  /* Decide and promote. */
    SCOPE_ADMIN = 1 << 3,   /* Manage one project. */
    SCOPE_METRICS = 1 << 4, /* Read the whole server's metrics. */
    SCOPE_SERVER = 1 << 5,  /* What spans projects: the server's administrator alone has it. */
};

/* The scopes that a key can be given, in the order of their bits, which are stored. NULL-ended. */
extern const char *const key_scope_names[];
const char *scope_name(enum scope scope);

#define ADMIN_NAME "admin"
#define KEY_REVOKED "that key has been revoked"
#define PROJECT_HEADER "Reprise-Project"
/* Where E2B's SDKs send a key, and a token. */
#define KEY_HEADER "X-API-Key"
#define TOKEN_HEADER "X-Access-Token"

struct caller {
    char name[NAME_SIZE];      /* The key's name; "" on a public route. */
    char project[NAME_SIZE];   /* All that the request may see or change is this project's. */
    unsigned scopes;           /* With those that they include. */
    char key[DIGEST_SIZE];     /* The key's digest. */
    char session[DIGEST_SIZE]; /* The cookie's token; "" if the key itself was sent. */
};

static inline bool caller_may(const struct caller *caller, enum scope scope)
{
    return (caller->scopes & scope) == scope;
}

struct auth {
    char admin_digest[DIGEST_SIZE];
    char previous_admin_digest[DIGEST_SIZE]; /* Also accepted, while servers change it; or "". */
    char token_secret[DIGEST_SIZE];          /* "" if there are no tokens. */
    struct sessions *sessions;               /* Borrowed. NULL if no browser can sign in. */
    /* Borrowed. Without these three there is only the administrator's key, and no limit. */
    struct store *store;
    const struct projects *projects;
    struct admission *admission;
    /* Each stored key_row by its digest, so that identifying a caller waits for nothing. The owner
     * calls map_free_with_values(). */
    struct map keys;
    /* Borrowed. NULL unless the store is shared; see server/http/cluster/. */
    struct access *access;
    struct gateway *gateway;
};

void auth_init(struct auth *auth, const char *admin_key);
/* Reads the store's keys, and waits for that: call it before the loop runs. */
int auth_load_keys(struct auth *auth, struct error *err);
/* Takes note of a key that has been made or revoked, once that is committed. `arg` is the auth. */
key_visitor auth_note_key;
/* `authorization` is that header's value, or NULL. Fails with `unauthorized`. The time taken says
 * nothing about the right key. */
int auth_identify(const struct auth *auth, const char *authorization, struct caller *caller,
                  struct error *err);
/* The same for a bare key. */
int auth_identify_key(const struct auth *auth, const char *key, struct caller *caller,
                      struct error *err);
/* Appends a token that stands for the caller in one run. Nothing is stored, and it lasts while the
 * caller's key does. */
void auth_issue_token(const struct auth *auth, const struct caller *caller, const char *run,
                      struct buf *token);
/* Whoever accepts a token must let it reach nothing but `run`. */
int auth_identify_token(const struct auth *auth, const char *token, struct caller *caller,
                        char run[ID_SIZE], struct error *err);
/* As auth_identify(), for a Cookie header. A session lasts only while its key does. */
int auth_identify_cookie(const struct auth *auth, const char *cookie, struct caller *caller,
                         struct error *err);
/* The same for a key's digest. Every way of identifying a caller ends here. */
int auth_identify_digest(const struct auth *auth, const char digest[DIGEST_SIZE],
                         struct caller *caller, struct error *err);
/* Moves the server's administrator into another project. Any other caller may name only its own.
 * Does nothing if `project` is NULL. */
int auth_enter_project(const struct auth *auth, struct caller *caller, const char *project,
                       struct error *err);
