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
    const char *receiver; /* Its project, a space, and what names the place that it goes to. */
};

typedef void outbox_visitor(void *arg, const struct outbox_row *row);

int outbox_add(struct db *db, const struct outbox_row *row, struct error *err);
/* Appends each receiver that has a message due, and a NUL, in random order. Takes time by the
 * number of receivers, and not of messages. */
int outbox_receivers(struct db *db, int64_t now, struct buf *names, struct error *err);
/* Of the receiver's 256 messages that are longest due, visits the first whose id and URL are not in
 * the array `except`. Returns whether there was one; or -1. */
int outbox_next(struct db *db, const char *receiver, int64_t now, struct json except,
                outbox_visitor *visit, void *arg, struct error *err);
/* Counts a failure. */
int outbox_postpone(struct db *db, const char *id, int64_t due_at, struct error *err);
int outbox_remove(struct db *db, const char *id, struct error *err);
/* Removes what fell due before `before`, unless the object `webhooks` has its webhook's name. */
int outbox_remove_orphans(struct db *db, struct json webhooks, int64_t before, struct error *err);
int outbox_count(struct db *db, int64_t *count, struct error *err);
