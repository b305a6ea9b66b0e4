#include "base/ip.h"

#include "base/mem.h"

#include <arpa/inet.h>
#include <string.h>

#define IPV4_AT 12

struct block {
    unsigned char start[16];
    size_t bits;
};

static const struct block mapped = {{[10] = 0xff, 0xff}, 96};
static const struct block nat64 = {{0, 0x64, 0xff, 0x9b}, 96};
static const struct block global_unicast = {{0x20}, 3};

static const struct block special_ipv4[] = {
    {{0}, 8},                 /* This network */
    {{10}, 8},                /* Private */
    {{100, 64}, 10},          /* Carrier-grade NAT */
    {{127}, 8},               /* Loopback */
    {{168, 63, 129, 16}, 32}, /* Azure's host services */
    {{169, 254}, 16},         /* Link-local, with clouds' metadata services */
    {{172, 16}, 12},          /* Private */
    {{192, 0, 0}, 24},        /* Protocol assignments */
    {{192, 0, 2}, 24},        /* Documentation */
    {{192, 88, 99}, 24},      /* 6to4 relays */
    {{192, 168}, 16},         /* Private */
    {{198, 18}, 15},          /* Benchmarks */
    {{198, 51, 100}, 24},     /* Documentation */
    {{203, 0, 113}, 24},      /* Documentation */
    {{224}, 3},               /* Multicast, reserved and broadcast */
};

/* Within global unicast. */
static const struct block special_ipv6[] = {
    {{0x20, 0x01}, 23},             /* Protocol assignments, with Teredo */
    {{0x20, 0x01, 0x0d, 0xb8}, 32}, /* Documentation */
    {{0x20, 0x02}, 16},             /* 6to4 */
    {{0x3f, 0xff}, 20},             /* Documentation */
};

static bool within(const unsigned char *bytes, const struct block *block)
{
    size_t whole = block->bits / 8, rest = block->bits % 8;

    return memcmp(bytes, block->start, whole) == 0 &&
           (!rest || (bytes[whole] ^ block->start[whole]) >> (8 - rest) == 0);
}

static bool within_any(const unsigned char *bytes, const struct block *blocks, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (within(bytes, &blocks[i]))
            return true;
    return false;
}

bool ip_parse(const char *text, struct ip *ip)
{
    memcpy(ip->bytes, mapped.start, sizeof(ip->bytes));
    return inet_pton(AF_INET, text, ip->bytes + IPV4_AT) == 1 ||
           inet_pton(AF_INET6, text, ip->bytes) == 1;
}

bool ip_from_socket(const struct sockaddr *address, struct ip *ip)
{
    memcpy(ip->bytes, mapped.start, sizeof(ip->bytes));
    if (address->sa_family == AF_INET)
        memcpy(ip->bytes + IPV4_AT, &((const struct sockaddr_in *)address)->sin_addr, 4);
    else if (address->sa_family == AF_INET6)
        memcpy(ip->bytes, &((const struct sockaddr_in6 *)address)->sin6_addr, 16);
    else
        return false;
    return true;
}

char *ip_format(const struct ip *ip, char out[INET6_ADDRSTRLEN])
{
    if (within(ip->bytes, &mapped))
        inet_ntop(AF_INET, ip->bytes + IPV4_AT, out, INET6_ADDRSTRLEN);
    else
        inet_ntop(AF_INET6, ip->bytes, out, INET6_ADDRSTRLEN);
    return out;
}

bool ip_is_loopback(const struct ip *ip)
{
    if (within(ip->bytes, &mapped))
        return ip->bytes[IPV4_AT] == IN_LOOPBACKNET;
    return memcmp(ip->bytes, &in6addr_loopback, sizeof(ip->bytes)) == 0;
}

bool ip_is_public(const struct ip *ip)
{
    if (within(ip->bytes, &mapped) || within(ip->bytes, &nat64))
        return !within_any(ip->bytes + IPV4_AT, special_ipv4, countof(special_ipv4));
    return within(ip->bytes, &global_unicast) &&
           !within_any(ip->bytes, special_ipv6, countof(special_ipv6));
}

int ip_local_port(int fd)
{
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } local = {.v6 = {0}};
    socklen_t size = sizeof(local);

    if (getsockname(fd, &local.any, &size) < 0)
        return -1;
    return ntohs(local.any.sa_family == AF_INET6 ? local.v6.sin6_port : local.v4.sin_port);
}
