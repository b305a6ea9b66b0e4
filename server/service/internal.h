/*
 * What the files of the service share.
 *
 *   service.c     its life: opening, signals, running, reopening and closing
 *   resources.c   what it opens first: configuration, store, corpora, address and sandboxes
 *   keys.c        the keys that it authenticates, signs and encrypts with
 *   wiring.c      the runner, the jobs and the routes
 *   reload.c      a change of configuration, and telling other servers of it
 *   shutdown.c    draining and handing over
 *   membership.c  the URL at which other servers reach it
 */
#pragma once

#include "api/api.h"
#include "base/mem.h"
#include "server/config.h"
#include "server/generations.h"
#include "server/http/address.h"
#include "server/notify/observer.h"
#include "server/runner/environment.h"
#include "server/runner/runner.h"
#include "server/service/service.h"
#include "web/web.h"

#define SERVICE_SIGNALS 3

struct service {
    struct service_options options;
    struct config config;
    struct buf corpora;
    struct services parts;
    struct generations *generations;
    struct notifiers notifiers;
    struct runner_observer observer;
    struct environment *environment;
    struct projects *projects;
    struct seal_key *key;
    struct credential_key *credential_key;
    struct live *live;
    struct http_client *client;
    struct api api;
    struct web web;
    struct route_table tables[4];
    struct auth auth;
    char *new_key_path; /* If this start made the key. */
    struct address address;
    int socket; /* The listener has a copy. */
    char *url, *advertised;
    struct listener *listener;
    struct event *signals[SERVICE_SIGNALS];
    struct tls *tls;
    struct shutdown *shutdown;
    bool is_deposed, is_reopening;
    bool had_terminal;
    bool phase_ended;
    bool hung_up; /* A SIGHUP has yet to be acted on. */
};

/* Whatever these have opened when they fail is left to service_close(). */
int service_open_resources(struct service *service, struct error *err);
int service_load_shared_keys(struct service *service, struct error *err);
int service_load_own_keys(struct service *service, struct error *err);
int service_wire(struct service *service, struct error *err);
int service_listen(struct service *service, struct error *err);

/* Joins the other servers if `err` is given, and else tells them what has changed. */
int service_describe(struct service *service, struct error *err);
/* Serves all who have asked so far. It runs the loop, so whoever asks meanwhile needs another. */
void service_reload(struct service *service);
