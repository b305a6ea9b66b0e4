#include "server/notify/webhooks.h"

#include "base/clock.h"
#include "base/io/http_client.h"
#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/notify/metrics.h"
#include "storage/store.h"
#include "storage/tables/outbox.h"

#include <event2/event.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/queue.h>

/* For each webhook, so that one that hangs does not hold up the others. */
#define MAX_IN_FLIGHT 8
#define TIMEOUT_MS 20000
#define POLL_MS 1000
#define HOUR 3600
#define ORPHAN_MS ((int64_t)7 * 24 * HOUR * 1000)

/* Seconds from each failure to the next attempt. */
static const int pauses[] = {1,        5,        30,        120,       600,       1800,     HOUR,
                             2 * HOUR, 5 * HOUR, 10 * HOUR, 14 * HOUR, 20 * HOUR, 24 * HOUR};

/* Lasts until its outcome is stored, so that the message is not picked again meanwhile. */
struct delivery {
    LIST_ENTRY(delivery) link;
    struct sender *sender;
    char *id, *run, *url;
    int64_t failures;
    struct http_transfer *transfer;
    bool address_refused;
    int64_t retry_at; /* 0 if no attempt is to follow. */
    bool unsaved;
};

struct sender {
    struct webhooks *webhooks;
    const struct webhook *webhook;
    LIST_HEAD(, delivery) deliveries;
    int count;
};

struct webhooks {
    struct json config;
    struct webhook_list list;
    struct sender *senders; /* In the list's order. */
    struct store *store;
    struct http_client *client; /* Its own: see `may_connect`. */
    struct event *poll, *prompt;
};

struct notices {
    struct webhooks *webhooks;
    char run[ID_SIZE];
    int64_t at;
    char *url;
    struct buf body;
    struct notice {
        char id[ID_SIZE];
        const struct webhook *webhook;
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
    if (record->status < RUN_WAITING)
        return 0;
    for (int64_t i = record->event_count - 1; i >= after; i--)
        if (record->events[i].type == EVENT_RUN_WAITING ||
            record->events[i].type == EVENT_RUN_FINISHED)
            return record->events[i].at;
    return 0;
}

struct notices *notices_new(struct webhooks *webhooks, const char *project,
                            const struct record *record, int64_t after)
{
    int64_t at = webhooks->list.count ? settled_at(record, after) : 0;

    if (!at)
        return NULL;
    struct json own = json_get(record->created, "webhook");
    scoped_free char *type = xprintf("run.%s", run_status_names[record->status]);
    struct notices *notices = xalloc(sizeof(*notices));

    *notices =
        (struct notices){.webhooks = webhooks, .at = at, .url = json_strdup(json_get(own, "url"))};
    memcpy(notices->run, record->id, ID_SIZE);
    write_body(&notices->body, record, project, type, at);
    for (size_t i = 0; i < webhooks->list.count; i++) {
        const struct webhook *webhook = &webhooks->list.items[i];
        bool chosen = notices->url && json_is(json_get(own, "name"), webhook->name);
        if (!(webhook->endpoint.url || chosen) || !webhook_wants(webhook, project, type))
            continue;
        struct notice *notice = array_push(notices->items, notices->count);
        id_new("msg", notice->id);
        notice->webhook = webhook;
    }
    return notices;
}

int notices_store(struct db *db, const struct notices *notices, struct error *err)
{
    for (size_t i = 0; notices && i < notices->count; i++) {
        const struct webhook *webhook = notices->items[i].webhook;
        const struct outbox_row row = {.id = notices->items[i].id,
                                       .run = notices->run,
                                       .webhook = webhook->name,
                                       .url = webhook->endpoint.url ? "" : notices->url,
                                       .body = notices->body.data,
                                       .due_at = notices->at};
        if (outbox_add(db, &row, err) < 0)
            return -1;
    }
    return 0;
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

static void delivery_free(struct delivery *delivery)
{
    if (delivery->transfer)
        http_cancel(delivery->transfer);
    LIST_REMOVE(delivery, link);
    delivery->sender->count--;
    free(delivery->id);
    free(delivery->run);
    free(delivery->url);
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
    if (err)
        return;
    event_active(delivery->sender->webhooks->prompt, 0, 0);
    delivery_free(delivery);
}

static void save(struct delivery *delivery)
{
    delivery->unsaved = false;
    store_write(delivery->sender->webhooks->store, store_outcome, on_saved, delivery);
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
    const struct webhook *webhook = delivery->sender->webhook;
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
        metrics_add(METRIC_WEBHOOKS, 1, delivery->sender->webhook->name, "delivered");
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

    delivery->address_refused = !webhook_allows(delivery->sender->webhook, delivery->url, ip);
    return !delivery->address_refused;
}

static void post(struct delivery *delivery, const char *body)
{
    static const struct http_handlers handlers = {on_data, on_done};
    const struct webhook *webhook = delivery->sender->webhook;
    int64_t seconds = clock_unix_ms() / 1000;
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
        .fresh_connection = true,
        /* An address that the operator wrote down is as good as named in allow_hosts. */
        .may_connect = webhook->endpoint.url ? NULL : may_connect,
    };

    delivery->transfer =
        http_start(delivery->sender->webhooks->client, &outgoing, &handlers, delivery);
}

static void deliver(void *arg, const struct outbox_row *row)
{
    struct sender *sender = arg;
    struct delivery *delivery;

    LIST_FOREACH (delivery, &sender->deliveries, link)
        if (strcmp(delivery->id, row->id) == 0)
            return;
    if (sender->count == MAX_IN_FLIGHT)
        return;
    delivery = xalloc(sizeof(*delivery));
    *delivery = (struct delivery){.sender = sender,
                                  .id = xstrdup(row->id),
                                  .run = xstrdup(row->run),
                                  .url = xstrdup(row->url),
                                  .failures = row->failures};
    LIST_INSERT_HEAD(&sender->deliveries, delivery, link);
    sender->count++;
    post(delivery, row->body);
}

static void on_prompt(evutil_socket_t fd, short what, void *arg)
{
    struct webhooks *webhooks = arg;
    struct delivery *delivery;
    struct error err;

    for (size_t i = 0; i < webhooks->list.count; i++) {
        struct sender *sender = &webhooks->senders[i];
        LIST_FOREACH (delivery, &sender->deliveries, link)
            if (delivery->unsaved)
                save(delivery);
        /* A run's clock may be a moment ahead of this one. */
        if (sender->count < MAX_IN_FLIGHT &&
            outbox_due(store_loop_db(webhooks->store), sender->webhook->name, clock_unix_ms() + 5,
                       MAX_IN_FLIGHT, deliver, sender, &err) < 0)
            log_error(NULL, "cannot read the outbox: %s", err.message);
    }
}

struct webhooks *webhooks_new(struct event_base *base, struct json config, struct error *err)
{
    struct webhook_list list = {0};

    if (webhook_list_read(config, &list, err) < 0) {
        webhook_list_free(&list);
        return NULL;
    }
    struct webhooks *webhooks = xalloc(sizeof(*webhooks));
    *webhooks = (struct webhooks){
        .config = config,
        .list = list,
        .senders = xalloc((list.count + 1) * sizeof(struct sender)),
        .client = http_client_new(base),
        .poll = event_new(base, -1, EV_PERSIST, on_prompt, webhooks),
        .prompt = event_new(base, -1, 0, on_prompt, webhooks),
    };
    for (size_t i = 0; i < list.count; i++)
        webhooks->senders[i] = (struct sender){.webhooks = webhooks, .webhook = &list.items[i]};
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
        log_error(NULL, "cannot tidy the outbox: %s", err->message);
}

void webhooks_start(struct webhooks *webhooks, struct store *store)
{
    struct timeval interval = clock_timeval(POLL_MS);

    webhooks->store = store;
    store_write(store, remove_orphans, on_orphans_removed, webhooks);
    if (webhooks->list.count)
        event_add(webhooks->poll, &interval);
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
    for (size_t i = 0; i < webhooks->list.count; i++) {
        for (struct delivery *at = LIST_FIRST(&webhooks->senders[i].deliveries), *next; at;
             at = next) {
            next = LIST_NEXT(at, link);
            delivery_free(at);
        }
    }
    event_free(webhooks->poll);
    event_free(webhooks->prompt);
    http_client_free(webhooks->client);
    webhook_list_free(&webhooks->list);
    free(webhooks->senders);
    free(webhooks);
}
