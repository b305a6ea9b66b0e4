/* Tells other services that a run has ended, is waiting, or has failed in a new way, by way of the
 * outbox. On the loop. */
#pragma once

#include "server/request/webhook_config.h"

struct cluster;
struct db;
struct event_base;
struct store;
struct webhooks;

/* `config` is as for webhook_list_read(). */
struct webhooks *webhooks_new(struct event_base *base, struct json config, struct error *err);
/* Begins with what an earlier process left undelivered. Sends only for the projects that are held.
 */
void webhooks_start(struct webhooks *webhooks, struct store *store, struct cluster *cluster);
/* Call before the store closes. A message in flight is sent again at the next start. */
void webhooks_free(struct webhooks *webhooks);
const struct webhook_list *webhooks_list(const struct webhooks *webhooks);

/* The messages that one commit owes. */
struct notices;

/* For the record's events numbered above `after`; NULL if they call for none. */
struct notices *notices_new(struct webhooks *webhooks, const char *project,
                            const struct record *record, int64_t after);
/* Call in the store_write() job that stores those events. These three take NULL. */
int notices_store(struct db *db, struct notices *notices, struct error *err);
/* Whether that found the run to be the only open failure with its cause. */
bool notices_tell_of_new_cause(const struct notices *notices);
/* Call when that job has ended, which starts their delivery. */
void notices_release(struct notices *notices);
