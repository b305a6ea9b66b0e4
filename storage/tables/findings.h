/* Notes on runs and steps. They live beside the journal, which is sealed when its run ends. */
#pragma once

#include "base/error.h"

#include <stdint.h>

struct db;

/* When read, it is borrowed until the visitor returns. */
struct finding {
    const char *id;
    const char *run;
    int64_t step; /* Or 0. */
    const char *author;
    int64_t at;
    const char *text;
};

/* Any member but the project may be NULL. */
struct finding_filter {
    const char *project;
    const char *run;
    const char *search;
    const char *before; /* An id. */
};

/* Returns 0 to go on, or 1 to stop. */
typedef int finding_visitor(void *arg, const struct finding *finding);

/* Fails with `too_many_findings` if the run has `most` already. */
int findings_insert(struct db *db, const struct finding *finding, int most, struct error *err);
/* Newest first. */
int findings_list(struct db *db, const struct finding_filter *filter, finding_visitor *visit,
                  void *arg, struct error *err);
