#include "base/clock.h"
#include "base/mem.h"
#include "server/http/auth.h"
#include "server/http/sessions.h"
#include "tests/unit/check.h"

static void test_tickets_expire(struct sessions *sessions)
{
    char link[DIGEST_SIZE], session[DIGEST_SIZE];

    CHECK(ticket_issue(sessions, TICKET_LINK, "key", 1000, link) == 1000 + 15 * 60 * 1000);
    int64_t end = ticket_issue(sessions, TICKET_SESSION, "key", 0, session);
    CHECK(end == 12 * 3600 * 1000);
    CHECK_STR(ticket_key(sessions, TICKET_SESSION, session, end - 1), "key");
    CHECK(!ticket_key(sessions, TICKET_SESSION, session, end));
    CHECK(!ticket_key(sessions, TICKET_SESSION, link, 1000));
    for (int i = 0; i < MAX_TICKETS; i++)
        ticket_issue(sessions, TICKET_LINK, "key", 0, (char[DIGEST_SIZE]){0});
    CHECK(!ticket_key(sessions, TICKET_LINK, link, 1000));
    CHECK(ticket_key(sessions, TICKET_SESSION, session, 0));
}

static void test_a_session_ends_with_its_key(struct sessions *sessions)
{
    struct auth auth = {.sessions = sessions};
    struct caller caller;
    struct error err;
    char token[DIGEST_SIZE];

    auth_init(&auth, "first");
    ticket_issue(sessions, TICKET_SESSION, auth.admin_digest, clock_unix_ms(), token);
    scoped_free char *ours = xprintf("a=b; reprise_one=%s; c", token);
    scoped_free char *others =
        xprintf("reprise_one2=%s; xreprise_one=%s; reprise_one=", token, token);
    CHECK(auth_identify_cookie(&auth, ours, &caller, &err) == 0);
    CHECK_STR(caller.session, token);
    CHECK(auth_identify_cookie(&auth, others, &caller, &err) < 0);
    auth_init(&auth, "second");
    CHECK(auth_identify_cookie(&auth, ours, &caller, &err) < 0);
}

int main(void)
{
    struct sessions *sessions = sessions_new("one");

    test_tickets_expire(sessions);
    test_a_session_ends_with_its_key(sessions);
    sessions_free(sessions);
    return 0;
}
