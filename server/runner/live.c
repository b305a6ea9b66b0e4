#include "server/runner/live.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/journal/record.h"

#include <sys/queue.h>

static const char *const stream_names[] = {"stdout", "stderr", NULL};

/* A run that has listeners. */
struct audience {
    struct live *live;
    char *run;
    LIST_HEAD(, live_listener) listeners;
    struct buf unsent[2]; /* Of each stream, a character that a frame ended in the middle of. */
    int step;             /* Which those came from. */
};

struct live_listener {
    LIST_ENTRY(live_listener) link;
    struct audience *audience;
    live_handler *handler;
    void *arg;
};

struct live {
    struct map audiences;
};

struct live *live_new(void)
{
    return xalloc(sizeof(struct live));
}

void live_free(struct live *live)
{
    free(live);
}

struct live_listener *live_listen(struct live *live, const char *run, live_handler *handler,
                                  void *arg)
{
    struct live_listener *listener = xalloc(sizeof(*listener));
    struct audience *audience = map_get(&live->audiences, run);

    if (!audience) {
        audience = xalloc(sizeof(*audience));
        *audience = (struct audience){.live = live, .run = xstrdup(run)};
        map_put(&live->audiences, run, audience);
    }
    *listener = (struct live_listener){.audience = audience, .handler = handler, .arg = arg};
    LIST_INSERT_HEAD(&audience->listeners, listener, link);
    return listener;
}

static void forget_unsent(struct audience *audience)
{
    for (size_t i = 0; i < countof(audience->unsent); i++)
        buf_free(&audience->unsent[i]);
}

void live_unlisten(struct live_listener *listener)
{
    if (!listener)
        return;
    struct audience *audience = listener->audience;
    LIST_REMOVE(listener, link);
    free(listener);
    if (!LIST_EMPTY(&audience->listeners))
        return;
    map_remove(&audience->live->audiences, audience->run);
    forget_unsent(audience);
    free(audience->run);
    free(audience);
}

bool live_has_listeners(const struct live *live, const char *run)
{
    return map_get(&live->audiences, run) != NULL;
}

/* May free the audience. */
static void announce(struct audience *audience, const struct record *record, const char *type,
                     const struct buf *data)
{
    const struct live_event event = {type, json_of(data),
                                     record->earlier.events + record->event_count};

    for (struct live_listener *at = LIST_FIRST(&audience->listeners), *next; at; at = next) {
        next = LIST_NEXT(at, link);
        at->handler(at->arg, &event);
    }
}

void live_token(struct live *live, const struct record *record, int step, const char *text,
                size_t len)
{
    struct audience *audience = map_get(&live->audiences, record->id);
    scoped_buf struct buf data = {0};

    if (!audience)
        return;
    json_open(&data, NULL, '{');
    json_put_int(&data, "step", step);
    if (text)
        json_put_text(&data, "text", text, len);
    json_close(&data, '}');
    announce(audience, record, text ? "live.token" : "live.retry", &data);
}

/* The length without a last character that more bytes could complete. */
static size_t whole_length(const struct buf *text)
{
    uint32_t character;

    for (size_t back = 1; back <= 3 && back <= text->len; back++) {
        const char *start = text->data + text->len - back;
        if ((unsigned char)*start >= 0xC0)
            return utf8_decode(start, back, &character) ? text->len : text->len - back;
    }
    return text->len;
}

void live_frame(struct live *live, const struct record *record, int step, struct json header,
                const char *body, size_t len)
{
    struct audience *audience = map_get(&live->audiences, record->id);
    scoped_buf struct buf data = {0};

    if (!audience || !json_is(json_get(header, "type"), "output"))
        return;
    int stream = choice_index(json_get(header, "stream"), stream_names);
    int64_t skipped = json_int(json_get(header, "skipped"), 0);
    if (stream < 0)
        return;
    if (audience->step != step)
        forget_unsent(audience);
    audience->step = step;
    struct buf *text = &audience->unsent[stream];
    buf_add(text, body, len);
    size_t whole = whole_length(text);
    if (!whole && skipped <= 0)
        return;
    json_open(&data, NULL, '{');
    json_put_int(&data, "step", step);
    json_put_str(&data, "stream", stream_names[stream]);
    if (skipped > 0)
        json_put_int(&data, "skipped", skipped);
    json_put_text(&data, "text", buf_str(text), whole);
    json_close(&data, '}');
    buf_drop(text, whole);
    announce(audience, record, "live.output", &data);
}
