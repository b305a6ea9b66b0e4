/*
 * Which projects this server runs, and where the others are. A server whose store is not shared
 * holds every project, for as long as it lives. All on the event loop.
 */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>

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
/* Reads the leases again, and takes the project if it is free and falls to this server. Calls
 * `done` once, after this returns and within a second or so, whatever came of it. */
void cluster_refresh(struct cluster *cluster, const char *project, void (*done)(void *arg),
                     void *arg);

/* What a handover of a project would interrupt. */
enum project_load {
    PROJECT_IDLE,
    PROJECT_RUNNING,
    PROJECT_WRITING, /* It would have to wait for a write in flight, or would fail a request. */
};

/* A part of the server that works on projects. Any function may be NULL. */
struct lease_observer {
    /* The project is now here: take up what is stored of it. */
    void (*taken)(void *arg, const char *project);
    /* It is being handed over: wind down its work. */
    void (*leaving)(void *arg, const char *project);
    /* Asked until it is true. The lease is given up only when all say so. */
    bool (*has_left)(void *arg, const char *project);
    void *arg;
    enum project_load (*load)(void *arg, const char *project);
    /* The database has gone away, or has come back. */
    void (*away)(void *arg, bool is_away);
    /* Others have taken this server's projects, and it can commit nothing more. Called once. */
    void (*deposed)(void *arg);
};

/* Copies the observer, whose `arg` must last until cluster_detach(). None is called if the store is
 * not shared. */
void cluster_observe(struct cluster *cluster, const struct lease_observer *observer);

/* From now on keeps this server's row alive, and lets writes leave only while that lasts. */
struct cluster *cluster_new(struct event_base *base, struct store *store, struct error *err);

/* What other servers need to know of this one. Copied. */
struct cluster_profile {
    struct peer address;
    const char *projects; /* Those of its configuration, with spaces between them. */
    bool paused;
};

/* Offers to hold projects, and runs the loop until it holds the free ones that fall to it. */
int cluster_join(struct cluster *cluster, const struct cluster_profile *profile, struct error *err);
/* After a reload. */
void cluster_describe(struct cluster *cluster, const struct cluster_profile *profile);
/* From the first call on, takes no project. While another server can take them, hands over those
 * that are idle, or with `at_once` all. Returns whether there are any left to hand over. */
bool cluster_leave(struct cluster *cluster, bool at_once);
/* Whether that has found another server. */
bool cluster_is_leaving(const struct cluster *cluster);
/* For how long the database has been away, or 0. */
int64_t cluster_away_ms(const struct cluster *cluster);
/* How many leases it has. */
int cluster_lease_count(const struct cluster *cluster);

/* Completes every refresh, and calls no observer from now on. These two accept NULL. */
void cluster_detach(struct cluster *cluster);
/* Gives up every lease. Call before the store closes, once no write can leave any more. */
void cluster_free(struct cluster *cluster);
