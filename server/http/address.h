/* The address that a server listens on. */
#pragma once

#include "base/error.h"

struct address {
    char host[256]; /* A name or a number; IPv6 without its brackets. */
    int port;
};

/* Reads HOST:PORT or [IPV6]:PORT. */
int address_parse(const char *text, struct address *address, struct error *err);
/* Returns a listening socket, and replaces port 0 with the one that was picked. May block. */
int address_listen(struct address *address, struct error *err);
/* "SCHEME://HOST:PORT". The caller frees it. */
char *address_url(const struct address *address, const char *scheme);
