/*
 * A sandbox with its run's files. This stands between the driver and sandbox.h: it sends the inputs
 * before it passes on `ready`, or the step that first sees them; stores a step's files before it
 * passes on `done`; and moves the parts of checkpoints. So the machine sees only lists of blobs
 * that are already durable: the body of a `checkpoint` frame becomes the list of the parts that
 * came with it. Callbacks follow sandbox.h's rules.
 */
#pragma once

#include "server/journal/record.h"
#include "server/sandbox/sandbox.h"

struct blobs;
struct run_sandbox;

struct run_sandbox_handlers {
    /* For a run with inputs, the `limits` of `ready` say how "inputs" are kept from change.
     * `closed` may also have the code of a failure to read a blob. */
    struct sandbox_handlers sandbox;
    /* Comes just before the `done` frame of a step that left files, with what output_files_finish()
     * writes. May not free the run_sandbox. */
    void (*captured)(void *arg, struct json files);
    /* The disk has failed, or lacks room for `bytes`. If the sandbox is `lost`, this is in place of
     * `closed`. Otherwise the worker waits, and the end of the next pause is the next try. May not
     * free the run_sandbox. */
    void (*blocked)(void *arg, const struct error *why, int64_t bytes, bool lost);
    /* From `begun` until the next call without it, blobs are stored that a frame is yet to name. */
    void (*storing)(void *arg, bool begun);
};

/* Acquires a sandbox. `project`, `record` and `handlers` must outlive the run_sandbox. */
struct run_sandbox *run_sandbox_new(struct sandbox_pool *pool, const struct sandbox_spec *spec,
                                    struct blobs *blobs, const char *project,
                                    const struct record *record,
                                    const struct run_sandbox_handlers *handlers, void *arg);
/* As sandbox_send(). A `cpu_seconds` above 0 is a new allowance. */
void run_sandbox_send(struct run_sandbox *run_sandbox, struct json header, double cpu_seconds);
/* Gives it to a follow-up, whose inputs begin with those of the run before. */
void run_sandbox_move(struct run_sandbox *run_sandbox, const struct record *record, void *arg);
/* As sandbox_pause(). While it is paused, the record may change on another thread. */
void run_sandbox_pause(struct run_sandbox *run_sandbox, bool paused);
/* As sandbox_is_missing(). */
bool run_sandbox_is_missing(const struct run_sandbox *run_sandbox);
/* As sandbox_release(). */
void run_sandbox_free(struct run_sandbox *run_sandbox);
