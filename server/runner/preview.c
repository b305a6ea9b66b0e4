#include "server/runner/preview.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/mem.h"

#include <event2/event.h>
#include <string.h>
#include <sys/queue.h>

#define SCAN_CPU_SECONDS 5
#define SCAN_WALL_MS 30000
#define MAX_LOSSES 3
/* Requests go ahead of replies, or one pod's round trip would bound the steps of all runs. */
#define MAX_SENT 64
#define MAX_SENT_BYTES MIB

struct scan {
    STAILQ_ENTRY(scan) link;
    struct buf request;
    scan_done *done; /* NULL once cancelled. */
    scan_delayed *delayed;
    void *arg;
    bool suspect; /* A sandbox had it when it ended, so it is sent alone. */
};

struct scanner {
    struct sandbox_pool *pool;
    struct sandbox_spec spec;
    struct sandbox *sandbox;
    bool ready;
    int sent;   /* How many of the first `scans` the sandbox has. */
    int losses; /* Of its sandbox, since a scan last ended. */
    struct event *timeout;
    STAILQ_HEAD(, scan) scans;
};

static const struct sandbox_handlers handlers;

static void finish_first(struct scanner *scanner, struct json report, const char *failure)
{
    struct scan *scan = STAILQ_FIRST(&scanner->scans);

    STAILQ_REMOVE_HEAD(&scanner->scans, link);
    if (scanner->sent)
        scanner->sent--;
    scanner->losses = 0;
    evtimer_del(scanner->timeout);
    if (scan->done)
        scan->done(scan->arg, report, failure);
    buf_free(&scan->request);
    free(scan);
}

static void send_ahead(struct scanner *scanner)
{
    const struct scan *first = STAILQ_FIRST(&scanner->scans), *scan;
    size_t bytes = 0;
    int position = 0;

    STAILQ_FOREACH (scan, &scanner->scans, link) {
        bytes += scan->request.len;
        if (scan != first && (first->suspect || position == MAX_SENT || bytes > MAX_SENT_BYTES))
            return;
        if (position++ == scanner->sent) {
            sandbox_send(scanner->sandbox, json_of(&scan->request), NULL, 0);
            scanner->sent++;
        }
    }
}

static void proceed(struct scanner *scanner)
{
    struct timeval limit = clock_timeval(SCAN_WALL_MS);

    while (!scanner->sent && !STAILQ_EMPTY(&scanner->scans) && !STAILQ_FIRST(&scanner->scans)->done)
        finish_first(scanner, (struct json){0}, NULL);
    if (STAILQ_EMPTY(&scanner->scans))
        return;
    if (!scanner->sandbox)
        scanner->sandbox = sandbox_acquire(scanner->pool, &scanner->spec, &handlers, scanner);
    if (!scanner->ready)
        return;
    /* A scan's limits start when it becomes the first. */
    if (!evtimer_pending(scanner->timeout, NULL)) {
        evtimer_add(scanner->timeout, &limit);
        sandbox_limit_cpu(scanner->sandbox, SCAN_CPU_SECONDS);
    }
    send_ahead(scanner);
}

/* Fails the one scan that the sandbox had, or all that waited for it to start. If it had several,
 * the first may be blameless, with its reply still on the way. */
static void lose_sandbox(struct scanner *scanner, const char *why, bool fails_scans)
{
    scoped_free char *failure = xstrdup(why);
    int failing = scanner->sent == 1, position = 0;
    struct scan *scan;

    STAILQ_FOREACH (scan, &scanner->scans, link) {
        if (!scanner->ready)
            failing++;
        else if (position++ < scanner->sent)
            scan->suspect = true;
    }

    log_warn(NULL, "the sandbox that previews code has ended: %s", why);
    sandbox_release(scanner->sandbox);
    scanner->sandbox = NULL;
    scanner->ready = false;
    scanner->sent = 0;
    evtimer_del(scanner->timeout);
    for (; fails_scans && failing > 0 && !STAILQ_EMPTY(&scanner->scans); failing--)
        finish_first(scanner, (struct json){0}, failure);
    proceed(scanner);
}

static void on_ready(void *arg, struct json info)
{
    struct scanner *scanner = arg;

    scanner->ready = true;
    proceed(scanner);
}

static void on_frame(void *arg, struct json header, const char *body, size_t len)
{
    struct scanner *scanner = arg;

    if (!scanner->sent || !json_is(json_get(header, "type"), "scanned")) {
        lose_sandbox(scanner, "the worker broke the protocol", true);
        return;
    }
    finish_first(scanner, header, NULL);
    proceed(scanner);
}

static void on_closed(void *arg, const struct error *why)
{
    struct scanner *scanner = arg;
    bool try_again = strcmp(why->code, "sandbox_lost") == 0 && ++scanner->losses < MAX_LOSSES;

    lose_sandbox(scanner, why->message, !try_again);
}

static void on_delayed(void *arg, const char *cause)
{
    const struct scanner *scanner = arg;
    const struct scan *scan;

    STAILQ_FOREACH (scan, &scanner->scans, link)
        if (scan->done)
            scan->delayed(scan->arg, cause);
}

static void on_timeout(evutil_socket_t fd, short what, void *arg)
{
    lose_sandbox(arg, "reading the code took too long", true);
}

static const struct sandbox_handlers handlers = {on_ready, on_frame, on_closed, on_delayed};

struct scanner *scanner_new(struct event_base *base, struct sandbox_pool *pool,
                            const struct sandbox_spec *spec)
{
    struct scanner *scanner = xalloc(sizeof(*scanner));

    *scanner = (struct scanner){
        .pool = pool,
        .spec = *spec,
        .timeout = evtimer_new(base, on_timeout, scanner),
        .scans = STAILQ_HEAD_INITIALIZER(scanner->scans),
    };
    return scanner;
}

void scanner_free(struct scanner *scanner)
{
    if (!scanner)
        return;
    while (!STAILQ_EMPTY(&scanner->scans))
        finish_first(scanner, (struct json){0}, NULL);
    if (scanner->sandbox)
        sandbox_release(scanner->sandbox);
    event_free(scanner->timeout);
    free(scanner);
}

struct scan *scanner_submit(struct scanner *scanner, struct json request, scan_done *done,
                            scan_delayed *delayed, void *arg)
{
    struct scan *scan = xalloc(sizeof(*scan));

    *scan = (struct scan){.done = done, .delayed = delayed, .arg = arg};
    buf_add(&scan->request, request.text, request.len);
    STAILQ_INSERT_TAIL(&scanner->scans, scan, link);
    proceed(scanner);
    return scan;
}

void scan_cancel(struct scan *scan)
{
    scan->done = NULL;
}
