/* The run of each chat completion that has no idempotency key, until its reply is delivered.
 * `server` names one start of a server, so a crash leaves every row with nobody waiting. */
#pragma once

#include "base/error.h"
#include "base/id.h"

#include <stdint.h>

struct db;

/* Only the request that took a row last can change it: how an earlier one ended says nothing about
 * the reply that the client now waits for. */
struct chat_hold {
    char run[ID_SIZE];
    int64_t epoch; /* 0 for the request that made the run. */
};

int chats_add(struct db *db, const char *run, const char *identity, const char *server,
              struct error *err);
/*
 * Has `server` wait for a run with that identity, which is unfinished or has ended lately. Only
 * a request that `is_retry` takes one whose client still seems to wait, or has hung up. Returns
 * whether there is one; or -1.
 */
int chats_take(struct db *db, const char *identity, const char *server, bool is_retry, int64_t now,
               struct chat_hold *hold, struct error *err);
/* Nobody waits for it any more. `left_at` is 0 unless its client has hung up. */
int chats_release(struct db *db, const struct chat_hold *hold, int64_t left_at, struct error *err);
int chats_delete(struct db *db, const struct chat_hold *hold, struct error *err);
