#include "server/views/trial.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "server/request/trial.h"
#include "storage/tables/journal.h"

#define MAX_LISTED 1000
#define MAX_LISTED_BYTES (8 * MIB)

enum change {
    SAME,
    CHANGED,
    ADDED,
    MISSING,
    CHANGE_COUNT,
};

static const char *const change_names[] = {"same", "changed", "added", "missing"};

struct comparison {
    int counts[CHANGE_COUNT];
    int listed;
    struct buf list;
};

static void put_side(struct buf *out, const char *key, const struct past_call *past)
{
    if (!past) {
        json_put_null(out, key);
        return;
    }
    json_open(out, key, '{');
    json_put_str(out, "run", past->run);
    json_put_int(out, "step", past->call->step->number);
    json_put_int(out, "call", past->call->number);
    json_put(out, "arguments", past->call->arguments);
    json_close(out, '}');
}

/* One of the two may be NULL. */
static void add_difference(struct comparison *comparison, const struct past_call *made,
                           const struct past_call *tried)
{
    enum change change = !made ? ADDED : !tried ? MISSING : CHANGED;
    struct json target = (made ? made : tried)->call->target;
    struct buf *out = &comparison->list;

    comparison->counts[change]++;
    if (comparison->listed++ >= MAX_LISTED || out->len > MAX_LISTED_BYTES)
        return;
    json_open(out, NULL, '{');
    json_put_str(out, "change", change_names[change]);
    json_put(out, "target", target);
    put_side(out, "original", made);
    put_side(out, "trial", tried);
    if (made && tried)
        identity_put_differences(out, "differences", target, made->call->arguments,
                                 tried->call->arguments);
    else
        json_put_null(out, "differences");
    json_close(out, '}');
}

static bool would_be_sent(const struct call *call)
{
    struct json how = json_get(call->outcome, "trial");

    return call->write && how.text && !json_is(how, "repeated");
}

static bool is_unmatched_write(const struct past_call *made)
{
    return !made->taken && !made->is_reuse && call_may_have_written(made->call);
}

/* One that took place comes before one that was refused. */
static struct past_call *find_counterpart(const struct recording *made,
                                          const struct past_call *write)
{
    struct past_call *refused = NULL;

    for (struct past_call *past = recording_first(made, LIKE_PLACE, &write->identity); past;
         past = past->next[LIKE_PLACE]) {
        if (is_unmatched_write(past))
            return past;
        if (!refused && !past->taken && !past->is_reuse)
            refused = past;
    }
    return refused;
}

/* Equal writes are paired first, so that their order does not matter. */
static void compare(struct comparison *comparison, const struct recording *made,
                    const struct recording *tried)
{
    for (int i = 0; i < tried->call_count; i++) {
        struct past_call *write = tried->calls[i];
        struct past_call *same = would_be_sent(write->call)
                                     ? recording_unused(made, LIKE_EXACT, &write->identity)
                                     : NULL;
        if (same) {
            same->taken = write->taken = true;
            comparison->counts[SAME]++;
        }
    }
    for (int i = 0; i < tried->call_count; i++) {
        const struct past_call *write = tried->calls[i];
        if (write->taken || !would_be_sent(write->call))
            continue;
        struct past_call *other = find_counterpart(made, write);
        if (other)
            other->taken = true;
        add_difference(comparison, other, write);
    }
    for (int i = 0; i < made->call_count; i++)
        if (is_unmatched_write(made->calls[i]))
            add_difference(comparison, made->calls[i], NULL);
}

static void put_reads(struct buf *out, const struct recording *tried)
{
    int recorded = 0, live = 0, withheld = 0;

    for (int i = 0; i < tried->call_count; i++) {
        const struct call *call = tried->calls[i]->call;
        struct json how = json_get(call->outcome, "trial");
        if (!call->write && !*call->sub_agent)
            ++*(!how.text ? &live : json_is(how, "withheld") ? &withheld : &recorded);
    }
    json_open(out, "reads", '{');
    json_put_int(out, "recorded", recorded);
    json_put_int(out, "live", live);
    json_put_int(out, "withheld", withheld);
    json_close(out, '}');
}

int view_trial(struct db *db, const struct view_query *query, struct buf *out, struct error *err)
{
    scoped_record struct record *run = journal_load_lean(db, query->run, err);
    scoped_recording struct recording made = {0}, tried = {0};
    struct comparison comparison = {0};

    if (!run)
        return -1;
    if (!run->trial.text || !json_present(run->fork))
        return error_set(err, ERR_CONFLICT, "not_a_trial",
                         "%s is not a fork that was made with \"trial\": true", run->id);
    if (!record_ended(run))
        return error_set(err, ERR_CONFLICT, "run_not_finished",
                         "%s is still %s; wait for it to end", run->id,
                         run_status_names[run->status]);
    if (trial_load_original(db, run->family, run->trial, true, &made, err) < 0 ||
        trial_load(db, run->family, run->id, json_int(json_get(run->trial, "from_step"), 1), true,
                   &tried, err) < 0)
        return -1;
    if (!made.record_count)
        return error_set(err, ERR_NOT_FOUND, "not_found", "the original of %s is not here",
                         run->id);
    json_open(&comparison.list, NULL, '[');
    compare(&comparison, &made, &tried);
    json_close(&comparison.list, ']');
    json_open(out, NULL, '{');
    json_put(out, "of", json_get(run->trial, "of"));
    json_open(out, "writes", '{');
    for (int i = 0; i < CHANGE_COUNT; i++)
        json_put_int(out, change_names[i], comparison.counts[i]);
    json_close(out, '}');
    put_reads(out, &tried);
    json_put(out, "differences", json_of(&comparison.list));
    json_close(out, '}');
    buf_free(&comparison.list);
    return 0;
}
