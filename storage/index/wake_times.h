/* The index of the times at which runs are due, in Unix milliseconds. runs_insert() and
 * runs_update() write it. */
#pragma once

#include "base/error.h"
#include "base/id.h"

#include <stdint.h>

struct db;

/* With no `number`, it is before every run that is due at that time. */
struct wake_place {
    int64_t at, number;
};

struct wake_time {
    struct wake_place place;
    char run[ID_SIZE];
};

/* Gives up to `most` of the project's next after a place, in order, among the runs whose priority
 * has the sign `band`. Returns how many; or -1. */
int wake_times_after(struct db *db, const char *project, int band, struct wake_place after,
                     struct wake_time *found, int most, struct error *err);
/* Visits each project that has any, at the cost of one search for each. */
int wake_times_projects(struct db *db, void (*visit)(void *arg, const char *project), void *arg,
                        struct error *err);
