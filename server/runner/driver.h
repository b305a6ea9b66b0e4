/*
 * Connects one run's machine to the world: stores its events, carries out its commands and feeds
 * back the answers. A driver exists only while its run is in memory. For this folder alone.
 */
#pragma once

#include "server/journal/seal.h"
#include "server/machine/machine.h"
#include "server/request/projects.h"
#include "server/runner/preview.h"
#include "server/runner/runner.h"

struct driver;

/* What every driver shares. The callbacks get the driver's `owner`. */
struct driver_host {
    const struct runner_parts *parts;
    const struct seal_key *key;
    struct previewer *previewer;
    /* The machine has had an input. May give it another, but may not free the driver. */
    void (*changed)(void *owner);
    /* A commit has ended, with the run in `status` if there is no error. */
    void (*committed)(void *owner, enum run_status status, const struct error *err);
    /* Has a sub-agent started or cancelled, on a later turn of the loop. */
    void (*order_child)(void *owner, const struct call *call, bool cancel);
    /* Nothing is left to do, or the run could not be created. Must free the driver. */
    void (*finished)(void *owner);
};

/* Places a new run in a project, and makes its creation conditional on an Idempotency-Key. */
struct claim {
    const char *project; /* Outlives the driver. */
    char *key;
    char request[DIGEST_SIZE];
};

/* Takes `record`, `tape` and the claim's key. `claim` is NULL unless the run is new; its `key`
 * may be NULL. Nothing happens before driver_pump(). */
struct driver *driver_new(const struct driver_host *host, void *owner,
                          const struct catalog *catalog, struct record *record, struct record *tape,
                          struct ledger *ledger, struct claim *claim);
/* No commit may be under way. Acknowledgements still owed are failed. */
void driver_free(struct driver *driver);

struct machine *driver_machine(struct driver *driver);
const struct record *driver_record(const struct driver *driver);
/* Whether the last commit failed, and is waiting to be tried again. */
bool driver_stalled(const struct driver *driver);
/* Calls `done` from a later driver_pump(), once the events so far are durable. */
void driver_acknowledge(struct driver *driver, runner_done *done, void *arg);
/* Acts on what the machine has put out. Call after each input. May free the driver. */
void driver_pump(struct driver *driver);
