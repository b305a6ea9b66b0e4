/* Why a run went wrong, in words that runs which went wrong alike have in common. No I/O. */
#pragma once

#include "server/journal/record.h"

#define CAUSE_SIZE 240

struct cause {
    char text[CAUSE_SIZE]; /* One line of UTF-8, without ids and numbers. */
    int step;              /* Of the run's own turn. It may be one that never began. */
    int call;              /* The call that went wrong, or 0. */
    /* The target of a write that never went through, if that is the cause. The write is the call's,
     * or its sub-agent's. Borrowed from the record. */
    struct json lost_write;
};

/* Whether the run failed, or succeeded despite a write that never went through; if so, gives its
 * first cause. False for a trial, and for a run that was cancelled or has not ended. A lean record
 * will do. */
bool cause_find(const struct record *record, struct cause *cause);
