/* Sends blobs to a worker, one after another, as `piece` frames of which few are unanswered. */
#pragma once

#include "server/journal/files/manifest.h"

struct blob_reader;
struct blobs;
struct sandbox;

/* The last piece is on its way, or cannot be read. May start the next blob, or stop the sender. */
typedef void blob_sent(void *arg, const struct error *err);

/* The owner sets the first four members, which are borrowed, and zeroes the rest. */
struct blob_sender {
    struct sandbox *sandbox;
    struct blobs *blobs;
    const char *project;
    void *arg;
    blob_sent *sent;
    struct blob_reader *reader; /* NULL unless a blob is being sent. */
    bool reading;
    int untaken;
};

void blob_sender_start(struct blob_sender *sender, const struct blob *blob, blob_sent *sent);
/* For a `taken` frame. Fails if no piece is unanswered. */
int blob_sender_on_taken(struct blob_sender *sender);
/* At any time. No callback follows. */
void blob_sender_stop(struct blob_sender *sender);
