#include "server/http/download.h"

#include "base/log.h"
#include "server/http/connection.h"

#include <ctype.h>
#include <event2/http.h>
#include <string.h>

struct sender {
    struct request *request;
    struct download download;
    char *disposition;
    bool started;
};

static void sender_free(struct sender *sender)
{
    sender->download.free(sender->download.source);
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
    request_set_header(request, "Content-Disposition", sender->disposition);
    request_set_header(request, "Content-Security-Policy", "sandbox; default-src 'none'");
    request_set_header(request, "X-Content-Type-Options", "nosniff");
    request_set_header(request, "Cache-Control", "no-store");
    return connection_stream_start(request->connection, sender->download.size);
}

static void read_on(void *arg);

static void on_piece(void *arg, const struct buf *piece, const struct error *err)
{
    struct sender *sender = arg;
    struct request *request = sender->request;

    if (err) {
        if (sender->started)
            log_error(NULL, "a download was broken off: %s", err->message);
        stop(sender, err);
    } else if ((sender->started || start(sender)) && piece->len) {
        connection_stream_write(request->connection, piece, read_on, sender);
    } else {
        connection_stream_end(request->connection);
        request_free(request);
        sender_free(sender);
    }
}

static void read_on(void *arg)
{
    struct sender *sender = arg;

    sender->download.read(sender->download.source, on_piece, sender);
}

void download_reply(struct request *request, const struct download *download)
{
    struct sender *sender = xalloc(sizeof(*sender));

    *sender = (struct sender){request, *download, disposition_of(download->name)};
    if (request_hold(request, on_released, sender))
        read_on(sender);
    else
        on_released(sender);
}

static void read_blob(void *reader, blob_piece *done, void *arg)
{
    blob_read(reader, done, arg);
}

static void free_blob(void *reader)
{
    blob_reader_free(reader);
}

void download_blob(struct request *request, struct blobs *blobs, const struct blob *blob,
                   const char *name)
{
    download_reply(request, &(struct download){
                                name, "application/octet-stream", blob->size, read_blob, free_blob,
                                blob_reader_new(blobs, request->caller.project, blob)});
}
