#include "cli/client/transfer.h"

#include "base/file.h"
#include "base/id.h"
#include "cli/terminal.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define PART_BYTES (4 * MIB)
#define ROOM_POLL_SECONDS 1
#define UPLOAD_TRIES 4

int open_input(const char *path, struct error *err)
{
    int fd = strcmp(path, "-") == 0 ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                                    : open(path, O_RDONLY | O_CLOEXEC);

    return fd < 0 ? error_errno(err, "cannot open %s", path) : fd;
}

static int read_blob(const struct response *reply, const char *path, struct blob *blob,
                     struct error *err)
{
    blob->size = json_int(json_get(reply->json, "size"), 0);
    json_copy(json_get(reply->json, "digest"), blob->digest, sizeof(blob->digest));
    return blob_digest_valid(blob->digest)
               ? 0
               : error_set(err, ERR_INVALID, "refused", "%s changed while it was read", path);
}

/* A server whose disk is full has stored nothing of the request, so that is sent until it has room.
 */
static int send_bytes(struct client *client, const char *method, const char *target,
                      struct buf *bytes, struct response *reply, struct error *err)
{
    for (bool told = false;; told = true) {
        if (connection_send(client_connection(client), method, target, bytes, reply, err) == 0)
            return 0;
        if (err->kind != ERR_DISK_FULL)
            return -1;
        if (!told)
            say(stderr, "reprise: waiting for the server: %s\n", err->message);
        sleep(ROOM_POLL_SECONDS);
    }
}

static bool is_lost(const struct response *refusal)
{
    struct json code = json_get(refusal->json, "code");

    return json_is(code, "not_found") || json_int(json_get(refusal->json, "status"), 0) == 503;
}

/* `part` is the first, already read. */
static int upload_parts(struct client *client, int fd, const char *path, struct buf *part,
                        struct response *reply, struct error *err)
{
    struct stat status;
    char id[ID_SIZE];

    if (fstat(fd, &status) < 0 || !S_ISREG(status.st_mode))
        return usage_error(err, "more than %zu MiB cannot come through a pipe; name a file",
                           PART_BYTES / MIB);
    scoped_free char *size = xprintf("{\"size\":%" PRId64 "}", (int64_t)status.st_size);
    if (client_post(client, (struct json){size, strlen(size)}, reply, err, "/v1/uploads") < 0)
        return -1;
    if (!id_valid("upl", json_copy(json_get(reply->json, "id"), id, sizeof(id))))
        return error_set(err, ERR_UNAVAILABLE, "refused", "the server's reply is not an upload");
    for (size_t offset = 0; part->len;) {
        scoped_free char *target = xprintf("/v1/uploads/%s?offset=%zu", id, offset);
        offset += part->len;
        if (send_bytes(client, "PUT", target, part, reply, err) < 0 ||
            file_read_part(fd, path, PART_BYTES, part, err) < 0)
            return -1;
    }
    return 0;
}

/* A server loses an upload when it restarts, or hands the project over. */
static int upload_large(struct client *client, int fd, const char *path, struct buf *part,
                        struct blob *blob, struct error *err)
{
    for (int tries = 1;; tries++) {
        scoped_response struct response reply = {0};
        if (upload_parts(client, fd, path, part, &reply, err) == 0)
            return read_blob(&reply, path, blob, err);
        if (tries == UPLOAD_TRIES || !is_lost(&reply) || lseek(fd, 0, SEEK_SET) < 0 ||
            file_read_part(fd, path, PART_BYTES, part, err) < 0)
            return -1;
    }
}

int upload_file(struct client *client, const char *path, struct blob *blob, struct error *err)
{
    scoped_response struct response reply = {0};
    scoped_buf struct buf part = {0};
    scoped_fd int fd = open_input(path, err);

    if (fd < 0 || file_read_part(fd, path, PART_BYTES, &part, err) < 0)
        return -1;
    if (part.len >= PART_BYTES)
        return upload_large(client, fd, path, &part, blob, err);
    if (send_bytes(client, "POST", "/v1/files", &part, &reply, err) < 0)
        return -1;
    return read_blob(&reply, path, blob, err);
}

int import_file(struct client *client, const char *path, struct response *run, struct error *err)
{
    scoped_buf struct buf part = {0};
    scoped_fd int fd = open_input(path, err);
    struct blob blob;
    int status = -1;

    if (fd < 0 || file_read_part(fd, path, PART_BYTES, &part, err) < 0)
        return -1;
    if (part.len < PART_BYTES) {
        status = send_bytes(client, "POST", "/v1/imports", &part, run, err);
    } else if (upload_large(client, fd, path, &part, &blob, err) == 0) {
        scoped_free char *target = xprintf("/v1/imports?file=%s", blob.digest);
        status = send_bytes(client, "POST", target, &(struct buf){0}, run, err);
    }
    return status < 0 ? error_set(err, err->kind, err->code, "%s: %s", path, err->message) : 0;
}

static int download_in_place(struct client *client, const char *url_path, const char *path,
                             struct error *err)
{
    scoped_fd int fd = open(path, O_WRONLY | O_TRUNC | O_CLOEXEC);

    if (fd < 0)
        return error_errno(err, "cannot open %s", path);
    return connection_download(client_connection(client), url_path, fd, path, err);
}

int download_file(struct client *client, const char *url_path, const char *path, struct error *err)
{
    struct connection *connection = client_connection(client);
    struct stat existing;

    if (!path || strcmp(path, "-") == 0)
        return connection_download(connection, url_path, STDOUT_FILENO, "standard output", err);
    /* A device, a pipe or a link is written to, not replaced. */
    if (lstat(path, &existing) == 0 && !S_ISREG(existing.st_mode))
        return download_in_place(client, url_path, path, err);
    scoped_free char *draft = xprintf("%s.%d.part", path, (int)getpid());
    scoped_fd int fd = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0)
        return error_errno(err, "cannot create %s", path);
    int status = connection_download(connection, url_path, fd, path, err);
    if (status == 0 && (fsync(fd) < 0 || rename(draft, path) < 0))
        status = error_errno(err, "cannot write %s", path);
    if (status < 0)
        unlink(draft);
    return status;
}
