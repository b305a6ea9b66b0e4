#include "server/notify/webhooks.h"

#include "base/clock.h"
#include "base/io/http_client.h"
#include "base/io/timer.h"
#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/cluster/cluster.h"
#include "server/cluster/outage.h"
#include "server/notify/metrics.h"
#include "server/policy/hosts.h"
#include "storage/store.h"
#include "storage/tables/failures.h"
#include "storage/tables/outbox.h"

#include <event2/event.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

#define MAX_SLOTS 256
#define MAX_PER_URL 8
/* See pick(). */
#define RECEIVER_WEIGHT 4
#define URL_WEIGHT 8
#define TIMEOUT_MS 20000
#define POLL_MS 1000
/* How long an answer may hold up a handover. After that the next holder sends the message again. */
#define HANDOVER_MS 3000
#define HOUR 3600
#define ORPHAN_MS ((int64_t)7 * 24 * HOUR * 1000)

/* Seconds from each failure to the next attempt. */
static const int pauses[] = {1,        5,        30,        120,       600,       1800,     HOUR,
                             2 * HOUR, 5 * HOUR, 10 * HOUR, 14 * HOUR, 20 * HOUR, 24 * HOUR};

/* Holds a slot until its outcome is stored, and no scan that began before that is under way, so
 * that the message is not picked again meanwhile. */
struct delivery {
    LIST_ENTRY(delivery) link;
    struct webhooks *webhooks;
    const struct webhook *webhook;
    char *id, *run, *url, *receiver;
    char *body; /* NULL once it is posted. */
    int64_t failures;
    struct http_transfer *transfer;
    bool address_refused;
    int64_t retry_at; /* 0 if no attempt is to follow. */
    bool unsaved, saved;
    char project[NAME_SIZE];
    int64_t posted_at; /* While it counts among the `unsettled`; or 0. */
};

struct webhooks {
    struct json config;
    struct webhook_list list;
    struct store *store;
    struct cluster *cluster;
    struct map unsettled;       /* By project, how many are posted and their outcomes not stored. */
    struct http_client *client; /* Its own: see `may_connect`. */
    struct event *poll, *prompt;
    bool scanning, scan_again;
    /* While a scan runs, these two are its alone. */
    LIST_HEAD(, delivery) deliveries;
    int free_slots;
};

struct notices {
    struct webhooks *webhooks;
    char run[ID_SIZE];
    char project[NAME_SIZE];
    int64_t at;
    char *url;
    struct buf body;
    bool ended;
    char new_cause[CAUSE_SIZE]; /* Known only in the transaction. */
    struct notice {
        char id[ID_SIZE];
        const struct webhook *webhook;
        bool of_new_cause; /* Sent only if there is one. */
    } * items;
    size_t count;
};

static void write_body(struct buf *out, const struct record *record, const char *project,
                       const char *type, int64_t at)
{
    json_open(out, NULL, '{');
    json_put_str(out, "type", type);
    json_put_time(out, "timestamp", at);
    json_open(out, "data", '{');
    json_put_str(out, "id", record->id);
    json_put_str(out, "project", project);
    json_put(out, "kind", record->kind);
    json_put(out, "parent", json_get(record->parent, "run"));
    json_put_str(out, "status", run_status_names[record->status]);
    json_put(out, "error_code", json_get(json_get(record->finished, "error"), "code"));
    json_put(out, "waiting_id", json_get(record->waiting, "id"));
    json_put(out, "waiting_reason", json_get(record->waiting, "reason"));
    json_put(out, "metadata", json_get(record->created, "metadata"));
    json_close(out, '}');
    json_close(out, '}');
}

/* When the run came to its present rest, if that was after the event `after`; else 0. */
static int64_t settled_at(const struct record *record, int64_t after)
{
    bool outage_began = record_in_outage(record) && record->outage_waits == 1;

    if (record->status < RUN_WAITING || (record_need(record) == NEEDS_NOTHING && !outage_began))
        return 0;
    for (int64_t i = record->event_count - 1; i >= after; i--)
        if (record->events[i].type == EVENT_RUN_WAITING ||
            record->events[i].type == EVENT_RUN_FINISHED)
            return record->events[i].at;
    return 0;
}

static void add_notice(struct notices *notices, const struct webhook *webhook, bool of_new_cause)
{
    struct notice *notice = array_push(notices->items, notices->count);

    *notice = (struct notice){.webhook = webhook, .of_new_cause = of_new_cause};
    id_new("msg", notice->id);
}

struct notices *notices_new(struct webhooks *webhooks, const char *project,
                            const struct record *record, int64_t after)
{
    int64_t at = webhooks->list.count || record_ended(record) ? settled_at(record, after) : 0;

    if (!at)
        return NULL;
    struct json own = json_get(record->created, "webhook");
    scoped_free char *type = xprintf("run.%s", run_status_names[record->status]);
    struct notices *notices =
        xnew(struct notices, .webhooks = webhooks, .at = at, .ended = record_ended(record),
             .url = json_strdup(json_get(own, "url")));

    memcpy(notices->run, record->id, ID_SIZE);
    snprintf(notices->project, NAME_SIZE, "%s", project);
    write_body(&notices->body, record, project, type, at);
    for (size_t i = 0; i < webhooks->list.count; i++) {
        const struct webhook *webhook = &webhooks->list.items[i];
        bool chosen = notices->url && json_is(json_get(own, "name"), webhook->name);
        if (!webhook->endpoint.url && !chosen)
            continue;
        if (webhook_wants(webhook, project, type))
            add_notice(notices, webhook, false);
        if (notices->ended && webhook_wants(webhook, project, WEBHOOK_NEW_CAUSE))
            add_notice(notices, webhook, true);
    }
    return notices;
}

/* The message about the run, under another type and with its cause. */
static void write_new_cause(struct buf *out, const struct notices *notices)
{
    struct json about_run = json_of(&notices->body);

    json_open(out, NULL, '{');
    json_put_str(out, "type", WEBHOOK_NEW_CAUSE);
    json_put_time(out, "timestamp", notices->at);
    json_open(out, "data", '{');
    json_put_str(out, "cause", notices->new_cause);
    json_put_members(out, json_get(about_run, "data"), NULL);
    json_close(out, '}');
    json_close(out, '}');
}

static int store_notice(struct db *db, const struct notices *notices, const struct notice *notice,
                        const char *body, struct error *err)
{
    const struct webhook *webhook = notice->webhook;
    struct host_port to;
    scoped_free char *receiver =
        !webhook->endpoint.url && webhook_destination(notices->url, &to)
            ? xprintf("%s %s %s:%d", notices->project, webhook->name, to.host, to.port)
            : xprintf("%s %s ", notices->project, webhook->name);
    const struct outbox_row row = {.id = notice->id,
                                   .run = notices->run,
                                   .webhook = webhook->name,
                                   .url = webhook->endpoint.url ? "" : notices->url,
                                   .body = body,
                                   .due_at = notices->at,
                                   .receiver = receiver};

    return outbox_add(db, &row, err);
}

int notices_store(struct db *db, struct notices *notices, struct error *err)
{
    scoped_buf struct buf of_cause = {0};

    if (!notices)
        return 0;
    if (notices->ended && failures_find_new_cause(db, notices->run, notices->new_cause, err) < 0)
        return -1;
    if (*notices->new_cause)
        write_new_cause(&of_cause, notices);
    for (size_t i = 0; i < notices->count; i++) {
        const struct notice *notice = &notices->items[i];
        const char *body = notice->of_new_cause ? of_cause.data : notices->body.data;
        if (body && store_notice(db, notices, notice, body, err) < 0)
            return -1;
    }
    return 0;
}

bool notices_tell_of_new_cause(const struct notices *notices)
{
    return notices && *notices->new_cause;
}

void notices_release(struct notices *notices)
{
    if (!notices)
        return;
    if (notices->count)
        event_active(notices->webhooks->prompt, 0, 0);
    buf_free(&notices->body);
    free(notices->items);
    free(notices->url);
    free(notices);
}

static void set_unsettled(struct delivery *delivery, bool is_unsettled)
{
    struct map *counts = &delivery->webhooks->unsettled;
    int *count = map_get(counts, delivery->project);

    if (!count)
        map_put(counts, delivery->project, count = xalloc(sizeof(*count)));
    *count += is_unsettled - (delivery->posted_at != 0);
    delivery->posted_at = is_unsettled ? clock_monotonic_ms() : 0;
}

static bool has_left(void *arg, const char *project)
{
    const struct webhooks *webhooks = arg;
    const int *count = map_get(&webhooks->unsettled, project);

    return !count || !*count;
}

static bool holds_up_handover(const struct delivery *delivery)
{
    return delivery->transfer && !cluster_holds(delivery->webhooks->cluster, delivery->project) &&
           clock_monotonic_ms() - delivery->posted_at > HANDOVER_MS;
}

static void delivery_free(struct delivery *delivery)
{
    set_unsettled(delivery, false);
    http_cancel(delivery->transfer);
    LIST_REMOVE(delivery, link);
    delivery->webhooks->free_slots++;
    free(delivery->id);
    free(delivery->run);
    free(delivery->url);
    free(delivery->receiver);
    free(delivery->body);
    free(delivery);
}

static int store_outcome(struct db *db, void *arg, struct error *err)
{
    const struct delivery *delivery = arg;

    return delivery->retry_at ? outbox_postpone(db, delivery->id, delivery->retry_at, err)
                              : outbox_remove(db, delivery->id, err);
}

static void on_saved(void *arg, const struct error *err)
{
    struct delivery *delivery = arg;

    delivery->unsaved = err != NULL;
    delivery->saved = !err;
    if (err)
        return;
    set_unsettled(delivery, false);
    event_active(delivery->webhooks->prompt, 0, 0);
}

static void save(struct delivery *delivery)
{
    delivery->unsaved = false;
    store_write(delivery->webhooks->store, store_outcome, on_saved, delivery);
}

static int64_t pause_ms(int64_t failures, const char *retry_after)
{
    const int64_t longest = pauses[countof(pauses) - 1];
    int64_t asked = retry_after ? strtol(retry_after, NULL, 10) : 0;
    int64_t seconds = pauses[failures];
    unsigned char jitter;

    if (asked > seconds)
        seconds = asked < longest ? asked : longest;
    random_bytes(&jitter, sizeof(jitter));
    return seconds * (1000 + jitter % 100);
}

static void note_failure(struct delivery *delivery, struct http_transfer *transfer,
                         const struct error *err)
{
    const struct webhook *webhook = delivery->webhook;
    int status = http_status(transfer);
    scoped_buf struct buf cause = {0};

    if (status)
        buf_printf(&cause, "it answered HTTP %d", status);
    else if (delivery->address_refused)
        buf_puts(&cause, "its address is not public, and allow_hosts does not name it");
    else
        buf_puts(&cause, err ? err->message : "it gave no status");
    secrets_scrub(&webhook->endpoint.secrets, SECRET_SHORTEST, &cause);
    if (status != 410 && (uint64_t)delivery->failures < countof(pauses))
        delivery->retry_at =
            clock_unix_ms() +
            pause_ms(delivery->failures, http_response_header(transfer, "Retry-After"));
    metrics_add(METRIC_WEBHOOKS, 1, webhook->name, delivery->retry_at ? "retried" : "abandoned");
    log_warn(delivery->run, "the webhook %s did not take %s, which is %s: %s", webhook->name,
             delivery->id, delivery->retry_at ? "to be sent again" : "given up", cause.data);
}

static void on_done(void *arg, struct http_transfer *transfer, const struct error *err)
{
    struct delivery *delivery = arg;

    if (http_status(transfer) / 100 == 2)
        metrics_add(METRIC_WEBHOOKS, 1, delivery->webhook->name, "delivered");
    else
        note_failure(delivery, transfer, err);
    delivery->transfer = NULL;
    save(delivery);
}

/* The status says all that there is to know. */
static bool on_data(void *arg, struct http_transfer *transfer, const char *bytes, size_t len)
{
    return false;
}

static bool may_connect(void *arg, const struct ip *ip)
{
    struct delivery *delivery = arg;

    delivery->address_refused = !webhook_allows(delivery->webhook, delivery->url, ip);
    return !delivery->address_refused;
}

static void post(struct delivery *delivery)
{
    static const struct http_handlers handlers = {on_data, on_done};
    const struct webhook *webhook = delivery->webhook;
    int64_t seconds = clock_unix_ms() / 1000;
    scoped_free char *body = delivery->body;
    scoped_free char *signatures = webhook_sign(webhook, delivery->id, seconds, body);
    scoped_free char *id = xprintf("webhook-id: %s", delivery->id);
    scoped_free char *timestamp = xprintf("webhook-timestamp: %" PRId64, seconds);
    scoped_free char *signature = xprintf("webhook-signature: %s", signatures);
    const char *const headers[] = {"Content-Type: application/json", id, timestamp, signature,
                                   NULL};
    const struct http_outgoing outgoing = {
        .method = "POST",
        .url = webhook->endpoint.url ? webhook->endpoint.url : delivery->url,
        .headers = headers,
        .body = body,
        .body_len = strlen(body),
        .timeout_ms = TIMEOUT_MS,
        .is_write = true,
        /* An address that the operator wrote down is as good as named in allow_hosts. */
        .may_connect = webhook->endpoint.url ? NULL : may_connect,
    };

    delivery->body = NULL;
    set_unsettled(delivery, true);
    delivery->transfer = http_start(delivery->webhooks->client, &outgoing, &handlers, delivery);
}

/* A message for a name that has left the configuration stays where it is. */
static void add_delivery(void *arg, const struct outbox_row *row)
{
    struct webhooks *webhooks = arg;

    for (size_t i = 0; i < webhooks->list.count; i++) {
        if (strcmp(webhooks->list.items[i].name, row->webhook) != 0)
            continue;
        struct delivery *delivery = xalloc(sizeof(*delivery));
        *delivery = (struct delivery){.webhooks = webhooks,
                                      .webhook = &webhooks->list.items[i],
                                      .id = xstrdup(row->id),
                                      .run = xstrdup(row->run),
                                      .url = xstrdup(row->url),
                                      .receiver = xstrdup(row->receiver),
                                      .body = xstrdup(row->body),
                                      .failures = row->failures};
        snprintf(delivery->project, NAME_SIZE, "%.*s", (int)strcspn(row->receiver, " "),
                 row->receiver);
        LIST_INSERT_HEAD(&webhooks->deliveries, delivery, link);
        webhooks->free_slots--;
    }
}

/* Gives a slot to one of the receiver's messages, if more are free than its project, receiver and
 * URL hold, by weight. So those that hang leave room for others at each of the three levels. A
 * project that holds none always gets one. */
static int pick(struct db *db, struct webhooks *webhooks, const char *receiver, int64_t now,
                struct error *err)
{
    size_t project_len = strcspn(receiver, " ") + 1;
    const struct delivery *delivery;
    scoped_map struct map by_url = {0};
    scoped_buf struct buf except = {0};
    int held = 0;

    LIST_FOREACH (delivery, &webhooks->deliveries, link)
        if (strncmp(delivery->receiver, receiver, project_len) == 0)
            held += 1 + RECEIVER_WEIGHT * (strcmp(delivery->receiver, receiver) == 0);
    if (held && held >= webhooks->free_slots)
        return 0;
    json_open(&except, NULL, '[');
    LIST_FOREACH (delivery, &webhooks->deliveries, link) {
        if (strcmp(delivery->receiver, receiver) != 0)
            continue;
        int count = map_count_up(&by_url, delivery->url);
        json_put_str(&except, NULL, delivery->id);
        if (count >= MAX_PER_URL || held + URL_WEIGHT * count >= webhooks->free_slots)
            json_put_str(&except, NULL, delivery->url);
    }
    json_close(&except, ']');
    return outbox_next(db, receiver, now, json_of(&except), add_delivery, webhooks, err);
}

/* Receivers take turns, and each stays in for as long as it gets a slot. */
static int scan(struct db *db, void *arg, struct error *err)
{
    struct webhooks *webhooks = arg;
    int64_t now = clock_unix_ms() + 5; /* A run's clock may be a moment ahead of this one. */
    scoped_buf struct buf turns = {0};

    if (outbox_receivers(db, now, &turns, err) < 0)
        return -1;
    for (size_t at = 0; at < turns.len; at += strlen(turns.data + at) + 1) {
        scoped_free char *receiver = xstrdup(turns.data + at);
        int before = webhooks->free_slots;
        if (pick(db, webhooks, receiver, now, err) < 0)
            return -1;
        if (webhooks->free_slots < before)
            buf_add(&turns, receiver, strlen(receiver) + 1);
    }
    return 0;
}

static void on_scanned(void *arg, const struct error *err)
{
    struct webhooks *webhooks = arg;

    if (err)
        log_failure(err, NULL, "cannot read the outbox: %s", err->message);
    for (struct delivery *at = LIST_FIRST(&webhooks->deliveries), *next; at; at = next) {
        next = LIST_NEXT(at, link);
        if (at->body && cluster_holds(webhooks->cluster, at->project))
            post(at);
        else if (at->body)
            delivery_free(at);
    }
    webhooks->scanning = false;
    if (webhooks->scan_again)
        event_active(webhooks->prompt, 0, 0);
}

static void on_prompt(evutil_socket_t fd, short what, void *arg)
{
    struct webhooks *webhooks = arg;

    webhooks->scan_again = webhooks->scanning;
    if (webhooks->scanning)
        return;
    for (struct delivery *at = LIST_FIRST(&webhooks->deliveries), *next; at; at = next) {
        next = LIST_NEXT(at, link);
        if (at->unsaved)
            save(at);
        else if (at->saved || holds_up_handover(at))
            delivery_free(at);
    }
    webhooks->scanning = true;
    store_read(webhooks->store, NULL, scan, on_scanned, webhooks);
}

struct webhooks *webhooks_new(struct event_base *base, struct json config, struct error *err)
{
    struct webhook_list list = {0};
    long share = sysconf(_SC_OPEN_MAX) / 8;

    if (webhook_list_read(config, &list, err) < 0) {
        webhook_list_free(&list);
        return NULL;
    }
    struct webhooks *webhooks = xalloc(sizeof(*webhooks));
    *webhooks = (struct webhooks){
        .config = config,
        .list = list,
        .free_slots = share > 0 && share < MAX_SLOTS ? (int)share : MAX_SLOTS,
        .client = http_client_new(base),
        .poll = event_new(base, -1, EV_PERSIST, on_prompt, webhooks),
        .prompt = event_new(base, -1, 0, on_prompt, webhooks),
    };
    return webhooks;
}

static int remove_orphans(struct db *db, void *arg, struct error *err)
{
    const struct webhooks *webhooks = arg;

    return outbox_remove_orphans(db, webhooks->config, clock_unix_ms() - ORPHAN_MS, err);
}

static void on_orphans_removed(void *arg, const struct error *err)
{
    if (err)
        log_failure(err, NULL, "cannot tidy the outbox: %s", err->message);
}

void webhooks_start(struct webhooks *webhooks, struct store *store, struct cluster *cluster)
{
    webhooks->store = store;
    webhooks->cluster = cluster;
    cluster_observe(cluster, &(struct lease_observer){.has_left = has_left, .arg = webhooks});
    store_write(store, remove_orphans, on_orphans_removed, webhooks);
    if (webhooks->list.count)
        timer_start(webhooks->poll, POLL_MS);
    event_active(webhooks->prompt, 0, 0);
}

const struct webhook_list *webhooks_list(const struct webhooks *webhooks)
{
    return &webhooks->list;
}

void webhooks_free(struct webhooks *webhooks)
{
    if (!webhooks)
        return;
    if (webhooks->store)
        store_drain(webhooks->store);
    for (struct delivery *at = LIST_FIRST(&webhooks->deliveries), *next; at; at = next) {
        next = LIST_NEXT(at, link);
        delivery_free(at);
    }
    map_free_with_values(&webhooks->unsettled);
    event_free(webhooks->poll);
    event_free(webhooks->prompt);
    http_client_free(webhooks->client);
    webhook_list_free(&webhooks->list);
    free(webhooks);
}
