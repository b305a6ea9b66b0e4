#include "api/events.h"

#include "base/clock.h"
#include "base/mem.h"
#include "server/http/stream.h"
#include "server/runner/live.h"
#include "server/runner/runner.h"
#include "server/views/listing.h"
#include "server/views/page.h"
#include "storage/index/outlines.h"
#include "storage/store.h"

#include <inttypes.h>
#include <limits.h>
#include <string.h>
#include <sys/queue.h>

#define MAX_HELD_BYTES (4 * MIB)
/* Less than a heartbeat. A run can end with no commit, if its journal is damaged. */
#define LOOK_AGAIN_MS 10000

/* A live event that waits for the journal events before it. */
struct held {
    STAILQ_ENTRY(held) link;
    const char *type;
    int64_t after;
    size_t len;
    char data[];
};

struct follower {
    struct api *api;
    struct request *request; /* Until the stream takes it. */
    struct stream *stream;
    char *run;
    char project[NAME_SIZE];
    struct runner_watch *watch;
    struct live_listener *listener;
    STAILQ_HEAD(, held) held;
    size_t held_bytes;
    int64_t sent; /* The number of the last journal event that the client has, or will get. */
    int64_t read_at;
    bool stale, is_behind, reading, closed;
    bool in_large; /* Part of a large event has yet to be sent. */

    /* The reading job's own, until it ends. */
    struct buf page, state;
    struct expansion large;
    bool more; /* Of the large event. */
};

bool events_wanted(const struct request *request)
{
    const char *accept = request_header(request, "Accept");

    return accept && strcasestr(accept, "text/event-stream");
}

/* The stream has gone. What a read still uses is freed by a second call, when that ends. */
static void follower_close(void *arg)
{
    struct follower *follower = arg;

    runner_unwatch(follower->watch);
    live_unlisten(follower->listener);
    follower->watch = NULL;
    follower->listener = NULL;
    follower->closed = true;
    if (follower->reading)
        return;
    for (struct held *held = STAILQ_FIRST(&follower->held), *next; held; held = next) {
        next = STAILQ_NEXT(held, link);
        free(held);
    }
    buf_free(&follower->page);
    buf_free(&follower->state);
    expansion_free(&follower->large);
    free(follower->run);
    free(follower);
}

static void fail(struct follower *follower, const struct error *err)
{
    if (follower->stream)
        stream_cut(follower->stream);
    else
        request_fail(follower->request, err);
    follower_close(follower);
}

static void send_held(struct follower *follower)
{
    struct held *held;

    while (!follower->in_large && (held = STAILQ_FIRST(&follower->held)) &&
           held->after <= follower->sent) {
        STAILQ_REMOVE_HEAD(&follower->held, link);
        follower->held_bytes -= sizeof(*held) + held->len;
        stream_send(follower->stream, 0, held->type, held->data, held->len);
        free(held);
    }
}

static void on_live(void *arg, const struct live_event *event)
{
    struct follower *follower = arg;
    struct held *held = xalloc(sizeof(*held) + event->data.len);
    struct error err;

    *held = (struct held){.type = event->type, .after = event->after, .len = event->data.len};
    memcpy(held->data, event->data.text, held->len);
    STAILQ_INSERT_TAIL(&follower->held, held, link);
    follower->held_bytes += sizeof(*held) + held->len;
    if (follower->stream)
        send_held(follower);
    if (follower->held_bytes > MAX_HELD_BYTES) {
        error_set(&err, ERR_UNAVAILABLE, "stream_behind", "the stream fell behind the run");
        fail(follower, &err);
    }
}

static int read_page(struct db *db, void *arg, struct error *err)
{
    struct follower *follower = arg;
    const struct view_query query = {.run = follower->run};
    struct list_page page = page_begin(&follower->page, &query, INT_MAX);

    page_reached(&page, follower->sent);
    int more = listing_add_events(db, follower->run, &page, err);
    page_end(&page);
    return more ? more : view_run(db, &query, &follower->state, err);
}

static int read_large(struct db *db, void *arg, struct error *err)
{
    struct follower *follower = arg;
    struct buf *piece = &follower->page;
    int more = expansion_read(db, follower->run, &follower->large, piece, err);

    /* It can only be white space in an imported event, and would end the line. */
    for (char *at = piece->data; at && (at = strchr(at, '\r'));)
        *at = ' ';
    follower->more = more > 0;
    return more;
}

/* Only the last can be large. */
static void send_page(struct follower *follower, struct json events)
{
    struct large_value value;
    char type[64];

    send_held(follower);
    json_each (event, events) {
        follower->sent = json_int(json_get(event, "seq"), 0);
        json_copy(json_get(event, "type"), type, sizeof(type));
        type[strcspn(type, "\r\n")] = '\0';
        follower->in_large = outline_find(event, &value);
        if (follower->in_large)
            buf_printf(&follower->large.text, "id: %" PRId64 "\nevent: %s\ndata: %.*s\n\n",
                       follower->sent, type, (int)event.len, event.text);
        else
            stream_send(follower->stream, follower->sent, type, event.text, event.len);
        send_held(follower);
    }
}

static bool has_ended(struct json run)
{
    struct json status = json_get(run, "status");

    return json_is(status, "succeeded") || json_is(status, "failed") ||
           json_is(status, "cancelled");
}

static void read_if_due(void *arg);

/* Returns false, having closed the follower, if the client wants no more. */
static bool open_stream(struct follower *follower)
{
    static const struct stream_handlers handlers = {read_if_due, follower_close};

    follower->stream = stream_start(follower->api->base, follower->request, &handlers, follower);
    follower->request = NULL;
    if (follower->stream)
        return true;
    follower_close(follower);
    return false;
}

static void on_page(void *arg, const struct error *err)
{
    struct follower *follower = arg;

    follower->reading = false;
    if (follower->closed) {
        follower_close(follower);
        return;
    }
    if (err) {
        fail(follower, err);
        return;
    }
    if (!follower->stream && !open_stream(follower))
        return;
    struct json run = json_of(&follower->state);
    if (follower->in_large) {
        stream_send_part(follower->stream, &follower->page, follower->more);
        follower->in_large = follower->more;
        send_held(follower);
    } else {
        send_page(follower, json_get(json_of(&follower->page), "data"));
    }
    if (has_ended(run)) {
        stream_send(follower->stream, 0, "end", run.text, run.len);
        stream_end(follower->stream);
        follower_close(follower);
        return;
    }
    follower->is_behind = !run.text;
    follower->stale |= follower->is_behind;
    buf_free(&follower->page);
    buf_free(&follower->state);
    read_if_due(follower);
}

static void start_read(struct follower *follower)
{
    store_read_function *queue = follower->is_behind ? store_read_piece : store_read;

    follower->stale = false;
    follower->reading = true;
    follower->read_at = clock_monotonic_ms();
    queue(follower->api->store, follower->project, follower->in_large ? read_large : read_page,
          on_page, follower);
}

/* Only for a client that has taken all so far. */
static void read_if_due(void *arg)
{
    struct follower *follower = arg;

    if (!follower->reading && !stream_busy(follower->stream) &&
        (follower->stale || clock_monotonic_ms() - follower->read_at >= LOOK_AGAIN_MS))
        start_read(follower);
}

static void on_commit(void *arg, bool settled)
{
    struct follower *follower = arg;

    follower->stale = true;
    read_if_due(follower);
}

static int read_position(const struct request *request, int64_t *after, struct error *err)
{
    const char *header = request_header(request, "Last-Event-ID");
    bool resumes = header && *header;
    const char *text = resumes ? header : query_get(&request->query, "cursor");

    if (!text)
        return 0;
    if (!*text || strlen(text) > 9 || text[strspn(text, "0123456789")])
        return error_field(err, resumes ? "invalid_header" : "invalid_parameter", NULL,
                           resumes ? "Last-Event-ID" : "cursor", "expected an event's number");
    *after = strtol(text, NULL, 10);
    return 0;
}

int events_stream(struct request *request, void *context, struct error *err)
{
    struct api *api = context;
    const char *run = query_get(&request->segments, "id");
    int64_t after = 0;

    if (read_position(request, &after, err) < 0)
        return -1;
    struct follower *follower = xalloc(sizeof(*follower));
    *follower = (struct follower){.api = api,
                                  .request = request,
                                  .run = xstrdup(run),
                                  .watch = runner_watch(api->runner, run, on_commit, follower),
                                  .listener = live_listen(api->live, run, on_live, follower),
                                  .held = STAILQ_HEAD_INITIALIZER(follower->held),
                                  .sent = after};
    memcpy(follower->project, request->caller.project, NAME_SIZE);
    start_read(follower);
    return 0;
}
