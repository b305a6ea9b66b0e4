/* Calls of `sleep` and `wait_for_signal`: when each ends, and with what. That follows from the
 * journal and the time alone, so it is the same however late the run gets to look. */
#include "server/machine/internal.h"

#include "base/mem.h"

#include <math.h>
#include <sys/param.h>

#define MAX_SECONDS 1e10

enum woken_by {
    NOT_WOKEN,
    BY_TIME,
    BY_SIGNAL,
    BY_INTERRUPT,
    BY_LIFETIME,
};

static const char *const woken_names[] = {NULL, "time", "signal", "interrupt", "lifetime"};

struct waking {
    enum woken_by by;
    int64_t at;
    const struct mail *signal;
};

static int64_t lifetime_end(const struct machine *machine)
{
    return machine->record->started_at + (int64_t)(machine->policy.lifetime_seconds * 1000);
}

int64_t waits_length_ms(const struct open_call *open)
{
    struct json seconds = json_get(open->call->arguments,
                                   open->kind == TOOL_KIND_SLEEP ? "seconds" : "timeout_seconds");

    /* Code that works out how long is left until some time may find that it has passed. */
    return json_present(seconds)
               ? (int64_t)ceil(fmin(fmax(json_double(seconds, 0), 0), MAX_SECONDS) * 1000)
               : -1;
}

int64_t waits_end(const struct machine *machine, const struct open_call *open)
{
    return MIN(open->call->wait_until ?: INT64_MAX, lifetime_end(machine));
}

/* The number of the first inherited wait like this call that none has stood for yet; or 0. */
static int find_inherited(const struct record *record, const struct call *call)
{
    struct json match = json_get(call->request, "match");

    for (int i = 0; i < record->inherited_count; i++)
        if (!record->inherited[i].used && json_same(record->inherited[i].match, match))
            return i + 1;
    return 0;
}

static char *past_lifetime(const struct machine *machine)
{
    return xprintf("The run cannot wait past the end of its lifetime of %.15g seconds",
                   machine->policy.lifetime_seconds);
}

void waits_begin(struct machine *machine, struct open_call *open)
{
    const struct record *record = machine->record;
    const struct call *call = open->call;
    int inherited = find_inherited(record, call);
    int64_t length = waits_length_ms(open), since = machine_calendar(machine);
    int64_t until = length < 0 ? 0 : since + length;

    if (inherited)
        until = MAX(json_int(json_get(record->inherited[inherited - 1].data, "until"), until), 0);
    if (open->kind == TOOL_KIND_SLEEP && until > lifetime_end(machine)) {
        scoped_free char *message = past_lifetime(machine);
        effects_conclude(machine, open, CALL_FAILED, "lifetime_limit", message);
        return;
    }
    EMIT(machine, EVENT_CALL_WAITING, .step = call->step->number, .call = call->number,
         .since = since, .until = until, .inherited = inherited);
}

/* A thread that has been interrupted and waits again has chosen to, and would otherwise spin. */
static bool has_had(const struct machine *machine, struct open_call *open,
                    const struct mail *interrupt)
{
    const struct call *call = open->call;

    if (open->interrupt.seq == interrupt->seq)
        return open->interrupt.had;
    struct json lane = json_get(call->request, "lane");
    open->interrupt.seq = interrupt->seq;
    open->interrupt.had = false;
    for (int i = call->step->first_call; i < call->number - 1; i++) {
        const struct call *earlier = machine->record->calls[i];
        open->interrupt.had |= earlier->outcome_seq > interrupt->seq &&
                               json_is(json_get(earlier->waited, "woken_by"), "interrupt") &&
                               json_same(json_get(earlier->request, "lane"), lane);
    }
    return open->interrupt.had;
}

/* `mail`, if it came before the wait began or before it was to end; else NULL. */
static const struct mail *in_time(const struct mail *mail, const struct call *call, int64_t end,
                                  int64_t now)
{
    return mail && (mail->seq < call->wait_seq || MIN(mail->at, now) < end) ? mail : NULL;
}

static struct waking find_waking(const struct machine *machine, struct open_call *open)
{
    const struct mailbox *mailbox = &machine->record->mailbox;
    const struct call *call = open->call;
    struct json before = json_get(call->inherited_wait, "woken_by");
    int64_t end = waits_end(machine, open), now = machine_calendar(machine);
    const struct mail *signal =
        in_time(mailbox_next_signal(mailbox, json_get(call->arguments, "name")), call, end, now);
    const struct mail *interrupt = in_time(mailbox->interrupt, call, end, now);

    /* A fork has all its source's mail at once, and must still take the course that that took. */
    if (json_is(before, "time"))
        return (struct waking){BY_TIME, end};
    if (interrupt && (has_had(machine, open, interrupt) || (signal && json_is(before, "signal"))))
        interrupt = NULL;
    if (interrupt && (!signal || interrupt->seq < signal->seq))
        return (struct waking){BY_INTERRUPT, interrupt->at};
    if (signal)
        return (struct waking){BY_SIGNAL, signal->at, signal};
    if (end > now)
        return (struct waking){NOT_WOKEN};
    return (struct waking){end == call->wait_until ? BY_TIME : BY_LIFETIME, end};
}

bool waits_blocks(const struct machine *machine, struct open_call *open)
{
    return open->call->wait_seq && !call_settled(open->call) && !find_waking(machine, open).by;
}

static void finish(struct machine *machine, struct open_call *open, struct waking waking,
                   int64_t rerun_ms)
{
    const struct call *call = open->call;
    scoped_free char *too_long = waking.by == BY_LIFETIME ? past_lifetime(machine) : NULL;
    scoped_buf struct buf waited = {0};
    struct EVENT_CALL_FINISHED_fields fields = {.status.str = "failed"};

    json_open(&waited, NULL, '{');
    json_put_str(&waited, "woken_by", woken_names[waking.by]);
    if (call->wait_until)
        json_put_int(&waited, "until", call->wait_until);
    json_put_int(&waited, "ms", MAX(machine_calendar(machine) - call->wait_since, 0));
    if (waking.signal)
        json_put_int(&waited, "signal", waking.signal->number);
    if (rerun_ms)
        json_put_int(&waited, "rerun_ms", rerun_ms);
    json_close(&waited, '}');
    fields.waited = json_of(&waited);
    if (too_long) {
        fields.error = (struct event_error){"lifetime_limit", too_long};
    } else if (waking.by == BY_INTERRUPT) {
        fields.error = (struct event_error){
            "interrupted", "The wait was interrupted by a message, which follows this step"};
    } else {
        fields.status.str = "succeeded";
        fields.result =
            json_or_null(waking.signal ? json_get(waking.signal->data, "value") : (struct json){0});
    }
    effects_finish(machine, open, fields);
}

/* What it took to get back to where the run was parked, the first time that it is there. */
static int64_t take_rerun_ms(struct machine *machine)
{
    bool was_behind = machine->waking.is_behind;

    machine->waking.is_behind = false;
    return was_behind
               ? MIN(MAX(machine_active_ms(machine) - machine->waking.active_ms, 0), INT32_MAX)
               : 0;
}

void waits_advance(struct machine *machine)
{
    struct execution *execution = &machine->execution;
    struct open_call *open, *first = NULL;
    struct waking earliest = {NOT_WOKEN};

    if (!machine->active || !execution_is_live(execution))
        return;
    int64_t rerun_ms = take_rerun_ms(machine);
    TAILQ_FOREACH (open, &machine->open_calls, link) {
        if (!open->call->wait_seq || !open->awaited || call_settled(open->call))
            continue;
        struct waking waking = find_waking(machine, open);
        if (waking.by && (!first || waking.at < earliest.at)) {
            first = open;
            earliest = waking;
        }
    }
    /* One at a time, so that their threads are answered in this order. */
    if (!first)
        return;
    parking_hold_clock(machine, false);
    finish(machine, first, earliest, rerun_ms);
    parking_refund(machine, rerun_ms);
}
