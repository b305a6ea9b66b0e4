/*
 * What servers tell each other about a forwarded request. It goes in one header, encrypted under a
 * secret that only they have, so no client can forge it. The reply has the same header, with
 * the exchange's name, which only a peer can have read. For use within server/http/cluster/.
 */
#pragma once

#include "base/io/http_client.h"
#include "server/cluster/cluster.h"
#include "server/http/request.h"

#define PEER_HEADER "Reprise-Forwarded"
#define NOTICE_PATH "/cluster/notices"

/* Sent after the request, in one of its own. The values go between servers. */
enum notice {
    NOTICE_NONE = 0,
    NOTICE_LET_GO = 1,      /* The forwarder is stopping, so the request is not to be held. */
    NOTICE_DELIVERED = 2,   /* The client has the whole reply. */
    NOTICE_UNDELIVERED = 3, /* It may not. */
    NOTICE_CLIENT_LEFT = 4, /* It has hung up. A closed connection alone may be a dead forwarder. */
};

struct peer_claim {
    char exchange[ID_SIZE]; /* Names one sending of one request. */
    enum notice notice;
    bool over_tls; /* The client's connection. */
    bool let_go;   /* As NOTICE_LET_GO. */
};

/* Calls `quiet` whenever the last notice that was being sent has gone. */
struct peers *peers_new(struct event_base *base, const char *secret, void (*quiet)(void *arg),
                        void *arg);
/* Once every transfer from peers_send() has ended. Drops the notices that have not been sent. */
void peers_free(struct peers *peers);

/* Sends `message`, whose `url` is a path, straight to the peer, and at most once. */
struct http_transfer *peers_send(struct peers *peers, const struct peer *peer,
                                 const struct peer_claim *claim, const char *request_id,
                                 const struct http_outgoing *message,
                                 const struct http_handlers *handlers, void *arg);
/* 1 if a peer sent the request, 0 if a client did; or -1 if it only says that a peer did. */
int peers_read_claim(const struct peers *peers, const struct request *request,
                     struct peer_claim *claim, struct error *err);

/* A notice that is yet to be decided. Either of the next two functions sends and frees it. */
struct pending_notice *notice_new(struct peers *peers, const struct peer *peer,
                                  const char *exchange, const char *request_id);
void notice_send(struct pending_notice *pending, enum notice notice);
delivery_done notice_delivery;
bool peers_are_quiet(const struct peers *peers);

/* For the holder: calls `done` once, never before this returns, with what the forwarder's last
 * notice of the exchange `name` says; or with DELIVERY_UNKNOWN if none comes for some seconds. */
void peers_await(struct peers *peers, const char *name, delivery_done *done, void *arg);
/* A notice can overtake its request, so one that nobody awaits is kept for as long. */
void peers_note(struct peers *peers, const char *name, enum notice notice);
/* Whether NOTICE_LET_GO is among those. */
bool peers_have_let_go(const struct peers *peers, const char *name);
/* Ends each wait with what is known now. */
void peers_end_waits(struct peers *peers);
