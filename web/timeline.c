/* Where a run's time went. Each gap between two events is put down to one activity. */
#include "base/clock.h"
#include "web/pages.h"
#include "web/show.h"

/* Each is drawn as the activity that took most of it, so the picture's size is bounded. */
#define COLUMNS 500

enum activity {
    ON_MODEL,
    ON_CODE,
    ON_CALLS,
    ON_PERSON,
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
    {"person", "Waiting for a person"},
    {"other", "Queue and start-up"},
};

struct spending {
    double total_ms;
    int64_t ms[ACTIVITIES];
    double columns[COLUMNS][ACTIVITIES];
};

struct state {
    bool waiting, running, in_step;
    int calls;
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
        return ON_PERSON;
    if (!state->running ||
        (next && (next->type == EVENT_SANDBOX_DELAYED || next->type == EVENT_SANDBOX_STARTED ||
                  next->type == EVENT_RUN_STARTED)))
        return ON_OTHER;
    if (state->in_step)
        return state->calls ? ON_CALLS : ON_CODE;
    if (next && next->type == EVENT_MODEL_REPLIED)
        return ON_MODEL;
    return has_model && (!next || next->type == EVENT_RUN_STOPPING) ? ON_MODEL : ON_OTHER;
}

static void spend(struct spending *spending, enum activity activity, int64_t from, int64_t to)
{
    double left = (double)from * COLUMNS / spending->total_ms;
    double right = (double)to * COLUMNS / spending->total_ms;

    spending->ms[activity] += to - from;
    for (int i = (int)left; i < COLUMNS && i < right; i++)
        spending->columns[i][activity] += (right < i + 1 ? right : i + 1) - (left > i ? left : i);
}

static void add_up(struct spending *spending, const struct record *record, int64_t total)
{
    struct state state = {0};
    int64_t from = 0;

    for (int64_t i = 1; i <= record->event_count; i++) {
        const struct journal_event *next = i < record->event_count ? &record->events[i] : NULL;
        int64_t to = next ? next->at - record->events[0].at : total;
        follow(&state, record->events[i - 1].type);
        /* The clock may have been set back. */
        to = to > total ? total : to;
        if (to <= from)
            continue;
        spend(spending, activity_of(&state, next, !json_present(record->script)), from, to);
        from = to;
    }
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

void write_timeline(struct page *page)
{
    const struct record *record = page->record;
    struct html *out = &page->body;
    int64_t end =
        record_ended(record) ? record->events[record->event_count - 1].at : clock_unix_ms();
    int64_t total = end - record->events[0].at;

    if (total <= 0)
        return;
    scoped_free struct spending *spending = xalloc(sizeof(*spending));
    spending->total_ms = (double)total;
    add_up(spending, record, total);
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
}
