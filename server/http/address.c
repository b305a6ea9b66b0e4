#include "server/http/address.h"

#include "base/ip.h"
#include "base/mem.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define BACKLOG 4096

int address_parse(const char *text, struct address *address, struct error *err)
{
    const char *colon = strrchr(text, ':');
    const char *port = colon ? colon + 1 : "";
    size_t digits = strspn(port, "0123456789");
    size_t len = colon ? (size_t)(colon - text) : 0;
    bool bracketed = len >= 2 && text[0] == '[' && text[len - 1] == ']';
    const char *host = bracketed ? text + 1 : text;

    len -= bracketed ? 2 : 0;
    if (!len || len >= sizeof(address->host) || strcspn(host, bracketed ? "[]" : "[]:/") != len ||
        !digits || port[digits] || strtol(port, NULL, 10) > UINT16_MAX)
        return error_set(err, ERR_INVALID, "invalid_address",
                         "cannot listen on \"%s\": expected HOST:PORT, such as 127.0.0.1:7420 or "
                         "[::1]:7420",
                         text);
    snprintf(address->host, sizeof(address->host), "%.*s", (int)len, host);
    address->port = (int)strtol(port, NULL, 10);
    return 0;
}

char *address_url(const struct address *address, const char *scheme)
{
    return xprintf(strchr(address->host, ':') ? "%s://[%s]:%d" : "%s://%s:%d", scheme,
                   address->host, address->port);
}

/* Accepted sockets inherit TCP_NODELAY, without which a long reply stalls for 40 ms. */
static int listen_on(const struct addrinfo *info, int *port)
{
    int fd = socket(info->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    int on = 1, bound;

    if (fd < 0)
        return -1;
    if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) < 0 ||
        setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof(on)) < 0 ||
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) < 0 ||
        bind(fd, info->ai_addr, info->ai_addrlen) < 0 || listen(fd, BACKLOG) < 0 ||
        (bound = ip_local_port(fd)) < 0) {
        int cause = errno;
        close(fd);
        errno = cause;
        return -1;
    }
    *port = bound;
    return fd;
}

int address_listen(struct address *address, struct error *err)
{
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    scoped_free char *port = xprintf("%d", address->port);
    scoped_free char *url = address_url(address, "http");
    struct addrinfo *found = NULL;
    int status = getaddrinfo(address->host, port, &hints, &found);
    int fd = -1;

    if (status != 0)
        return error_set(err, ERR_INVALID, "invalid_address", "cannot listen on %s: %s", url,
                         gai_strerror(status));
    /* A port in use ends the search: two servers must not share a name, one on each family. */
    for (const struct addrinfo *info = found; info; info = info->ai_next) {
        fd = listen_on(info, &address->port);
        if (fd >= 0 || errno == EADDRINUSE)
            break;
    }
    if (fd < 0)
        error_errno(err, "cannot listen on %s", url);
    freeaddrinfo(found);
    return fd;
}
