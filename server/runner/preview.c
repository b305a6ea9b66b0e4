#include "server/runner/preview.h"

#include "base/clock.h"
#include "base/fair_queue.h"
#include "base/log.h"
#include "base/mem.h"

#include <event2/event.h>
#include <limits.h>
#include <string.h>
#include <sys/queue.h>

#define PREVIEW_CPU_SECONDS 5
#define PREVIEW_WALL_MS 30000
#define MAX_LOSSES 3
/* Requests go ahead of replies, or one pod's round trip would bound the steps of all runs. */
#define MAX_TAKEN 64
/* What has been taken keeps its order, so it is little more than one large request. */
#define MAX_TAKEN_BYTES (16 * KIB)
#define RETRY_MS 500

struct preview {
    STAILQ_ENTRY(preview) link;
    LIST_ENTRY(preview) all_link;
    char *project;
    struct buf request;
    preview_done *done; /* NULL once cancelled. */
    preview_delayed *delayed;
    void *arg;
    bool suspect; /* A sandbox had it when it ended, so it is sent alone. */
};

struct previewer {
    struct sandbox_pool *pool;
    struct sandbox_spec spec;
    struct sandbox *sandbox;
    bool ready;
    int sent;   /* How many of the first `previews` the sandbox has. */
    int losses; /* Of its sandbox, since a preview last ended. */
    struct event *timeout;
    LIST_HEAD(, preview) all;
    struct fair_queue *waiting;
    STAILQ_HEAD(, preview) previews; /* Taken from those, in the order that they are answered. */
    int taken;
    size_t taken_bytes;
};

static const struct sandbox_handlers handlers;

static void finish_first(struct previewer *previewer, struct json report, const char *failure)
{
    struct preview *preview = STAILQ_FIRST(&previewer->previews);

    STAILQ_REMOVE_HEAD(&previewer->previews, link);
    LIST_REMOVE(preview, all_link);
    fair_queue_finish(previewer->waiting, preview->project);
    previewer->taken--;
    previewer->taken_bytes -= preview->request.len;
    if (previewer->sent)
        previewer->sent--;
    previewer->losses = 0;
    evtimer_del(previewer->timeout);
    if (preview->done)
        preview->done(preview->arg, report, failure);
    buf_free(&preview->request);
    free(preview->project);
    free(preview);
}

/* Returns whether there is a first preview. */
static bool take_more(struct previewer *previewer)
{
    struct preview *preview;

    while (previewer->taken < MAX_TAKEN && previewer->taken_bytes < MAX_TAKEN_BYTES &&
           (preview = fair_queue_take(previewer->waiting))) {
        STAILQ_INSERT_TAIL(&previewer->previews, preview, link);
        previewer->taken++;
        previewer->taken_bytes += preview->request.len;
    }
    return previewer->taken > 0;
}

static void send_ahead(struct previewer *previewer)
{
    const struct preview *first = STAILQ_FIRST(&previewer->previews), *preview;
    int position = 0;

    STAILQ_FOREACH (preview, &previewer->previews, link) {
        if (preview != first && first->suspect)
            return;
        if (position++ == previewer->sent) {
            sandbox_send(previewer->sandbox, json_of(&preview->request), NULL, 0);
            previewer->sent++;
        }
    }
}

static void proceed(struct previewer *previewer)
{
    struct timeval limit = clock_timeval(PREVIEW_WALL_MS);

    while (take_more(previewer) && !previewer->sent && !STAILQ_FIRST(&previewer->previews)->done)
        finish_first(previewer, (struct json){0}, NULL);
    if (!previewer->taken || (!previewer->sandbox && evtimer_pending(previewer->timeout, NULL)))
        return;
    if (!previewer->sandbox)
        previewer->sandbox =
            sandbox_acquire(previewer->pool, &previewer->spec, &handlers, previewer);
    if (!previewer->ready)
        return;
    /* A preview's limits start when it becomes the first. */
    if (!evtimer_pending(previewer->timeout, NULL)) {
        evtimer_add(previewer->timeout, &limit);
        sandbox_limit_cpu(previewer->sandbox, PREVIEW_CPU_SECONDS);
    }
    send_ahead(previewer);
}

/* Fails the one preview that the sandbox had, or all that waited for it to start. If it had
 * several, the first may be blameless, with its reply still on the way. */
static void lose_sandbox(struct previewer *previewer, const char *why, bool fails_previews)
{
    scoped_free char *failure = xstrdup(why);
    int failing = previewer->ready ? previewer->sent == 1 : INT_MAX, position = 0;
    struct preview *preview;

    STAILQ_FOREACH (preview, &previewer->previews, link)
        preview->suspect |= position++ < previewer->sent;
    log_warn(NULL, "the sandbox that previews code has ended: %s", why);
    sandbox_release(previewer->sandbox);
    previewer->sandbox = NULL;
    previewer->ready = false;
    previewer->sent = 0;
    evtimer_del(previewer->timeout);
    for (; fails_previews && failing > 0 && take_more(previewer); failing--)
        finish_first(previewer, (struct json){0}, failure);
    proceed(previewer);
}

static void on_ready(void *arg, struct json info)
{
    struct previewer *previewer = arg;

    previewer->ready = true;
    proceed(previewer);
}

static void on_frame(void *arg, struct json header, const char *body, size_t len)
{
    struct previewer *previewer = arg;

    if (!previewer->sent || !json_is(json_get(header, "type"), "scanned")) {
        lose_sandbox(previewer, "the worker broke the protocol", true);
        return;
    }
    finish_first(previewer, header, NULL);
    proceed(previewer);
}

static void on_delayed(void *arg, const char *cause)
{
    const struct previewer *previewer = arg;
    const struct preview *preview;

    LIST_FOREACH (preview, &previewer->all, all_link)
        if (preview->done)
            preview->delayed(preview->arg, cause);
}

static void on_closed(void *arg, const struct error *why)
{
    struct previewer *previewer = arg;
    struct timeval pause = clock_timeval(RETRY_MS);

    if (why->kind == ERR_EXHAUSTED && !previewer->ready) {
        on_delayed(previewer, why->message);
        sandbox_release(previewer->sandbox);
        previewer->sandbox = NULL;
        evtimer_add(previewer->timeout, &pause);
        return;
    }
    bool try_again = strcmp(why->code, "sandbox_lost") == 0 && ++previewer->losses < MAX_LOSSES;
    lose_sandbox(previewer, why->message, !try_again);
}

static void on_timeout(evutil_socket_t fd, short what, void *arg)
{
    struct previewer *previewer = arg;

    if (previewer->sandbox)
        lose_sandbox(previewer, "reading the code took too long", true);
    else
        proceed(previewer);
}

static const struct sandbox_handlers handlers = {on_ready, on_frame, on_closed, on_delayed};

struct previewer *previewer_new(struct event_base *base, struct sandbox_pool *pool,
                                const struct sandbox_spec *spec)
{
    struct previewer *previewer = xalloc(sizeof(*previewer));

    *previewer = (struct previewer){
        .pool = pool,
        .spec = *spec,
        .timeout = evtimer_new(base, on_timeout, previewer),
        .waiting = fair_queue_new(INT_MAX),
        .previews = STAILQ_HEAD_INITIALIZER(previewer->previews),
    };
    return previewer;
}

void previewer_free(struct previewer *previewer)
{
    if (!previewer)
        return;
    while (take_more(previewer))
        finish_first(previewer, (struct json){0}, NULL);
    fair_queue_free(previewer->waiting);
    if (previewer->sandbox)
        sandbox_release(previewer->sandbox);
    event_free(previewer->timeout);
    free(previewer);
}

struct preview *previewer_submit(struct previewer *previewer, const char *project,
                                 struct json request, preview_done *done, preview_delayed *delayed,
                                 void *arg)
{
    struct preview *preview = xalloc(sizeof(*preview));

    *preview =
        (struct preview){.project = xstrdup(project), .done = done, .delayed = delayed, .arg = arg};
    buf_add(&preview->request, request.text, request.len);
    LIST_INSERT_HEAD(&previewer->all, preview, all_link);
    fair_queue_push(previewer->waiting, project, preview);
    proceed(previewer);
    return preview;
}

void preview_cancel(struct preview *preview)
{
    preview->done = NULL;
}
