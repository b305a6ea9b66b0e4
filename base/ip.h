/* IP addresses, and which of them a request that an outsider chose may go to. */
#pragma once

#include <netinet/in.h>
#include <stdbool.h>

/* An IPv4 address is held in its IPv4-mapped form. */
struct ip {
    unsigned char bytes[16];
};

/* Takes four decimal numbers, or IPv6 without brackets or zone, and no other spelling. */
bool ip_parse(const char *text, struct ip *ip);
/* False for a family other than IPv4 and IPv6. */
bool ip_from_socket(const struct sockaddr *address, struct ip *ip);
/* The port that a socket is bound to; or -1, with errno. */
int ip_local_port(int fd);
/* One spelling for each address. Returns `out`. */
char *ip_format(const struct ip *ip, char out[INET6_ADDRSTRLEN]);

bool ip_is_loopback(const struct ip *ip);
/* Whether it is a unicast address of the open internet. One that carries an IPv4 address (mapped,
 * NAT64) is judged by that; tunnels (6to4, Teredo) never are public. */
bool ip_is_public(const struct ip *ip);
