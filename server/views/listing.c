#include "server/views/listing.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/journal/turns.h"
#include "server/views/page.h"
#include "server/views/render.h"
#include "storage/index/outlines.h"
#include "storage/index/steps.h"
#include "storage/index/turns.h"
#include "storage/tables/runs.h"

#include <limits.h>
#include <string.h>

#define DEFAULT_EVENTS 1000
/* A run's earlier turns are listed after these: run.created and run.seeded. */
#define OPENING_EVENTS 2

struct listing {
    enum listing_kind kind;
    char *run;
    struct list_page page; /* Without `out` for one step. */
    struct expansion out;
    bool started, ended;
    int number, count;   /* The last step or call that was begun, and how many there are. */
    int call, last_call; /* Likewise, within that step. */
    struct buf step_end; /* What follows its calls. */
};

struct listing *listing_new(enum listing_kind kind, const struct view_query *query,
                            struct error *err)
{
    int after = 0;

    if (page_read_number(query->cursor, &after, err) < 0)
        return NULL;
    struct listing *listing = xnew(struct listing, kind, xstrdup(query->run), .number = after);
    listing->page =
        page_begin(&listing->out.text, query, kind == LIST_EVENTS ? DEFAULT_EVENTS : INT_MAX);
    page_reached(&listing->page, after);
    return listing;
}

struct listing *listing_of_step(const char *run, int number)
{
    return xnew(struct listing, LIST_STEPS, xstrdup(run), .started = true, .number = number - 1,
                .count = number);
}

void listing_free(void *arg)
{
    struct listing *listing = arg;

    expansion_free(&listing->out);
    buf_free(&listing->step_end);
    free(listing->run);
    free(listing);
}

/* Events that follow one another both in a journal and in the list. */
struct stretch {
    struct list_page *page;
    struct turn turn;
    int64_t shift;   /* From an event's number in the one to that in the other. */
    int64_t last;    /* In the list. */
    bool is_stopped; /* Before its end, or by an event that fills a piece. */
};

static void put_event_data(const struct stretch *stretch, const struct stored_event *event)
{
    struct json data = {event->data, event->data_len};
    struct buf *out = stretch->page->out;

    /* The seed foretells every token that the run's code draws from `secrets`. */
    if (event_type_of(event->type) == EVENT_RUN_SEEDED) {
        json_put(out, "data", JSON_LITERAL("{}"));
    } else if (*stretch->turn.next) {
        json_open(out, "data", '{');
        json_put_str(out, "source", "journal");
        json_put_members(out, data, FIELDS("source"));
        json_close(out, '}');
    } else {
        json_put(out, "data", data);
    }
}

static int add_event(void *arg, const struct stored_event *event, size_t size, struct error *err)
{
    struct stretch *stretch = arg;
    struct list_page *page = stretch->page;
    int64_t number = event->seq + stretch->shift;

    stretch->is_stopped = !page_takes(page, PAGE_BYTES);
    if (stretch->is_stopped)
        return 1;
    json_open(page->out, NULL, '{');
    json_put_int(page->out, "seq", number);
    json_put_str(page->out, "type", event->type);
    json_put_time(page->out, "at", event->at);
    json_put_str(page->out, "hash", event->hash);
    if (stretch->shift || *stretch->turn.next) {
        json_open(page->out, "stored", '{');
        json_put_str(page->out, "run", event->run);
        json_put_int(page->out, "seq", event->seq);
        json_close(page->out, '}');
    }
    put_event_data(stretch, event);
    json_close(page->out, '}');
    page_reached(page, number);
    page->bytes_elsewhere += size - event->data_len;
    stretch->is_stopped = size != event->data_len || page->out->len >= EXPANSION_PIECE / 2;
    return stretch->is_stopped || number >= stretch->last;
}

/* Adds from the stretch after the page's last event. Returns what the last add_event() did. */
static int add_stretch(struct db *db, const char *run, int64_t earlier_events,
                       struct stretch *stretch, struct error *err)
{
    int64_t after = strtol(stretch->page->last, NULL, 10);
    struct event_range range;

    if (after < OPENING_EVENTS || after >= OPENING_EVENTS + earlier_events) {
        stretch->shift = after < OPENING_EVENTS ? 0 : earlier_events;
        stretch->last = after < OPENING_EVENTS && earlier_events ? OPENING_EVENTS : INT64_MAX;
        return outlines_read(db, run, after - stretch->shift, false, add_event, stretch, err);
    }
    if (turns_find_events(db, run, after + 1 - OPENING_EVENTS, &stretch->turn, &range, err) < 0)
        return -1;
    stretch->shift = after + 1 - range.seq;
    stretch->last = after + range.count;
    int found = outlines_read(db, stretch->turn.run, range.seq - 1, true, add_event, stretch, err);
    if (found == 0)
        event_damaged(stretch->turn.run, range.seq, "or one after it is missing", err);
    return found > 0 ? 1 : turn_damaged(run, err);
}

int listing_add_events(struct db *db, const char *run, struct list_page *page, struct error *err)
{
    struct earlier_turns earlier;
    struct run_brief brief;

    /* Or a run that was deleted meanwhile would seem to have come to its end. */
    if (runs_brief(db, run, &brief, err) < 0 || turns_get(db, run, &earlier, err) < 0)
        return -1;
    for (;;) {
        struct stretch stretch = {page};
        int stopped = add_stretch(db, run, earlier.events, &stretch, err);
        if (stopped <= 0 || stretch.is_stopped)
            return stopped < 0 ? -1 : stopped && !page->more;
    }
}

static int add_call(struct db *db, struct listing *listing, int number, struct error *err)
{
    scoped_part struct run_part part = {0};

    if (steps_read_call(db, listing->run, number, &part, err) < 0)
        return -1;
    render_call(&listing->out.text, &part.call);
    return 1;
}

static int put_artifact(void *out, const struct artifact *artifact, struct error *err)
{
    render_artifact(out, artifact);
    return 0;
}

static int begin_step(struct db *db, struct listing *listing, struct error *err)
{
    scoped_part struct run_part part = {0};
    scoped_buf struct buf artifacts = {0};
    const struct step *step = &part.step;

    json_open(&artifacts, NULL, '[');
    if (steps_read(db, listing->run, listing->number, &part, err) < 0 ||
        steps_read_used(db, listing->run, &part, err) < 0 ||
        artifacts_of_step(db, listing->run, step, put_artifact, &artifacts, err) < 0)
        return -1;
    json_close(&artifacts, ']');
    render_step_start(&listing->out.text, step, part.used, part.used_count);
    render_step_end(&listing->step_end, step,
                    listing->page.out ? json_of(&artifacts) : step->artifacts);
    listing->call = step->first_call;
    listing->last_call = step->first_call + step->call_count;
    return 1;
}

/* Adds some more of the items. Returns 0 once they are all there; or -1. */
static int add_part(struct db *db, struct listing *listing, struct error *err)
{
    if (listing->kind == LIST_EVENTS)
        return listing_add_events(db, listing->run, &listing->page, err);
    if (listing->call < listing->last_call)
        return add_call(db, listing, ++listing->call, err);
    buf_add(&listing->out.text, listing->step_end.data, listing->step_end.len);
    buf_free(&listing->step_end);
    if (listing->number >= listing->count ||
        (listing->page.out && !page_takes(&listing->page, SIZE_MAX)))
        return 0;
    page_reached(&listing->page, ++listing->number);
    return listing->kind == LIST_CALLS ? add_call(db, listing, listing->number, err)
                                       : begin_step(db, listing, err);
}

static int start(struct db *db, struct listing *listing, struct error *err)
{
    struct run_size size = {0};

    listing->started = true;
    if (listing->kind != LIST_EVENTS && steps_open(db, listing->run, &size, err) < 0)
        return -1;
    listing->count = listing->kind == LIST_STEPS ? size.steps : size.calls;
    return 0;
}

int listing_read(struct db *db, void *arg, struct buf *piece, struct error *err)
{
    struct listing *listing = arg;
    struct buf *text = &listing->out.text;

    if (!listing->started && start(db, listing, err) < 0)
        return -1;
    for (;;) {
        size_t held = text->len;
        int status = expansion_read(db, listing->run, &listing->out, piece, err);
        listing->page.bytes_elsewhere += held - text->len;
        if (status != 0 || listing->ended)
            return status;
        status = add_part(db, listing, err);
        if (status < 0)
            return -1;
        listing->ended = status == 0;
        if (listing->ended && listing->page.out) {
            page_end(&listing->page);
            buf_putc(text, '\n');
        }
    }
}
