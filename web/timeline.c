/* Where a run's time went. Each gap between two events is put down to one activity. */
#include "base/clock.h"
#include "storage/tables/journal.h"
#include "web/pages.h"
#include "web/show.h"

/* Each is drawn as the activity that took most of it, so the picture's size is bounded. */
#define COLUMNS 500
/* With more, it is drawn only for a page that verifies the journal, and so reads it anyway. */
#define MAX_EVENTS 10000

enum activity {
    ON_MODEL,
    ON_CODE,
    ON_CALLS,
    ON_WAITS,
    ON_OTHER,
    ACTIVITIES,
};

static const struct {
    const char *class;
    const char *label;
} activities[ACTIVITIES] = {
    {"model", "Model"},
    {"code", "Code"},
    {"calls", "Calls"},
    {"person", "Waiting"},
    {"other", "Queue and start-up"},
};

struct state {
    bool waiting, running, in_step;
    int calls;
};

struct spending {
    struct state state;
    bool has_model;
    int64_t start, reached_ms, total_ms;
    int64_t ms[ACTIVITIES];
    double columns[COLUMNS][ACTIVITIES];
};

static void follow(struct state *state, enum event_type type)
{
    if (type == EVENT_RUN_WAITING || type == EVENT_RUN_DECIDED)
        state->waiting = type == EVENT_RUN_WAITING;
    if (type == EVENT_RUN_STARTED || type == EVENT_RUN_SUSPENDED || type == EVENT_RUN_WAITING)
        state->running = type == EVENT_RUN_STARTED;
    if (type == EVENT_STEP_STARTED || type == EVENT_STEP_FINISHED) {
        state->in_step = type == EVENT_STEP_STARTED;
        state->calls = 0;
    }
    state->calls += (type == EVENT_CALL_REQUESTED) - (type == EVENT_CALL_FINISHED && state->calls);
}

/* `next` ends the gap, and is NULL for the present. */
static enum activity activity_of(const struct state *state, const struct journal_event *next,
                                 bool has_model)
{
    if (state->waiting)
        return ON_WAITS;
    if (!state->running ||
        (next && (next->type == EVENT_SANDBOX_DELAYED || next->type == EVENT_SANDBOX_STARTED ||
                  next->type == EVENT_RUN_STARTED)))
        return ON_OTHER;
    if (state->in_step)
        return state->calls ? ON_CALLS : ON_CODE;
    if (next && (next->type == EVENT_MODEL_REPLIED || next->type == EVENT_MODEL_DISCARDED))
        return ON_MODEL;
    return has_model && (!next || next->type == EVENT_RUN_STOPPING) ? ON_MODEL : ON_OTHER;
}

/* Accounts for the time up to the event. */
static void spend(struct spending *spending, const struct journal_event *next)
{
    enum activity activity = activity_of(&spending->state, next, spending->has_model);
    int64_t from = spending->reached_ms, total = spending->total_ms;
    /* The clock may have been set back. */
    int64_t to = next && next->at < spending->start + total ? next->at - spending->start : total;
    double left = (double)from * COLUMNS / (double)total,
           right = (double)to * COLUMNS / (double)total;

    if (to <= from)
        return;
    spending->reached_ms = to;
    spending->ms[activity] += to - from;
    for (int i = (int)left; i < COLUMNS && i < right; i++)
        spending->columns[i][activity] += (right < i + 1 ? right : i + 1) - (left > i ? left : i);
}

static int add_event(void *arg, const struct stored_event *event, struct error *err)
{
    struct spending *spending = arg;
    int type = event_type_of(event->type);

    if (type >= 0 && event->at >= 0) {
        spend(spending, &(struct journal_event){(enum event_type)type, event->at});
        follow(&spending->state, (enum event_type)type);
    }
    return 0;
}

static int largest(const double column[ACTIVITIES])
{
    int best = 0;

    for (int i = 1; i < ACTIVITIES; i++)
        if (column[i] > column[best])
            best = i;
    return best;
}

static void draw(struct html *out, const struct spending *spending)
{
    html(out,
         "<svg viewBox=\"0 0 {} 1\" preserveAspectRatio=\"none\" role=\"img\" aria-label=\"The "
         "run's activities in order; their totals follow\">",
         COLUMNS);
    for (int from = 0, to = 0; from < COLUMNS; from = to) {
        int activity = largest(spending->columns[from]);
        while (to < COLUMNS && largest(spending->columns[to]) == activity)
            to++;
        html(out, "<rect class=\"{}\" x=\"{}\" width=\"{}\" height=\"1\"><title>{}</title></rect>",
             activities[activity].class, from, to - from, activities[activity].label);
    }
    html(out, "</svg>");
}

int write_timeline(struct page *page, struct error *err)
{
    struct html *out = &page->body;
    int64_t start = json_time(json_get(page->run, "created_at"));
    int64_t end = page->status >= RUN_SUCCEEDED ? json_time(json_get(page->run, "finished_at"))
                                                : clock_unix_ms();

    if (end <= start || (page->size.events > MAX_EVENTS && !page_parameter(page, "verify")))
        return 0;
    scoped_free struct spending *spending = xalloc(sizeof(*spending));
    spending->has_model = !json_present(json_get(page->created, "script"));
    spending->start = start;
    spending->total_ms = end - start;
    if (journal_read_times(page->db, page->id, add_event, spending, err) < 0)
        return -1;
    spend(spending, NULL);
    html(out, "<section class=\"timeline\"><h2>Where the time went</h2>");
    draw(out, spending);
    html(out, "<ul>");
    for (int i = 0; i < ACTIVITIES; i++) {
        if (!spending->ms[i])
            continue;
        html(out, "<li class=\"{}\">{} <b>", activities[i].class, activities[i].label);
        show_duration(out, spending->ms[i]);
        html(out, "</b></li>");
    }
    html(out, "</ul></section>");
    return 0;
}
