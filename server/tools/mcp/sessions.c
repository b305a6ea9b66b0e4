#include "server/tools/mcp/sessions.h"

#include "base/clock.h"
#include "base/crypto.h"
#include "base/io/timer.h"
#include "base/map.h"
#include "base/mem.h"

#include <event2/event.h>
#include <string.h>
#include <sys/queue.h>

#define SWEEP_MS 5000
#define IDLE_MS 900000
#define MAX_IDLE 1024

struct session {
    TAILQ_ENTRY(session) link;
    char digest[DIGEST_SIZE]; /* Of its credentials. */
    struct mcp_client *client;
    int64_t used_at;
};

struct mcp_sessions {
    int holders;
    struct mcp_client *first;
    TAILQ_HEAD(, session) all; /* The last used is first. */
    struct map by_digest;
    struct event *sweep;
};

static void end_session(struct mcp_sessions *sessions, struct session *session)
{
    TAILQ_REMOVE(&sessions->all, session, link);
    map_remove(&sessions->by_digest, session->digest);
    mcp_client_free(session->client);
    free(session);
}

static void on_sweep(evutil_socket_t fd, short what, void *arg)
{
    struct mcp_sessions *sessions = arg;
    int idle = 0;

    for (struct session *session = TAILQ_FIRST(&sessions->all), *next; session; session = next) {
        next = TAILQ_NEXT(session, link);
        if (mcp_client_is_idle(session->client) &&
            (++idle > MAX_IDLE || clock_monotonic_ms() - session->used_at > IDLE_MS))
            end_session(sessions, session);
    }
    if (!TAILQ_EMPTY(&sessions->all))
        timer_start(sessions->sweep, SWEEP_MS);
}

struct mcp_sessions *mcp_sessions_new(struct event_base *base, struct mcp_client *first)
{
    struct mcp_sessions *sessions = xnew(struct mcp_sessions, 1, first);

    TAILQ_INIT(&sessions->all);
    sessions->sweep = evtimer_new(base, on_sweep, sessions);
    return sessions;
}

struct mcp_sessions *mcp_sessions_hold(struct mcp_sessions *sessions)
{
    sessions->holders++;
    return sessions;
}

void mcp_sessions_free(struct mcp_sessions *sessions)
{
    if (!sessions || --sessions->holders > 0)
        return;
    for (struct session *session = TAILQ_FIRST(&sessions->all), *next; session; session = next) {
        next = TAILQ_NEXT(session, link);
        end_session(sessions, session);
    }
    mcp_client_free(sessions->first);
    event_free(sessions->sweep);
    free(sessions);
}

struct mcp_client *mcp_sessions_client(struct mcp_sessions *sessions,
                                       const struct credentials *credentials, bool lists)
{
    const struct endpoint *endpoint = mcp_client_endpoint(sessions->first);
    scoped_buf struct buf values = {0};
    char digest[DIGEST_SIZE];

    if (!endpoint || !endpoint->credential_count)
        return sessions->first;
    buf_puts(&values, lists ? "list" : "call");
    for (size_t i = 0; i < endpoint->credential_count; i++)
        buf_printf(&values, "\n%s",
                   credentials_value(credentials, endpoint->credentials[i].credential) ?: "");
    sha256_hex(values.data, values.len, digest);
    struct session *session = map_get(&sessions->by_digest, digest);
    if (session) {
        TAILQ_REMOVE(&sessions->all, session, link);
    } else {
        session =
            xnew(struct session, .client = mcp_client_copy(sessions->first, credentials, lists));
        memcpy(session->digest, digest, DIGEST_SIZE);
        map_put(&sessions->by_digest, digest, session);
    }
    session->used_at = clock_monotonic_ms();
    TAILQ_INSERT_HEAD(&sessions->all, session, link);
    if (!evtimer_pending(sessions->sweep, NULL))
        timer_start(sessions->sweep, SWEEP_MS);
    return session->client;
}
