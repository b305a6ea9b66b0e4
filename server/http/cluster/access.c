#include "server/http/cluster/access.h"

#include "base/base64.h"
#include "base/clock.h"
#include "base/io/timer.h"
#include "base/mem.h"
#include "server/http/admission.h"
#include "storage/fronts/tickets.h"

#include <event2/event.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/queue.h>

#define USUAL_PAUSE_MS 1000
#define RECENT_MS 3000
#define SHORTEST_PAUSE_MS 50

struct waiter {
    STAILQ_ENTRY(waiter) link;
    int64_t number;
    store_done *done;
    void *arg;
};

struct versions {
    int64_t keys;
    struct tickets_version tickets;
};

struct access {
    struct auth *auth;
    char secret[DIGEST_SIZE];
    struct event *timer;
    int64_t asked, begun, succeeded; /* Numbers of reads. */
    int64_t began_ms, known_ms;      /* When the last read began, and the last that succeeded. */
    bool reading, closed;
    STAILQ_HEAD(, waiter) waiters;
    struct versions known;

    /* The reading job's own, until it ends. It reads only what has changed. */
    struct versions found;
    struct key_row *keys;
    size_t key_count;
    struct sessions *tickets;
};

static int add_key(void *arg, const struct key_row *row)
{
    struct access *access = arg;

    *array_push(access->keys, access->key_count) = *row;
    return 0;
}

/* One that was stored under another secret is left out. */
static void add_ticket(void *arg, const struct ticket_row *row)
{
    struct access *access = arg;
    scoped_buf struct buf encrypted = {0}, key = {0};

    if (base64_decode(&encrypted, row->key, strlen(row->key)) &&
        aead_decrypt(access->secret, row->digest, &encrypted, &key))
        ticket_add(access->tickets, row->is_link ? TICKET_LINK : TICKET_SESSION, row->digest,
                   buf_str(&key), row->expires_at);
}

static int read_changes(struct db *db, void *arg, struct error *err)
{
    struct access *access = arg;
    struct versions *found = &access->found;

    found->keys = keys_version(db, err);
    if (found->keys < 0 || tickets_version(db, &found->tickets, err) < 0 ||
        (found->keys != access->known.keys && keys_all(db, add_key, access, err) < 0))
        return -1;
    if (memcmp(&found->tickets, &access->known.tickets, sizeof(found->tickets)) == 0)
        return 0;
    sessions_free(access->tickets);
    access->tickets = sessions_new("");
    return tickets_all(db, add_ticket, access, err);
}

static void apply_changes(struct access *access)
{
    struct auth *auth = access->auth;

    for (const struct key_row *row = access->keys; row && row < access->keys + access->key_count;
         row++) {
        const struct key_row *known = map_get(&auth->keys, row->digest);
        /* A key that this server has revoked since the read began stays revoked. */
        if (known && (known->revoked_at || !row->revoked_at))
            continue;
        auth_note_key(auth, row);
        if (known)
            admission_revoke(auth->admission, row->digest);
    }
    if (access->tickets)
        sessions_swap_tickets(auth->sessions, access->tickets);
    access->known = access->found;
    access->succeeded = access->begun;
    access->known_ms = access->began_ms;
}

static void wake(struct access *access, int64_t through, const struct error *err)
{
    struct waiter *first;

    while ((first = STAILQ_FIRST(&access->waiters)) && first->number <= through) {
        STAILQ_REMOVE_HEAD(&access->waiters, link);
        first->done(first->arg, err);
        free(first);
    }
}

static void schedule(struct access *access)
{
    int64_t pause = access->asked > access->begun ? SHORTEST_PAUSE_MS : USUAL_PAUSE_MS;

    if (!access->reading && !access->closed)
        timer_start(access->timer, MAX(0, access->began_ms + pause - clock_monotonic_ms()));
}

static void on_read(void *arg, const struct error *err)
{
    struct access *access = arg;

    if (!err && !access->closed)
        apply_changes(access);
    free(access->keys);
    sessions_free(access->tickets);
    access->keys = NULL;
    access->key_count = 0;
    access->tickets = NULL;
    access->reading = false;
    wake(access, access->begun, err);
    schedule(access);
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    struct access *access = arg;

    access->reading = true;
    access->begun++;
    access->began_ms = clock_monotonic_ms();
    store_lookup(access->auth->store, NULL, read_changes, on_read, access);
}

struct access *access_new(struct event_base *base, struct auth *auth, const char *secret)
{
    struct access *access = xnew(struct access, auth);

    snprintf(access->secret, sizeof(access->secret), "%s", secret);
    sessions_set_secret(auth->sessions, secret);
    access->timer = evtimer_new(base, on_timer, access);
    STAILQ_INIT(&access->waiters);
    access_ask(access);
    return access;
}

static void fail_waiters(struct access *access)
{
    struct error err;

    error_set(&err, ERR_UNAVAILABLE, "shutting_down", "the server is shutting down");
    wake(access, INT64_MAX, &err);
}

void access_close(struct access *access)
{
    access->closed = true;
    evtimer_del(access->timer);
    fail_waiters(access);
}

void access_free(struct access *access)
{
    if (!access)
        return;
    event_free(access->timer);
    free(access);
}

int64_t access_ask(struct access *access)
{
    if (access->asked <= access->begun) {
        access->asked = access->begun + 1;
        schedule(access);
    }
    return access->asked;
}

bool access_has(const struct access *access, int64_t number)
{
    return access->succeeded >= number;
}

bool access_is_recent(const struct access *access)
{
    return clock_monotonic_ms() - access->known_ms < RECENT_MS;
}

void access_await(struct access *access, store_done *done, void *arg)
{
    struct waiter *waiter =
        xnew(struct waiter, .number = access_ask(access), .done = done, .arg = arg);

    STAILQ_INSERT_TAIL(&access->waiters, waiter, link);
    if (access->closed)
        fail_waiters(access);
}

struct ticket_change {
    struct access *access;
    store_done *done;
    void *arg;
    bool is_link;
    char digest[DIGEST_SIZE];
    struct buf key; /* Of a new ticket. */
    int64_t expires_at;
};

static int no_ticket(struct error *err)
{
    return error_set(err, ERR_NOT_FOUND, "not_found", "that link or session has ended");
}

static int store_change(struct db *db, void *arg, struct error *err)
{
    const struct ticket_change *change = arg;
    const struct ticket_row row = {change->is_link, change->digest, change->key.data,
                                   change->expires_at};

    if (row.key)
        return tickets_add(db, &row, clock_unix_ms(), MAX_TICKETS, err);
    int found = tickets_remove(db, row.is_link, row.digest, err);
    return found > 0 ? 0 : found < 0 ? -1 : no_ticket(err);
}

/* The copy changes only by reads, one at a time, so that no older one can bring a ticket back. */
static void on_changed(void *arg, const struct error *err)
{
    scoped_free struct ticket_change *change = arg;

    buf_free(&change->key);
    if (change->done && err)
        change->done(change->arg, err);
    else if (change->done)
        access_await(change->access, change->done, change->arg);
}

static struct ticket_change *change_new(struct access *access, enum ticket_kind kind,
                                        const char *token, store_done *done, void *arg)
{
    struct ticket_change *change =
        xnew(struct ticket_change, access, done, arg, kind == TICKET_LINK);

    sha256_hex(token, strlen(token), change->digest);
    return change;
}

void access_issue_ticket(const struct auth *auth, enum ticket_kind kind, const char *key,
                         struct new_ticket *ticket, store_done *done, void *arg)
{
    scoped_buf struct buf plain = {0}, encrypted = {0};

    if (!auth->access) {
        ticket->expires_at =
            ticket_issue(auth->sessions, kind, key, clock_unix_ms(), ticket->token);
        if (done)
            done(arg, NULL);
        return;
    }
    random_hex(ticket->token);
    struct ticket_change *change = change_new(auth->access, kind, ticket->token, done, arg);
    change->expires_at = ticket->expires_at = ticket_expiry(kind, clock_unix_ms());
    /* The digest of an administrator's key would let a reader of the database try guesses. */
    buf_puts(&plain, key);
    aead_encrypt(auth->access->secret, change->digest, &plain, &encrypted);
    base64_encode(&change->key, encrypted.data, encrypted.len);
    store_write(auth->store, store_change, on_changed, change);
}

void access_end_ticket(const struct auth *auth, enum ticket_kind kind, const char *token,
                       store_done *done, void *arg)
{
    struct error err;

    if (auth->access) {
        store_write_urgent(auth->store, store_change, on_changed,
                           change_new(auth->access, kind, token, done, arg));
        return;
    }
    bool was_there = ticket_key(auth->sessions, kind, token, clock_unix_ms());
    ticket_end(auth->sessions, kind, token);
    no_ticket(&err);
    if (done)
        done(arg, was_there ? NULL : &err);
}
