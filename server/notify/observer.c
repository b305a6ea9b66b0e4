#include "server/notify/observer.h"

#include "server/notify/metrics.h"
#include "server/notify/traces.h"
#include "server/notify/webhooks.h"

static void *prepare(void *arg, const char *project, const struct record *record, int64_t after)
{
    /* A receiver would take a trial's answer for something that took place. */
    if (record->trial.text)
        return NULL;
    return notices_new(((struct notifiers *)arg)->webhooks, project, record, after);
}

static int store(struct db *db, void *notices, struct error *err)
{
    return notices_store(db, notices, err);
}

static void committed(void *arg, void *notices, const struct commit_report *report)
{
    const struct notifiers *notifiers = arg;

    if (report && !report->err && notices_tell_of_new_cause(notices))
        metrics_add(METRIC_NEW_CAUSES, 1, NULL, NULL);
    notices_release(notices);
    if (!report)
        return;
    const struct record *record = report->record;
    if (report->err) {
        /* A commit is also where a new run is refused, as for a limit or a reused key. */
        if (error_is_ours(report->err) || report->err->kind == ERR_UNAVAILABLE)
            metrics_add(METRIC_COMMIT_FAILURES, 1, NULL, NULL);
        return;
    }
    metrics_add(METRIC_COMMIT_SECONDS, (double)report->ms / 1000, NULL, NULL);
    metrics_count_events(record, report->after, report->through);
    if (record_ended(record) && report->through == record->event_count)
        traces_add(notifiers->traces, notifiers->store, report->project, record->id);
}

static void replied(void *arg, const char *model, const struct model_reply *reply, int64_t ms)
{
    metrics_count_reply(model, reply, ms);
}

static void sandboxes_changed(void *arg, int change)
{
    metrics_add(METRIC_SANDBOXES, change, NULL, NULL);
}

struct runner_observer notify_observer(struct notifiers *notifiers)
{
    return (struct runner_observer){prepare,           store,    committed, replied,
                                    sandboxes_changed, notifiers};
}
