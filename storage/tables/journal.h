/* The events of each run, and their seals. */
#pragma once

#include "base/json/json.h"

struct db;

/* When read, it is borrowed until the visitor returns, and `data` has not been validated. */
struct stored_event {
    const char *run;
    int64_t seq;
    const char *type;
    int64_t at;
    const char *hash;
    bool in_ledger;
    const char *data;
    size_t data_len;
};

/* Returns 0 to go on, 1 to stop, or -1 to fail. */
typedef int event_visitor(void *arg, const struct stored_event *event, struct error *err);

int journal_append(struct db *db, const struct stored_event *event, struct error *err);
/* Visits the run's events whose number is above `after`, in order. */
int journal_read(struct db *db, const char *run, int64_t after, event_visitor *visit, void *arg,
                 struct error *err);
/* Visits the ledger events of every run of the family, oldest run first. */
int journal_read_ledger(struct db *db, const char *family, event_visitor *visit, void *arg,
                        struct error *err);

/* Both are hexadecimal. */
struct seal {
    char public_key[65];
    char signature[129];
};

int journal_add_seal(struct db *db, const char *run, const struct seal *seal, struct error *err);
/* The caller frees `*seals`, even on failure. */
int journal_read_seals(struct db *db, const char *run, struct seal **seals, size_t *count,
                       struct error *err);
