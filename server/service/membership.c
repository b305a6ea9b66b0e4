#include "server/service/membership.h"

#include "base/file.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/http/address.h"
#include "storage/leases.h"
#include "storage/store.h"

#include <netdb.h>
#include <string.h>
#include <unistd.h>

#define HOST_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-:[]"

static size_t scheme_length(const char *url)
{
    return strncmp(url, "http://", 7) == 0 ? 7 : strncmp(url, "https://", 8) == 0 ? 8 : 0;
}

int membership_check_url(const char *url, struct error *err)
{
    const char *host = url + scheme_length(url);
    size_t len = strspn(host, HOST_CHARACTERS);
    scoped_free char *with_port = xprintf("%.*s", (int)len, host);
    scoped_free char *without = xprintf("%s:1", with_port);
    struct address address;

    if (host != url && (!host[len] || strcmp(host + len, "/") == 0) &&
        (address_parse(with_port, &address, err) == 0 ||
         address_parse(without, &address, err) == 0))
        return 0;
    return error_set(err, ERR_INVALID, "invalid_address",
                     "--advertise or " ADVERTISE_VARIABLE
                     " must be http://HOST:PORT or https://HOST:PORT, with no path or password");
}

/* Connecting a datagram socket chooses a route, and sends nothing. */
static bool find_own_end(const char *peer, int family, struct address *own)
{
    const struct addrinfo hints = {
        .ai_family = family, .ai_socktype = SOCK_DGRAM, .ai_flags = AI_NUMERICHOST};
    struct addrinfo *found;
    struct sockaddr_storage local;
    socklen_t size = sizeof(local);

    if (getaddrinfo(peer, "5432", &hints, &found) != 0)
        return false;
    scoped_fd int fd = socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool is_routed = fd >= 0 && connect(fd, found->ai_addr, found->ai_addrlen) == 0;
    freeaddrinfo(found);
    return is_routed && getsockname(fd, (struct sockaddr *)&local, &size) == 0 &&
           getnameinfo((struct sockaddr *)&local, size, own->host, sizeof(own->host), NULL, 0,
                       NI_NUMERICHOST) == 0;
}

static int read_database_host(struct db *db, void *host, struct error *err)
{
    return leases_database_host(db, host, err);
}

char *membership_url(struct store *store, const char *advertised, const struct address *listening,
                     bool has_tls, struct error *err)
{
    const char *scheme = has_tls ? "https" : "http";
    bool is_any_v4 = strcmp(listening->host, "0.0.0.0") == 0;
    struct address own = *listening;
    scoped_buf struct buf database = {0};

    if (advertised) {
        size_t len = scheme_length(advertised);
        return xprintf("%.*s", (int)(len + strcspn(advertised + len, "/")), advertised);
    }
    if (!is_any_v4 && strcmp(listening->host, "::") != 0)
        return address_url(listening, scheme);
    if (store_read_at_start(store, read_database_host, &database, err) < 0)
        return NULL;
    if (!find_own_end(buf_str(&database), is_any_v4 ? AF_INET : AF_UNSPEC, &own))
        strcpy(own.host, "127.0.0.1");
    if (strncmp(own.host, "127.", 4) == 0 || strcmp(own.host, "::1") == 0)
        log_warn(NULL, "servers on other machines cannot reach this one until it has --advertise");
    return address_url(&own, scheme);
}
