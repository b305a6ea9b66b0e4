/*
 * Concurrency keys. The database says who holds each (storage/index/queue.h). A run that has been
 * given a slot takes its key in a commit, and starts only once that is durable. Each commit that
 * may change whose turn it is also finds that out, and those runs join the queue. A ticket is only
 * a hint: one that is out of date costs a refusal.
 */
#include "server/runner/internal.h"

#include "base/mem.h"

#include <stdio.h>
#include <string.h>

struct ready_run {
    char id[ID_SIZE];
    struct queue_place place;
};

bool concurrency_lacks_key(const struct loaded_run *run)
{
    const struct record *record = run->record;

    return run->key.exists && !run->key.held && !record->begun && record->status == RUN_QUEUED;
}

bool concurrency_keeps_slot(const struct loaded_run *run)
{
    return (run->key.wanted || run->key.taking) && !run->stalled;
}

void concurrency_begin_commit(struct loaded_run *run)
{
    run->key.taking = run->key.wanted;
    run->key.wanted = false;
}

static int64_t unix_ms(const struct loaded_run *run)
{
    return run->runner->env.clock->unix_ms(run->runner->env.arg);
}

static void note_ready(void *arg, const char *id, const char *project, struct queue_place place)
{
    struct loaded_run *run = arg;
    struct ready_run *ready = array_push(run->key.ready, run->key.ready_count);

    snprintf(ready->id, sizeof(ready->id), "%s", id);
    ready->place = place;
}

int concurrency_find_ready(struct db *db, struct loaded_run *run, struct error *err)
{
    return queue_index_find_for_key(db, run->id, unix_ms(run), note_ready, run, err);
}

int concurrency_store(struct db *db, struct loaded_run *run, struct error *err)
{
    enum run_status status = run->commit.status;

    if (!run->key.exists || status == RUN_RUNNING || status == RUN_WAITING)
        return 0;
    int taken = run->key.taking ? queue_index_take_key(db, run->id, unix_ms(run), err) : 0;
    run->key.taken = taken > 0;
    return taken < 0 ? -1 : concurrency_find_ready(db, run, err);
}

void concurrency_queue_ready(struct loaded_run *run, bool stored)
{
    for (int i = 0; stored && i < run->key.ready_count; i++) {
        const struct ready_run *ready = &run->key.ready[i];
        if (strcmp(ready->id, run->id) != 0 || (!run->has_slot && !run->disk.blocked))
            queue_add(run->runner->queue, run->queue, ready->id, ready->place);
    }
    free(run->key.ready);
    run->key.ready = NULL;
    run->key.ready_count = 0;
}

void concurrency_end_commit(struct loaded_run *run, bool stored)
{
    bool taken = stored && run->key.taken, refused = stored && run->key.taking && !taken;

    run->key.held |= taken;
    run->key.wanted = !run->key.held && (run->key.wanted || (run->key.taking && !stored));
    run->key.taking = run->key.taken = false;
    if (taken && run->has_slot)
        scheduler_give_slot(run);
    concurrency_queue_ready(run, stored);
    if (refused)
        waking_on_committed(run, run->commit.status, 0);
}
