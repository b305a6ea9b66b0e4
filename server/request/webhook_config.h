/* The webhooks that the operator configured. They never change, so any thread may read them. */
#pragma once

#include "base/io/endpoint.h"
#include "server/journal/record.h"

#define WEBHOOK_NEW_CAUSE "failure.new_cause"

struct host_port;
struct ip;

struct webhook {
    char *name;
    struct endpoint endpoint; /* Its `url` is NULL if each run brings its own. */
    struct json allow_hosts;  /* For such URLs. */
    struct json events, projects;
    struct buf *keys;
    size_t key_count;
};

/* Starts as `{0}`. */
struct webhook_list {
    struct webhook *items;
    size_t count;
};

/* `config` is the configuration's "webhooks" object, or absent, and is borrowed. Call
 * webhook_list_free() whatever the outcome. */
int webhook_list_read(struct json config, struct webhook_list *list, struct error *err);
void webhook_list_free(struct webhook_list *list);
/* Checks the "webhook" of a request for a run, which may be absent. */
int webhook_list_check(const struct webhook_list *list, const char *project, struct json wanted,
                       struct error *err);

/* `type` is such as "run.failed". WEBHOOK_NEW_CAUSE goes only to one whose `events` name it. */
bool webhook_wants(const struct webhook *webhook, const char *project, const char *type);
/* Where a URL leads; false if it is not valid. */
bool webhook_destination(const char *url, struct host_port *to);
/* Whether a run's own URL may be sent to; and if `ip` is not NULL, at that address. */
bool webhook_allows(const struct webhook *webhook, const char *url, const struct ip *ip);
/* The value of the header webhook-signature. The caller frees it. */
char *webhook_sign(const struct webhook *webhook, const char *id, int64_t seconds,
                   const char *body);
