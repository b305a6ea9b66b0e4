/* The calls of past runs, for trying rules on them. */
#pragma once

#include "server/journal/record.h"

struct db;

/* Borrowed until the visitor returns. */
struct past_call {
    const char *run, *family;
    struct json created; /* The data of its run's run.created. */
    struct json request,
        outcome; /* Of call.requested; and of call.finished, unless it succeeded. */
    enum call_status status;
    bool refused; /* It is a write that did not take place. */
    int64_t at;
    int64_t rowid; /* Of its request, as sources_put_unseen() takes one. */
};

typedef int past_call_visitor(void *arg, const struct past_call *call, struct error *err);

/* Visits, oldest first, the latest `most` calls of the project's latest `runs` runs. Leaves out
 * those that a record answered, sub-agents' tasks, replays and imported runs. */
int past_calls_visit(struct db *db, const char *project, int64_t runs, int64_t most,
                     past_call_visitor *visit, void *arg, struct error *err);
