#include "server/http/download.h"

#include "base/log.h"
#include "server/http/cluster/gateway.h"
#include "server/http/connection/connection.h"

#include <ctype.h>
#include <event2/http.h>
#include <string.h>

struct sender {
    struct request *request; /* NULL once it is gone, while a read is still under way. */
    struct download download;
    char *disposition;
    int64_t size; /* -1 if it is not known. */
    struct store *store;
    bool held, started, reading;

    /* The reading job's own, until it ends. */
    struct buf piece;
    bool more;
};

static void sender_free(struct sender *sender)
{
    sender->request = NULL;
    if (sender->reading)
        return;
    sender->download.free(sender->download.source);
    buf_free(&sender->piece);
    free(sender->disposition);
    free(sender);
}

/* A plain name for old clients, then the exact one as RFC 8187 has it. */
static char *disposition_of(const char *name)
{
    scoped_free char *plain = xstrdup(name);
    scoped_free char *exact = evhttp_uriencode(name, -1, 0);

    for (char *at = plain; *at; at++)
        if (!isalnum((unsigned char)*at) && !strchr("._-", *at))
            *at = '_';
    return xprintf("attachment; filename=\"%s\"; filename*=UTF-8''%s", plain,
                   exact ? exact : plain);
}

static void stop(struct sender *sender, const struct error *err)
{
    struct request *request = sender->request;

    if (!sender->started) {
        request_fail(request, err);
    } else {
        if (request->connection)
            connection_stream_cut(request->connection);
        request_free(request);
    }
    sender_free(sender);
}

static void on_released(void *arg)
{
    struct error err;

    error_set(&err, ERR_UNAVAILABLE, "shutting_down", "the server is shutting down");
    stop(arg, &err);
}

/* Returns whether a body is to follow. */
static bool start(struct sender *sender)
{
    struct request *request = sender->request;

    sender->started = true;
    request_set_header(request, "Content-Type", sender->download.type);
    if (sender->disposition) {
        request_set_header(request, "Content-Disposition", sender->disposition);
        request_set_header(request, "Content-Security-Policy", "sandbox; default-src 'none'");
    }
    request_set_header(request, "X-Content-Type-Options", "nosniff");
    request_set_header(request, "Cache-Control", "no-store");
    return connection_stream_start(request->connection, 200, sender->size);
}

static void read_on(void *arg);

static void on_piece(void *arg, const struct error *err)
{
    struct sender *sender = arg;
    struct request *request = sender->request;

    sender->reading = false;
    if (!request) {
        sender_free(sender);
    } else if (err) {
        if (sender->started)
            log_error(NULL, "a reply was broken off: %s", err->message);
        stop(sender, err);
    } else if (!sender->started && !sender->more && !sender->disposition) {
        request_reply(request, 200, sender->download.type, &sender->piece);
        sender_free(sender);
    } else if (!sender->held && !request_hold(request, on_released, sender)) {
        on_released(sender);
    } else if (sender->more && !sender->piece.len) {
        sender->held = true;
        read_on(sender);
    } else {
        sender->held = true;
        bool wanted = sender->started || start(sender);
        if (wanted && sender->piece.len)
            request_stream_write(request, &sender->piece, sender->more ? read_on : NULL, sender);
        if (wanted && sender->more)
            return;
        connection_stream_end(request->connection);
        request_free(request);
        sender_free(sender);
    }
}

static int read_piece(struct db *db, void *arg, struct error *err)
{
    struct sender *sender = arg;
    int more = sender->download.read(db, sender->download.source, &sender->piece, err);

    sender->more = more > 0;
    return more;
}

static void read_on(void *arg)
{
    struct sender *sender = arg;
    store_read_function *queue =
        sender->download.is_long && !sender->held ? store_read_long : store_read_piece;

    sender->reading = true;
    queue(sender->store, sender->request->caller.project, read_piece, on_piece, sender);
}

static void begin(struct request *request, struct store *store, const struct download *download,
                  int64_t size)
{
    struct sender *sender =
        xnew(struct sender, request, *download,
             download->name ? disposition_of(download->name) : NULL, size, store);

    if (request->visit)
        gateway_detach(request);
    read_on(sender);
}

void download_reply(struct request *request, struct store *store, const struct download *download)
{
    begin(request, store, download, -1);
}

static int read_blob(struct db *db, void *source, struct buf *piece, struct error *err)
{
    return blob_source_read(source, piece, err);
}

static void free_blob(void *source)
{
    blob_source_free(source);
}

void download_blob(struct request *request, struct store *store, struct blobs *blobs,
                   const struct blob *blob, const char *name)
{
    begin(request, store,
          &(struct download){name, "application/octet-stream", read_blob, free_blob,
                             blob_source_new(blobs, blob)},
          blob->size);
}
