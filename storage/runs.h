/* The index of runs. A lookup of one run fails with `not_found`. */
#pragma once

#include "base/id.h"
#include "base/json.h"

struct db;

/* When read, it is borrowed until the visitor returns. */
struct run_row {
    const char *id;
    const char *family;
    const char *kind;
    const char *status;
    int64_t wake_at;   /* Or 0. */
    struct json head;  /* An object. Written only by runs_insert(). */
    struct json state; /* An object. */
};

/* Returns 0 to go on, 1 to stop, or -1 to fail. */
typedef int run_visitor(void *arg, const struct run_row *row, struct error *err);

int runs_insert(struct db *db, const struct run_row *row, struct error *err);
int runs_update(struct db *db, const struct run_row *row, struct error *err);

int runs_get(struct db *db, const char *id, run_visitor *visit, void *arg, struct error *err);

/* Any member may be NULL. */
struct run_filter {
    const char *before; /* An id. */
    const char *status;
    const char *kind;
    const char *family;
    const char *search; /* Words, as storage/search.h reads them. */
};

/* Newest first; with `search`, by when they came to this server. */
int runs_list(struct db *db, const struct run_filter *filter, run_visitor *visit, void *arg,
              struct error *err);

struct run_brief {
    char id[ID_SIZE];
    char family[ID_SIZE];
    char status[16];
};

int runs_brief(struct db *db, const char *id, struct run_brief *brief, struct error *err);

typedef void run_id_visitor(void *arg, const char *id);

/* Oldest first. */
int runs_with_status(struct db *db, const char *status, run_id_visitor *visit, void *arg,
                     struct error *err);
/* A batch of the runs whose `wake_at` has come. */
int runs_due(struct db *db, int64_t now, run_id_visitor *visit, void *arg, struct error *err);

/* Gives an idempotency key to `run`. If the same request took it before, `run` becomes the id of
 * the run made then; if another did, this fails with `idempotency_key_reused`. */
int runs_claim_key(struct db *db, const char *author, const char *key, const char *request,
                   char run[ID_SIZE], struct error *err);
