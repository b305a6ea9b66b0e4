/*
 * Which projects this server runs, and where the others are. A server whose store is not shared
 * holds every project, for as long as it lives. All on the event loop.
 */
#pragma once

#include "base/error.h"

#include <stdbool.h>

struct cluster;
struct event_base;
struct store;

/* Another server. */
struct peer {
    const char *url;
    const char *tls_key; /* As CURLOPT_PINNEDPUBLICKEY takes it, or "". */
};

enum lease_place {
    LEASE_HERE,
    LEASE_ELSEWHERE,
    LEASE_MOVING, /* Nobody serves it for the moment. */
};

/* As last read from the database. With LEASE_ELSEWHERE, fills in `holder`, which is valid until
 * the loop next runs. */
enum lease_place cluster_locate(const struct cluster *cluster, const char *project,
                                struct peer *holder);
/* Whether it is here, and is not being handed over: only then may work in it begin. */
bool cluster_holds(const struct cluster *cluster, const char *project);
/* Reads the leases again, and sees to it that the project gets a holder if it has none. Calls
 * `done` once, after this returns and within a second or so, whatever came of it. */
void cluster_refresh(struct cluster *cluster, const char *project, void (*done)(void *arg),
                     void *arg);

/* A part of the server that works on projects. Any function may be NULL. */
struct lease_observer {
    /* The project is now here: take up what is stored of it. */
    void (*taken)(void *arg, const char *project);
    /* It is being handed over: wind down its work. */
    void (*leaving)(void *arg, const char *project);
    /* Asked until it is true. The lease is given up only when all say so. */
    bool (*has_left)(void *arg, const char *project);
    void *arg;
};

/* Copies the observer, whose `arg` must last until the cluster is freed. */
void cluster_observe(struct cluster *cluster, const struct lease_observer *observer);

struct cluster *cluster_new(struct event_base *base, struct store *store);
/* Completes every refresh first. Accepts NULL. */
void cluster_free(struct cluster *cluster);
