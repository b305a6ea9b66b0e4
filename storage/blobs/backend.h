/* Where published blobs are kept. For storage/blobs.c, which drafts them and checks digests. */
#pragma once

#include "storage/blobs.h"

#include <stdatomic.h>

struct blob_connections;

struct blobs {
    const struct blob_backend *backend;
    char *directory;
    char *drafts;
    struct offload *pool;
    struct reserve *reserve;
    struct blob_connections *connections; /* With a shared store. */
    atomic_int *publishing;               /* Apart, since drafts may change nothing else. */
};

/* A file of the data directory, with either back end. */
struct blob_draft {
    const struct blobs *blobs;
    char *path; /* NULL while there is no file to remove. */
    int fd;
    bool counted;
    int64_t expected;  /* Until there is room for it. */
    int64_t published; /* How many of its bytes. */
    struct sha256 *hash;
    struct blob blob;
};

struct blob_source {
    const struct blobs *blobs;
    struct blob blob;
    int64_t offset;
    int fd;
    struct sha256 *hash;
    bool ended;
};

struct blob_backend {
    /* As blob_draft_publish_part(). Replaces a blob of the same digest, which mends it. */
    int (*publish)(struct blob_draft *draft, struct error *err);
    /* Appends exactly the `len` bytes at the source's offset, which are one piece. */
    int (*read)(struct blob_source *source, size_t len, struct buf *out, struct error *err);
};

extern const struct blob_backend blobs_in_directory, blobs_in_database;

struct blob_connections *blob_connections_new(struct store *store);
void blob_connections_free(struct blob_connections *connections);

/* These return -1. */
int blob_draft_cannot_write(const struct blob_draft *draft, struct error *err);
int blob_source_damaged(const struct blob_source *source, const char *problem, struct error *err);
