/* Blobs in a shared store's database. They have connections of their own, so that no commit or
 * query waits for a file. */
#include "storage/blobs/backend.h"

#include "storage/blobs/pieces.h"
#include "storage/db.h"
#include "storage/store.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#define CONNECTIONS 4

struct blob_connections {
    struct store *store;
    pthread_mutex_t mutex;
    pthread_cond_t returned;
    struct db *idle[CONNECTIONS]; /* A stack, so that only as many connect as are needed. */
    int idle_count;
};

struct blob_connections *blob_connections_new(struct store *store)
{
    struct blob_connections *connections =
        xnew(struct blob_connections, store, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER);

    while (connections->idle_count < CONNECTIONS)
        connections->idle[connections->idle_count++] = store_connect(store);
    return connections;
}

void blob_connections_free(struct blob_connections *connections)
{
    while (connections && connections->idle_count)
        db_close(connections->idle[--connections->idle_count]);
    free(connections);
}

static struct db *borrow(struct blob_connections *connections)
{
    pthread_mutex_lock(&connections->mutex);
    while (!connections->idle_count)
        pthread_cond_wait(&connections->returned, &connections->mutex);
    struct db *db = connections->idle[--connections->idle_count];
    pthread_mutex_unlock(&connections->mutex);
    return db;
}

static void give_back(struct blob_connections *connections, struct db *db)
{
    pthread_mutex_lock(&connections->mutex);
    connections->idle[connections->idle_count++] = db;
    pthread_cond_signal(&connections->returned);
    pthread_mutex_unlock(&connections->mutex);
}

int blobs_with_connection(const struct blobs *blobs, store_job *job, void *arg, struct error *err)
{
    struct blob_connections *connections = blobs->connections;
    struct db *db = borrow(connections);
    int status = -1;

    /* An idle connection learns of a restart only when it is used. */
    for (int tries = 0; tries < 2 && store_available(connections->store, err) == 0; tries++) {
        status = job(db, arg, err);
        if (status >= 0 || err->kind != ERR_UNAVAILABLE)
            break;
    }
    give_back(connections, db);
    return status;
}

static int store_part(struct db *db, void *arg, struct error *err)
{
    struct blob_draft *draft = arg;
    scoped_fd int fd = open(draft->path, O_RDONLY | O_CLOEXEC);

    if (fd < 0)
        return error_errno(err, "cannot read %s", draft->path);
    return blob_pieces_store_part(db, &draft->blob, fd, &draft->published, err);
}

static int publish(struct blob_draft *draft, struct error *err)
{
    return blobs_with_connection(draft->blobs, store_part, draft, err);
}

struct reading {
    const struct blob_source *source;
    size_t len;
    struct buf *out;
};

static int fetch_piece(struct db *db, void *arg, struct error *err)
{
    const struct reading *reading = arg;
    const struct blob_source *source = reading->source;
    size_t start = reading->out->len;
    int64_t size = blob_pieces_read(db, source->blob.digest, source->offset, reading->out, err);

    if (size == BLOB_ABSENT)
        return blob_source_damaged(source, "is missing from the database", err);
    if (size < 0)
        return -1;
    if (size != source->blob.size || reading->out->len - start != reading->len)
        return blob_source_damaged(source, "has changed in size", err);
    return 0;
}

static int read_piece(struct blob_source *source, size_t len, struct buf *out, struct error *err)
{
    return blobs_with_connection(source->blobs, fetch_piece, &(struct reading){source, len, out},
                                 err);
}

const struct blob_backend blobs_in_database = {publish, read_piece};
