#include "server/runner/files/blob_sender.h"

#include "server/sandbox/sandbox.h"
#include "storage/blob_stream.h"

#define WINDOW 8

static blob_piece on_piece;

static void read_on(struct blob_sender *sender)
{
    if (!sender->reader || sender->reading || sender->untaken >= WINDOW)
        return;
    sender->reading = true;
    blob_read(sender->reader, on_piece, sender);
}

static void on_piece(void *arg, const struct buf *piece, const struct error *err)
{
    struct blob_sender *sender = arg;
    struct error why = err ? *err : (struct error){0};

    sender->reading = false;
    if (err || !piece->len) {
        blob_sender_stop(sender);
        sender->sent(sender->arg, why.code ? &why : NULL);
        return;
    }
    sender->untaken++;
    sandbox_send(sender->sandbox, JSON_LITERAL("{\"type\":\"piece\"}"), piece->data, piece->len);
    read_on(sender);
}

void blob_sender_start(struct blob_sender *sender, const struct blob *blob, blob_sent *sent)
{
    sender->reader = blob_reader_new(sender->blobs, sender->project, blob);
    sender->sent = sent;
    read_on(sender);
}

int blob_sender_on_taken(struct blob_sender *sender)
{
    if (sender->untaken == 0)
        return -1;
    sender->untaken--;
    read_on(sender);
    return 0;
}

void blob_sender_stop(struct blob_sender *sender)
{
    blob_reader_free(sender->reader);
    sender->reader = NULL;
    sender->reading = false;
}
