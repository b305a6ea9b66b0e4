#include "server/engine/scanner.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/mem.h"

#include <event2/event.h>
#include <sys/queue.h>

#define SCAN_CPU_SECONDS 5
#define SCAN_WALL_MS 30000

struct scan {
    STAILQ_ENTRY(scan) link;
    struct buf request;
    scan_done *done; /* NULL once cancelled. */
    void *arg;
};

struct scanner {
    struct sandbox_pool *pool;
    struct sandbox_spec spec;
    struct sandbox *sandbox;
    bool ready;
    bool busy; /* With the first of `scans`. */
    struct event *timeout;
    STAILQ_HEAD(, scan) scans;
};

static const struct sandbox_handlers handlers;

static void finish_first(struct scanner *scanner, struct json report, const char *failure)
{
    struct scan *scan = STAILQ_FIRST(&scanner->scans);

    STAILQ_REMOVE_HEAD(&scanner->scans, link);
    scanner->busy = false;
    evtimer_del(scanner->timeout);
    if (scan->done)
        scan->done(scan->arg, report, failure);
    buf_free(&scan->request);
    free(scan);
}

static void proceed(struct scanner *scanner)
{
    struct timeval limit = clock_timeval(SCAN_WALL_MS);

    while (!scanner->busy && !STAILQ_EMPTY(&scanner->scans) && !STAILQ_FIRST(&scanner->scans)->done)
        finish_first(scanner, (struct json){0}, NULL);
    if (scanner->busy || STAILQ_EMPTY(&scanner->scans))
        return;
    if (!scanner->sandbox)
        scanner->sandbox = sandbox_acquire(scanner->pool, &scanner->spec, &handlers, scanner);
    if (!scanner->ready)
        return;
    scanner->busy = true;
    evtimer_add(scanner->timeout, &limit);
    sandbox_limit_cpu(scanner->sandbox, SCAN_CPU_SECONDS);
    sandbox_send(scanner->sandbox, json_of(&STAILQ_FIRST(&scanner->scans)->request), NULL, 0);
}

static void lose_sandbox(struct scanner *scanner, const char *why)
{
    bool blame_first = scanner->busy || !scanner->ready;
    scoped_free char *failure = xstrdup(why);

    log_warn(NULL, "the sandbox that previews code has ended: %s", why);
    sandbox_release(scanner->sandbox);
    scanner->sandbox = NULL;
    scanner->ready = false;
    if (blame_first && !STAILQ_EMPTY(&scanner->scans))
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

    if (!scanner->busy || !json_is(json_get(header, "type"), "scanned")) {
        lose_sandbox(scanner, "the worker broke the protocol");
        return;
    }
    finish_first(scanner, header, NULL);
    proceed(scanner);
}

static void on_closed(void *arg, const struct error *why)
{
    lose_sandbox(arg, why->message);
}

static void on_timeout(evutil_socket_t fd, short what, void *arg)
{
    lose_sandbox(arg, "reading the code took too long");
}

static const struct sandbox_handlers handlers = {on_ready, on_frame, on_closed};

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
                            void *arg)
{
    struct scan *scan = xalloc(sizeof(*scan));

    *scan = (struct scan){.done = done, .arg = arg};
    buf_add(&scan->request, request.text, request.len);
    STAILQ_INSERT_TAIL(&scanner->scans, scan, link);
    proceed(scanner);
    return scan;
}

void scan_cancel(struct scan *scan)
{
    scan->done = NULL;
}
