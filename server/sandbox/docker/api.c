#include "server/sandbox/docker/api.h"

#include "base/mem.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define PATIENCE_SECONDS 60
#define MAX_HEAD (16 * KIB)
#define MAX_REPLY (64 * MIB)

static int lost(struct error *err)
{
    return error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable", "Docker did not answer: %s",
                     errno == EAGAIN ? "it took too long" : strerror(errno));
}

int client_connect(const char *socket_path, struct error *err)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

    snprintf(address.sun_path, sizeof(address.sun_path), "%s", socket_path);
    if (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof(address)) == 0)
        return fd;
    error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable", "cannot reach Docker at %s: %s. %s",
              socket_path, strerror(errno),
              errno == EACCES ? "Add this user to the group that owns the socket"
                              : "Start Docker, or name its socket in sandbox.socket");
    close_indirect(&fd);
    return -1;
}

void client_write_head(struct buf *out, const char *method, const char *path, const char *type,
                       size_t length)
{
    buf_printf(out, "%s %s HTTP/1.0\r\nHost: docker\r\n", method, path);
    if (length > 0)
        buf_printf(out, "Content-Type: %s\r\n", type);
    buf_printf(out, "Content-Length: %zu\r\n\r\n", length);
}

int client_status(const char *line)
{
    const char *space = strchr(line, ' ');

    return space && strncmp(line, "HTTP/", 5) == 0 ? (int)strtol(space, NULL, 10) : 0;
}

int client_send(int fd, const void *bytes, size_t len, struct error *err)
{
    for (size_t done = 0; done < len;) {
        ssize_t sent = send(fd, (const char *)bytes + done, len - done, MSG_NOSIGNAL);
        if (sent >= 0)
            done += (size_t)sent;
        else if (errno != EINTR)
            return lost(err);
    }
    return 0;
}

int client_begin(const char *socket_path, const struct buf *head, int patience_seconds,
                 struct error *err)
{
    struct timeval patience = {.tv_sec = patience_seconds};
    int fd = client_connect(socket_path, err);

    if (fd < 0)
        return -1;
    fcntl(fd, F_SETFL, 0);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
    if (client_send(fd, head->data, head->len, err) == 0)
        return fd;
    close(fd);
    return -1;
}

/* A byte at a time, so as to leave what follows for whoever takes the connection over. */
static int read_head(int fd, struct error *err)
{
    char head[MAX_HEAD] = "";

    for (size_t len = 0; len < sizeof(head) - 1;) {
        ssize_t got = read(fd, head + len, 1);
        if (got < 0 && errno != EINTR)
            return lost(err);
        if (got == 0)
            break;
        len += got > 0;
        if (len >= 4 && memcmp(head + len - 4, "\r\n\r\n", 4) == 0 && client_status(head) > 0)
            return client_status(head);
    }
    return error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable",
                     "Docker's socket gave no HTTP reply");
}

static int read_body(int fd, struct buf *body, struct error *err)
{
    char chunk[16 * KIB];

    while (body->len < MAX_REPLY) {
        ssize_t got = read(fd, chunk, sizeof(chunk));
        if (got == 0)
            return 0;
        if (got > 0)
            buf_add(body, chunk, (size_t)got);
        else if (errno != EINTR)
            return lost(err);
    }
    return error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable",
                     "Docker's reply is larger than %zu MiB", MAX_REPLY / MIB);
}

int client_finish(int fd, struct buf *reply, struct error *err)
{
    int status = read_head(fd, err);
    struct json problem = {0};
    char message[sizeof(err->message)];

    if (status < 0 || read_body(fd, reply, err) < 0)
        return -1;
    if (!client_ok(status)) {
        if (json_parse(buf_str(reply), reply->len, &problem, err) < 0)
            problem = (struct json){0};
        error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable", "Docker answered %d: %s", status,
                  json_copy(json_get(problem, "message"), message, sizeof(message)));
    }
    return status;
}

int client_call(const char *socket_path, const char *method, const char *path, struct json body,
                struct buf *reply, struct error *err)
{
    scoped_buf struct buf request = {0};
    scoped_buf struct buf unwanted = {0};

    client_write_head(&request, method, path, "application/json", body.len);
    if (body.len > 0)
        buf_add(&request, body.text, body.len);
    scoped_fd int fd = client_begin(socket_path, &request, PATIENCE_SECONDS, err);
    return fd < 0 ? -1 : client_finish(fd, reply ? reply : &unwanted, err);
}

int client_attach(const char *socket_path, const char *container, struct error *err)
{
    scoped_buf struct buf head = {0};

    buf_printf(&head,
               "POST /containers/%s/attach?stream=1&stdin=1&stdout=1&stderr=1 HTTP/1.1\r\n"
               "Host: docker\r\nConnection: Upgrade\r\nUpgrade: tcp\r\nContent-Length: 0\r\n\r\n",
               container);
    int fd = client_begin(socket_path, &head, PATIENCE_SECONDS, err);
    int status = fd < 0 ? -1 : read_head(fd, err);
    if (status == 101 || status == 200) {
        fcntl(fd, F_SETFL, O_NONBLOCK);
        return fd;
    }
    if (status > 0)
        error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable",
                  "Docker answered %d when asked to attach to a container", status);
    close_indirect(&fd);
    return -1;
}
