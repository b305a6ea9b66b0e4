#include "server/http/sessions.h"

#include "base/map.h"
#include "base/mem.h"

#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <stdio.h>
#include <string.h>
#include <sys/queue.h>

#define KINDS 2

struct ticket {
    TAILQ_ENTRY(ticket) entry;
    char digest[DIGEST_SIZE]; /* Of its token. */
    char key[DIGEST_SIZE];
    int64_t expires_at;
};

struct tickets {
    TAILQ_HEAD(, ticket) by_age;
    struct map by_digest;
    int count;
};

struct sessions {
    struct tickets *kinds; /* One of each. */
    char *cookie_name;
    char form_secret[DIGEST_SIZE];
};

struct sessions *sessions_new(const char *instance)
{
    struct sessions *sessions = xalloc(sizeof(*sessions));

    sessions->kinds = xalloc(KINDS * sizeof(*sessions->kinds));
    for (size_t i = 0; i < KINDS; i++)
        TAILQ_INIT(&sessions->kinds[i].by_age);
    sessions->cookie_name = xprintf("reprise_%s", instance);
    random_hex(sessions->form_secret);
    return sessions;
}

static void remove_ticket(struct tickets *tickets, struct ticket *ticket)
{
    TAILQ_REMOVE(&tickets->by_age, ticket, entry);
    map_remove(&tickets->by_digest, ticket->digest);
    tickets->count--;
    free(ticket);
}

void sessions_free(struct sessions *sessions)
{
    if (!sessions)
        return;
    for (size_t i = 0; i < KINDS; i++)
        while (sessions->kinds[i].count)
            remove_ticket(&sessions->kinds[i], TAILQ_FIRST(&sessions->kinds[i].by_age));
    free(sessions->kinds);
    free(sessions->cookie_name);
    free(sessions);
}

void sessions_set_secret(struct sessions *sessions, const char *secret)
{
    sha256_hex2("forms", strlen("forms"), secret, strlen(secret), sessions->form_secret);
}

void sessions_swap_tickets(struct sessions *one, struct sessions *other)
{
    struct tickets *kinds = one->kinds;

    one->kinds = other->kinds;
    other->kinds = kinds;
}

const char *sessions_cookie_name(const struct sessions *sessions)
{
    return sessions->cookie_name;
}

void sessions_read_cookie(const struct sessions *sessions, const char *header,
                          char token[DIGEST_SIZE])
{
    size_t len = strlen(sessions->cookie_name);

    *token = '\0';
    for (const char *at = header; at && *at; at += strcspn(at, ";")) {
        at += strspn(at, "; \t");
        if (strncmp(at, sessions->cookie_name, len) == 0 && at[len] == '=' &&
            strcspn(at + len + 1, "; \t") == DIGEST_SIZE - 1)
            snprintf(token, DIGEST_SIZE, "%.*s", DIGEST_SIZE - 1, at + len + 1);
    }
}

void ticket_add(struct sessions *sessions, enum ticket_kind kind, const char *digest,
                const char *key, int64_t expires_at)
{
    struct tickets *tickets = &sessions->kinds[kind];
    struct ticket *ticket = xalloc(sizeof(*ticket));

    if (tickets->count == MAX_TICKETS)
        remove_ticket(tickets, TAILQ_FIRST(&tickets->by_age));
    snprintf(ticket->digest, sizeof(ticket->digest), "%s", digest);
    snprintf(ticket->key, sizeof(ticket->key), "%s", key);
    ticket->expires_at = expires_at;
    TAILQ_INSERT_TAIL(&tickets->by_age, ticket, entry);
    map_put(&tickets->by_digest, ticket->digest, ticket);
    tickets->count++;
}

int64_t ticket_expiry(enum ticket_kind kind, int64_t now)
{
    return now + (int64_t)(kind == TICKET_LINK ? LINK_SECONDS : SESSION_SECONDS) * 1000;
}

int64_t ticket_issue(struct sessions *sessions, enum ticket_kind kind, const char *key, int64_t now,
                     char token[DIGEST_SIZE])
{
    char digest[DIGEST_SIZE];

    random_hex(token);
    sha256_hex(token, strlen(token), digest);
    ticket_add(sessions, kind, digest, key, ticket_expiry(kind, now));
    return ticket_expiry(kind, now);
}

static struct ticket *find_ticket(const struct tickets *tickets, const char *token)
{
    char digest[DIGEST_SIZE];

    sha256_hex(token, strlen(token), digest);
    return map_get(&tickets->by_digest, digest);
}

const char *ticket_key(const struct sessions *sessions, enum ticket_kind kind, const char *token,
                       int64_t now)
{
    const struct ticket *ticket = find_ticket(&sessions->kinds[kind], token);

    return ticket && now < ticket->expires_at ? ticket->key : NULL;
}

void ticket_end(struct sessions *sessions, enum ticket_kind kind, const char *token)
{
    struct ticket *ticket = find_ticket(&sessions->kinds[kind], token);

    if (ticket)
        remove_ticket(&sessions->kinds[kind], ticket);
}

void sessions_form_token(const struct sessions *sessions, const char *credential,
                         char token[DIGEST_SIZE])
{
    unsigned char code[DIGEST_SIZE / 2];

    if (!HMAC(EVP_sha256(), sessions->form_secret, sizeof(sessions->form_secret),
              (const unsigned char *)credential, strlen(credential), code, NULL))
        abort(); /* Out of memory: see base/mem.h. */
    hex_encode(code, sizeof(code), token);
}
