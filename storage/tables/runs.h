/* The index of runs. A lookup of one run fails with `not_found`. */
#pragma once

#include "base/clock.h"
#include "base/id.h"
#include "base/json/json.h"
#include "server/policy/tool_outcome.h"
#include "storage/index/queue.h"

struct db;

/* When read, it is borrowed until the visitor returns. */
struct run_row {
    const char *id;
    const char *family;
    const char *kind;
    const char *status;
    int64_t wake_at;     /* Or 0. */
    struct json head;    /* An object. Written only by runs_insert(). */
    struct json state;   /* An object. */
    const char *project; /* Only when read. */
    /* In an outage, and only for runs_update(). */
    const char *awaited_model;
    int64_t retry_at;
    struct queue_place place; /* Only when written. runs_update() only raises its stage. */
};

/* Returns 0 to go on, 1 to stop, or -1 to fail. */
typedef int run_visitor(void *arg, const struct run_row *row, struct error *err);

int runs_insert(struct db *db, const char *project, int64_t at, const struct run_row *row,
                struct error *err);
int runs_update(struct db *db, const struct run_row *row, struct error *err);

/* Unless `project` is NULL, a run of another is not found. */
int runs_get(struct db *db, const char *project, const char *id, run_visitor *visit, void *arg,
             struct error *err);

/* Any member may be NULL. With no project, every project's runs come by id, and only `before`
 * counts. */
struct run_filter {
    const char *project;
    const char *before; /* A valid id. */
    const char *status;
    const char *waiting_for; /* "decision", or the reason of a wait that no decision ends. */
    const char *kind;
    const char *family;
    const char *search; /* Words, as storage/index/search.h reads them. */
    const char *agent;
    struct time_span created;
    struct json metadata; /* An object of strings, all of which must match. */
    const char *cause;
    /* Of a call that the run made. If both are given, of one and the same. */
    struct json target;
    bool by_write_outcome;
    enum write_outcome write_outcome;
    bool for_person; /* It waits for an approval, an answer, or word on a write in doubt. */
};

/* Newest first; with `search`, by when they came to this server. */
int runs_list(struct db *db, const struct run_filter *filter, run_visitor *visit, void *arg,
              struct error *err);

struct run_brief {
    char id[ID_SIZE];
    char family[ID_SIZE];
    char status[16];
    char project[NAME_SIZE];
};

int runs_brief(struct db *db, const char *id, struct run_brief *brief, struct error *err);

/* Of a sub-agent's run; "" for any other, and for one that is not here. */
int runs_parent(struct db *db, const char *id, char parent[ID_SIZE], struct error *err);

/* Fails alike for a run that is in another project and for one that does not exist. */
int runs_check_project(struct db *db, const char *project, const char *id, struct error *err);
/* Whether a project other than this one has a run of the family; or -1. */
int runs_family_elsewhere(struct db *db, const char *project, const char *family,
                          struct error *err);
/* For a write job that may add the family to a project. Until its commit, no other server can. */
int runs_lock_family(struct db *db, const char *family, struct error *err);

typedef void run_id_visitor(void *arg, const char *id);
typedef void run_place_visitor(void *arg, const char *id, const char *project);

/* Oldest first. */
int runs_with_status(struct db *db, const char *status, run_place_visitor *visit, void *arg,
                     struct error *err);
/* How many are queued, running or waiting, without reading them; or -1. */
int64_t runs_count_unfinished(struct db *db, const char *status, struct error *err);
/* Fails with ERR_RATE if the project has `most` runs that have not ended. */
int runs_check_room(struct db *db, const char *project, int64_t most, struct error *err);

typedef void awaiting_visitor(void *arg, const char *model, const char *run, int64_t retry_at);
/* For each model that runs wait for, up to `most` of them, soonest first. */
int runs_awaiting_models(struct db *db, int most, awaiting_visitor *visit, void *arg,
                         struct error *err);

/* With a run's id, the idempotency key of its one retry. No caller's key has a line break. */
#define RETRY_KEY "retry\n"

/* Gives an idempotency key to `run`. If the same request took it before, `run` becomes the id of
 * the run made then; if another did, this fails with `idempotency_key_reused`. */
int runs_claim_key(struct db *db, const char *project, const char *key, const char *request,
                   char run[ID_SIZE], struct error *err);
/* The same, but takes nothing. Returns whether the key has been taken; or -1. */
int runs_find_key(struct db *db, const char *project, const char *key, const char *request,
                  char run[ID_SIZE], struct error *err);
/* Fails with `already_retried` if the run has a retry. */
int runs_check_not_retried(struct db *db, const char *project, const char *id, struct error *err);
