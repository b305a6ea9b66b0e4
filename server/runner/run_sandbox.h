/*
 * A sandbox with its run's files. This stands between the driver and sandbox.h: it sends the inputs
 * before it passes on `ready`, and stores a step's files before it passes on `done`. So the machine
 * sees only lists of files, whose blobs are already durable. Callbacks follow sandbox.h's rules.
 */
#pragma once

#include "server/journal/record.h"
#include "server/sandbox/sandbox.h"

struct blobs;
struct transfer;

struct transfer_handlers {
    /* For a run with inputs, the `limits` of `ready` say how "inputs" are kept from change.
     * `closed` may also have the code of a failure to read or store a blob. */
    struct sandbox_handlers sandbox;
    /* Comes just before the `done` frame of a step that left files, with what intake_finish()
     * writes. May not free the transfer. */
    void (*captured)(void *arg, struct json files);
};

/* Acquires a sandbox. `record` and `handlers` must outlive the transfer. */
struct transfer *transfer_new(struct sandbox_pool *pool, const struct sandbox_spec *spec,
                              struct blobs *blobs, const struct record *record,
                              const struct transfer_handlers *handlers, void *arg);
/* As sandbox_send(). A `cpu_seconds` above 0 marks an `exec` frame, and is the step's allowance. */
void transfer_send(struct transfer *transfer, struct json header, const char *body, size_t len,
                   double cpu_seconds);
/* As sandbox_is_missing(). */
bool transfer_is_missing(const struct transfer *transfer);
/* As sandbox_release(). */
void transfer_free(struct transfer *transfer);
