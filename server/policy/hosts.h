/*
 * Lists of hosts, as in `allow_hosts`. An entry is "host", "*.domain" or "*", with or without
 * ":port", or {"host", "methods"}, which in a policy may also hold write settings. Lists stay JSON;
 * an entry that is not valid matches nothing.
 */
#pragma once

#include "base/json/json.h"

#define HOSTS_MAX 256
#define METHOD_SIZE 24

struct ip;

struct host_port {
    char host[256]; /* Lower case, no final dot; an address as ip_format() spells it. */
    int port;       /* 0 if none was given. */
};

/* Reads HOST, HOST:PORT or [IPV6]:PORT. Refuses wildcards, and names such as "0x7f.1" that a
 * resolver would take for an address. */
bool host_port_parse(const char *text, size_t len, struct host_port *out);
bool host_is_loopback(const char *host);
/* A word in capitals that fits METHOD_SIZE. */
bool is_method(const char *text);

/* Checks the array `hosts`, which is the field `path`.`key` and may be absent. */
int hosts_check(struct json hosts, const char *path, const char *key, struct error *err);
/* The same for a policy's list, whose entries may have the members of write_settings.h. */
int hosts_check_with_settings(struct json hosts, const char *path, const char *key,
                              struct error *err);
/* The member `name` of the narrowest entry that has one and allows the request; or absent. */
struct json hosts_setting(struct json hosts, const struct host_port *to, const char *method,
                          const char *name);
bool hosts_allow(struct json hosts, const struct host_port *to, const char *method);
/* The same, but no wildcard counts. */
bool hosts_name(struct json hosts, const struct host_port *to, const char *method);
/* Whether a request for `to` may connect to `ip`: it is public, or `hosts` names one of the two. */
bool hosts_permit_address(struct json hosts, const struct host_port *to, const char *method,
                          const struct ip *ip);
/* Whether any method at all is allowed. */
bool hosts_reach(struct json hosts, const struct host_port *to);
/* Whether `hosts` allows every request that `entry` does. */
bool hosts_contain(struct json hosts, struct json entry);
/* Writes an array of the entries of `hosts` that `ceiling` contains. */
void hosts_put_within(struct buf *out, struct json hosts, struct json ceiling);
