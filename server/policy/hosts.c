#include "server/policy/hosts.h"

#include "base/ip.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/policy/write_settings.h"

#include <ctype.h>
#include <string.h>

#define MAX_NAME 253
#define MAX_LABEL 63
#define MAX_METHODS 16
#define DIGITS "0123456789"

struct entry {
    struct host_port at; /* A wildcard's host is the suffix that it asks for: ".domain" or "". */
    bool wildcard;
    struct json methods; /* Absent for all. */
};

static bool read_port(const char *text, int *port)
{
    if (!*text)
        return true;
    size_t digits = strspn(text + 1, DIGITS);
    if (*text != ':' || !digits || digits > 5 || text[1] == '0' || text[1 + digits])
        return false;
    *port = (int)strtol(text + 1, NULL, 10);
    return *port <= UINT16_MAX;
}

static bool is_name(const char *label)
{
    for (;;) {
        size_t len = strspn(label, "abcdefghijklmnopqrstuvwxyz-_" DIGITS);
        if (!len || len > MAX_LABEL || (label[len] && label[len] != '.'))
            return false;
        if (!label[len])
            return strspn(label, DIGITS) < len && strncmp(label, "0x", 2) != 0;
        label += len + 1;
    }
}

bool host_port_parse(const char *text, size_t len, struct host_port *out)
{
    scoped_free char *copy = xmemdup(text, len);
    bool bracketed = *copy == '[';
    char *host = copy + bracketed;
    size_t host_len = strcspn(host, bracketed ? "]" : ":");
    struct ip ip;

    *out = (struct host_port){0};
    if (strlen(copy) != len || !host_len || host_len > MAX_NAME || (bracketed && !host[host_len]) ||
        !read_port(host + host_len + bracketed, &out->port))
        return false;
    host[host_len] = '\0';
    if (ip_parse(host, &ip)) {
        ip_format(&ip, out->host);
        return bracketed == (strchr(host, ':') != NULL);
    }
    host_len -= host[host_len - 1] == '.';
    for (size_t i = 0; i < host_len; i++)
        out->host[i] = (char)tolower((unsigned char)host[i]);
    return !bracketed && is_name(out->host);
}

bool host_is_loopback(const char *host)
{
    struct ip ip;

    return ip_parse(host, &ip) ? ip_is_loopback(&ip) : strcmp(host, "localhost") == 0;
}

bool is_method(const char *text)
{
    size_t len = strspn(text, "ABCDEFGHIJKLMNOPQRSTUVWXYZ");

    return len && len < METHOD_SIZE && !text[len];
}

static bool read_entry(struct json item, struct entry *entry)
{
    scoped_free char *text =
        json_strdup(json_type(item) == JSON_OBJECT ? json_get(item, "host") : item);
    struct json methods = json_get(item, "methods");
    struct host_port domain;

    *entry = (struct entry){.wildcard = text && *text == '*'};
    if (json_present(methods))
        entry->methods = methods;
    if (!text || (json_present(methods) && json_type(methods) != JSON_ARRAY))
        return false;
    if (!entry->wildcard)
        return host_port_parse(text, strlen(text), &entry->at);
    if (text[1] != '.')
        return read_port(text + 1, &entry->at.port);
    if (!host_port_parse(text + 2, strlen(text + 2), &domain) || !is_name(domain.host))
        return false;
    entry->at.port = domain.port;
    entry->at.host[0] = '.';
    memcpy(entry->at.host + 1, domain.host, strlen(domain.host));
    return true;
}

static int check_members(struct json item, const char *const *known, const char *path,
                         struct error *err)
{
    struct json methods = {0};
    char method[METHOD_SIZE + 1];

    if (fields_check(item, path, known, err) < 0 ||
        write_settings_check(item, (struct json){0}, path, err) < 0 ||
        field_require(item, path, "host", err) < 0 ||
        field_get(item, path, "methods", JSON_ARRAY, &methods, err) < 0)
        return -1;
    if (json_present(methods) && (!json_count(methods) || json_count(methods) > MAX_METHODS))
        return error_field(err, "invalid_field", path, "methods", "expected 1 to %d methods",
                           MAX_METHODS);
    json_each (word, methods)
        if (!is_method(json_copy(word, method, sizeof(method))))
            return error_field(err, "invalid_field", path, "methods",
                               "expected methods in capitals, such as \"GET\"");
    return 0;
}

static int check_list(struct json hosts, const char *const *known, const char *path,
                      const char *key, struct error *err)
{
    scoped_free char *inner = xprintf("%s.%s", path, key);
    struct entry entry;

    if (json_count(hosts) > HOSTS_MAX)
        return error_field(err, "invalid_field", path, key, "has more than %d entries", HOSTS_MAX);
    json_each (item, hosts) {
        if (json_type(item) == JSON_OBJECT && check_members(item, known, inner, err) < 0)
            return -1;
        if (!read_entry(item, &entry))
            return error_field(err, "invalid_field", path, key,
                               "%.*s is not a host, *.domain or host:port. Leave out the scheme "
                               "and path, use ASCII (xn--) names, and put IPv6 in brackets",
                               item.len < 300 ? (int)item.len : 300, item.text);
    }
    return 0;
}

int hosts_check(struct json hosts, const char *path, const char *key, struct error *err)
{
    return check_list(hosts, FIELDS("host", "methods"), path, key, err);
}

int hosts_check_with_settings(struct json hosts, const char *path, const char *key,
                              struct error *err)
{
    return check_list(hosts, FIELDS("host", "methods", WRITE_SETTING_FIELDS), path, key, err);
}

/* A NULL `method` stands for all of them. */
static bool covers(const struct entry *outer, const struct entry *inner, const char *method)
{
    size_t len = strlen(inner->at.host), suffix = strlen(outer->at.host);

    if ((outer->at.port && outer->at.port != inner->at.port) || len < suffix ||
        (!outer->wildcard && (inner->wildcard || len != suffix)) ||
        strcmp(inner->at.host + len - suffix, outer->at.host) != 0)
        return false;
    json_each (allowed, outer->methods)
        if (method && json_is(allowed, method))
            return true;
    return !outer->methods.text;
}

static bool any_covers(struct json hosts, const struct entry *inner, const char *method,
                       bool wildcards)
{
    struct entry outer;

    json_each (item, hosts)
        if (read_entry(item, &outer) && (wildcards || !outer.wildcard) &&
            covers(&outer, inner, method))
            return true;
    return false;
}

/* A name is narrower than a domain, and a longer domain than a shorter. A port, and then a list of
 * methods, decide between equals. */
static size_t narrowness(const struct entry *entry)
{
    return 1 + 4 * strlen(entry->at.host) + (entry->at.port ? 2 : 0) +
           (entry->methods.text ? 1 : 0);
}

struct json hosts_setting(struct json hosts, const struct host_port *to, const char *method,
                          const char *name)
{
    struct json found = {0};
    struct entry entry;
    size_t best = 0;

    json_each (item, hosts) {
        if (json_present(json_get(item, name)) && read_entry(item, &entry) &&
            covers(&entry, &(struct entry){.at = *to}, method) && narrowness(&entry) > best) {
            best = narrowness(&entry);
            found = json_get(item, name);
        }
    }
    return found;
}

bool hosts_allow(struct json hosts, const struct host_port *to, const char *method)
{
    return any_covers(hosts, &(struct entry){.at = *to}, method, true);
}

bool hosts_name(struct json hosts, const struct host_port *to, const char *method)
{
    return any_covers(hosts, &(struct entry){.at = *to}, method, false);
}

bool hosts_permit_address(struct json hosts, const struct host_port *to, const char *method,
                          const struct ip *ip)
{
    struct host_port resolved = {.port = to->port};

    ip_format(ip, resolved.host);
    return ip_is_public(ip) || hosts_name(hosts, to, method) ||
           hosts_name(hosts, &resolved, method);
}

bool hosts_reach(struct json hosts, const struct host_port *to)
{
    struct entry outer;

    json_each (item, hosts) {
        bool valid = read_entry(item, &outer);
        outer.methods = (struct json){0};
        if (valid && covers(&outer, &(struct entry){.at = *to}, NULL))
            return true;
    }
    return false;
}

bool hosts_contain(struct json hosts, struct json entry)
{
    struct entry inner;
    char method[METHOD_SIZE];

    if (!read_entry(entry, &inner))
        return false;
    json_each (word, inner.methods)
        if (!any_covers(hosts, &inner, json_copy(word, method, sizeof(method)), true))
            return false;
    return inner.methods.text || any_covers(hosts, &inner, NULL, true);
}

void hosts_put_within(struct buf *out, struct json hosts, struct json ceiling)
{
    json_open(out, NULL, '[');
    json_each (entry, hosts)
        if (hosts_contain(ceiling, entry))
            json_put(out, NULL, entry);
    json_close(out, ']');
}
