/* Webhook messages that are still to be delivered. */
#pragma once

#include "base/json/json.h"

struct db;

/* When read, it is borrowed until the visitor returns. */
struct outbox_row {
    const char *id;
    const char *run;
    const char *webhook; /* Its name in the configuration. */
    const char *url;     /* The run's own, or "". */
    const char *body;
    int64_t failures;
    int64_t due_at;
};

typedef void outbox_visitor(void *arg, const struct outbox_row *row);

int outbox_add(struct db *db, const struct outbox_row *row, struct error *err);
/* Visits up to `limit` of that webhook's messages that are due, longest due first. */
int outbox_due(struct db *db, const char *webhook, int64_t now, int64_t limit,
               outbox_visitor *visit, void *arg, struct error *err);
/* Counts a failure. */
int outbox_postpone(struct db *db, const char *id, int64_t due_at, struct error *err);
int outbox_remove(struct db *db, const char *id, struct error *err);
/* Removes what fell due before `before`, unless the object `webhooks` has its webhook's name. */
int outbox_remove_orphans(struct db *db, struct json webhooks, int64_t before, struct error *err);
int outbox_count(struct db *db, int64_t *count, struct error *err);
