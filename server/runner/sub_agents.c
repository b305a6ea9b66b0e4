#include "server/runner/sub_agents.h"

#include "base/clock.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/journal/sub_agent_writes.h"
#include "storage/store.h"
#include "storage/tables/journal.h"

#include <event2/event.h>
#include <stdio.h>

#define RETRY_MS 500

struct order {
    LIST_ENTRY(order) link;
    struct children *children;
    struct event *timer;
    char parent[ID_SIZE], child[ID_SIZE];
    int call;
    bool cancel;
    struct buf report; /* Stays empty if the child has not ended. */
};

struct children {
    struct event_base *base;
    struct store *store;
    struct scheduler *scheduler;
    LIST_HEAD(, order) orders;
};

static void order_free(struct order *order)
{
    LIST_REMOVE(order, link);
    event_free(order->timer);
    buf_free(&order->report);
    free(order);
}

static int apply_report(struct machine *machine, const struct run_command *run_command,
                        struct error *err)
{
    machine_on_sub_agent_ended(machine, json_of(&run_command->body));
    return 0;
}

static void open_report(struct order *order, const char *status)
{
    json_open(&order->report, NULL, '{');
    json_put_str(&order->report, "child", order->child);
    json_put_str(&order->report, "status", status);
}

static void put_failure(struct buf *report, const char *cause)
{
    scoped_free char *message = xprintf("The sub-agent failed: %s", cause);

    json_open(report, "error", '{');
    json_put_str(report, "code", "agent_failed");
    json_put_str(report, "message", message);
    json_close(report, '}');
}

static void deliver(void *arg, const struct error *err)
{
    struct order *order = arg;
    struct timeval delay = clock_timeval(RETRY_MS);

    /* Trouble with the disk says nothing of how the child fared. */
    if (err && error_is_ours(err)) {
        evtimer_add(order->timer, &delay);
        return;
    }
    if (err) {
        open_report(order, "failed");
        put_failure(&order->report, err->message);
        json_close(&order->report, '}');
    }
    if (order->report.len) {
        struct run_command *run_command = xalloc(sizeof(*run_command));
        *run_command = (struct run_command){.apply = apply_report, .body = order->report};
        order->report = (struct buf){0};
        scheduler_submit(order->children->scheduler, order->parent, run_command);
    }
    order_free(order);
}

static int read_report(struct db *db, void *arg, struct error *err)
{
    struct order *order = arg;
    scoped_record struct record *child = journal_load(db, order->child, err);

    if (!child || !record_ended(child))
        return child ? 0 : -1;
    struct json answer = json_get(child->finished, "answer");
    scoped_buf struct buf cause = {0};
    json_decode(json_get(json_get(child->finished, "error"), "message"), &cause);
    sub_agent_describe_writes(&cause, child);
    /* A best-effort answer is what the sub-agent was set up to give. */
    bool answered = child->status == RUN_SUCCEEDED || json_present(answer);
    open_report(order, answered ? "succeeded" : "failed");
    if (answered)
        json_put(&order->report, "result", answer);
    else
        put_failure(&order->report, buf_str(&cause));
    usage_write(&order->report, "usage", &child->usage);
    sub_agent_put_writes(&order->report, child);
    json_close(&order->report, '}');
    return 0;
}

static void on_carried_out(void *arg, const char *run, const struct error *err)
{
    struct order *order = arg;

    if (!err)
        store_read(order->children->store, NULL, read_report, deliver, order);
    else
        deliver(order, err);
}

static int apply_cancel(struct machine *machine, const struct run_command *run_command,
                        struct error *err)
{
    machine_cancel(machine, run_command->source);
    return 0;
}

static void carry_out(evutil_socket_t fd, short what, void *arg)
{
    struct order *order = arg;
    struct run_command *run_command = xalloc(sizeof(*run_command));

    *run_command = (struct run_command){.make = origin_sub_agent,
                                        .apply = order->cancel ? apply_cancel : NULL,
                                        .done = on_carried_out,
                                        .arg = order};
    snprintf(run_command->id, sizeof(run_command->id), "%s", order->child);
    snprintf(run_command->source, sizeof(run_command->source), "%s", order->parent);
    json_put_int(&run_command->body, NULL, order->call);
    scheduler_submit(order->children->scheduler, order->parent, run_command);
}

static struct order *order_new(struct children *children, const char *parent, const char *child)
{
    struct order *order = xalloc(sizeof(*order));

    *order = (struct order){.children = children,
                            .timer = evtimer_new(children->base, carry_out, order)};
    snprintf(order->parent, sizeof(order->parent), "%s", parent);
    snprintf(order->child, sizeof(order->child), "%s", child);
    LIST_INSERT_HEAD(&children->orders, order, link);
    return order;
}

void children_order(struct children *children, const char *parent, const struct call *call,
                    bool cancel)
{
    struct order *order = order_new(children, parent, call->sub_agent);

    order->call = call->number;
    order->cancel = cancel;
    event_active(order->timer, EV_TIMEOUT, 0);
}

void children_ended(struct children *children, const char *parent, const char *child)
{
    store_read(children->store, NULL, read_report, deliver, order_new(children, parent, child));
}

struct children *children_new(struct event_base *base, struct store *store,
                              struct scheduler *scheduler)
{
    struct children *children = xalloc(sizeof(*children));

    *children = (struct children){base, store, scheduler};
    return children;
}

void children_free(struct children *children)
{
    for (struct order *order = LIST_FIRST(&children->orders), *next; order; order = next) {
        next = LIST_NEXT(order, link);
        order_free(order);
    }
    free(children);
}
