#include "server/views/listing.h"

#include "base/json/write.h"
#include "server/views/page.h"
#include "server/views/render.h"
#include "storage/tables/outlines.h"
#include "storage/tables/runs.h"
#include "storage/tables/steps.h"

#include <limits.h>
#include <string.h>

#define DEFAULT_EVENTS 1000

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

static int add_event(void *arg, const struct stored_event *event, size_t size, struct error *err)
{
    struct list_page *page = arg;
    /* The seed foretells every token that the run's code draws from `secrets`. */
    bool withheld = event_type_of(event->type) == EVENT_RUN_SEEDED;

    if (!page_takes(page, PAGE_BYTES))
        return 1;
    json_open(page->out, NULL, '{');
    json_put_int(page->out, "seq", event->seq);
    json_put_str(page->out, "type", event->type);
    json_put_time(page->out, "at", event->at);
    json_put_str(page->out, "hash", event->hash);
    json_put(page->out, "data",
             withheld ? JSON_LITERAL("{}") : (struct json){event->data, event->data_len});
    json_close(page->out, '}');
    page_reached(page, event->seq);
    page->bytes_elsewhere += size - event->data_len;
    return size != event->data_len || page->out->len >= EXPANSION_PIECE / 2;
}

int listing_add_events(struct db *db, const char *run, struct list_page *page, struct error *err)
{
    struct run_brief brief;

    /* Or a run that was deleted meanwhile would seem to have come to its end. */
    if (runs_brief(db, run, &brief, err) < 0)
        return -1;
    int stopped = outlines_read(db, run, strtol(page->last, NULL, 10), false, add_event, page, err);
    return stopped < 0 ? -1 : stopped && !page->more;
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
