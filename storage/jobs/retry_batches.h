/* Batches of retries, and the runs in each. */
#pragma once

#include "base/id.h"
#include "base/json/json.h"

struct db;

/* When read, it is borrowed until the visitor returns. */
struct retry_batch {
    const char *id, *project, *author;
    const char *status;  /* "running", "finished", "stopped" or "cancelled". */
    const char *request; /* A digest of what was asked. */
    int64_t at, ended_at;
    const char *cancelled_by;
    int64_t next_us;      /* The Unix time in microseconds at which a retry may next start. */
    struct json settings; /* The members of the API's batch that never change. */
    struct json order;    /* The body of each retry. */
};

/* retry_batches_items() has these numbers in its SQL. */
enum item_state {
    ITEM_PENDING,
    ITEM_RUNNING, /* Or queued, or waiting for its model. */
    ITEM_WAITING, /* For a decision, itself or in a sub-agent. */
    ITEM_SUCCEEDED,
    ITEM_FAILED, /* Also if it succeeded despite a write that did not go through. */
    ITEM_CANCELLED,
    ITEM_SKIPPED,
    ITEM_STATE_COUNT,
};

/* NULL-terminated. */
extern const char *const item_state_names[];

/* Borrowed likewise. */
struct retry_item {
    int64_t position; /* From 1. */
    const char *run;
    const char *retry; /* "" until it has started. */
    enum item_state state;
    bool as_before;    /* It failed for the cause that its run did. */
    bool departed;     /* A write waited, though the forecast was that none would. */
    const char *key;   /* Its concurrency key, or "". */
    struct json error; /* Why it was skipped. */
};

/* Each returns 0 to go on, 1 to stop, or -1 to fail. */
typedef int retry_batch_visitor(void *arg, const struct retry_batch *batch, struct error *err);
typedef int retry_item_visitor(void *arg, const struct retry_item *item, struct error *err);

int retry_batches_insert(struct db *db, const struct retry_batch *batch, struct error *err);
/* `error` is absent unless the run is skipped. Does nothing if the run has been deleted. */
int retry_batches_add(struct db *db, const char *batch, int64_t position, const char *run,
                      bool will_ask, struct json error, struct error *err);
/* Finds the latest batch that was asked for so. Returns whether there is one; or -1. */
int retry_batches_find(struct db *db, const char *project, const char *request, bool only_running,
                       char id[ID_SIZE], struct error *err);

/* These two fail with `not_found`. */
int retry_batches_check_project(struct db *db, const char *project, const char *id,
                                struct error *err);
int retry_batches_get(struct db *db, const char *project, const char *id,
                      retry_batch_visitor *visit, void *arg, struct error *err);
/* Newest first. `before` is an id, or NULL. */
int retry_batches_list(struct db *db, const char *project, const char *before,
                       retry_batch_visitor *visit, void *arg, struct error *err);
/* Of every project. */
int retry_batches_running(struct db *db, retry_batch_visitor *visit, void *arg, struct error *err);
/* Those after that position, in order. Finding `departed` reads journals, and so is optional. */
int retry_batches_items(struct db *db, const char *batch, int64_t after, bool with_departures,
                        retry_item_visitor *visit, void *arg, struct error *err);

/* Notes the item's retry, or else why it has none. */
int retry_batches_note(struct db *db, const char *batch, int64_t position, const char *retry,
                       struct json error, struct error *err);
int retry_batches_set_next(struct db *db, const char *batch, int64_t next_us, struct error *err);
/* Changes nothing unless it is running. `author` may be NULL. */
int retry_batches_end(struct db *db, const char *batch, const char *status, const char *author,
                      int64_t at, struct error *err);
