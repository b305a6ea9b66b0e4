/* Hosts, addresses, queries and forms as text; then a list of hosts, a target and a request as
 * three lines of JSON. Nothing is sent. */
#include "base/ip.h"
#include "base/json/fields.h"
#include "server/policy/exchange.h"
#include "server/policy/hosts.h"
#include "tests/fuzz/fuzz.h"
#include "web/form.h"

static void read_as_text(const char *text, size_t len)
{
    struct host_port first, again;
    struct query query = {0};
    char spelled[INET6_ADDRSTRLEN];
    struct ip ip, same;
    struct error err;

    if (ip_parse(text, &ip))
        CHECK(ip_parse(ip_format(&ip, spelled), &same) && memcmp(&ip, &same, sizeof(ip)) == 0);
    if (host_port_parse(text, len, &first) && !strchr(first.host, ':'))
        CHECK(host_port_parse(first.host, strlen(first.host), &again) &&
              !strcmp(first.host, again.host));
    query_parse(&query, text, FIELDS("a", "wait"), &err);
    query_free(&query);
    form_parse(&query, text, len, &err);
    query_free(&query);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    scoped_free char *text = xmemdup(data, size);
    struct input input = input_of(data, size);
    struct json hosts = input_json(&input);
    struct json target = input_json(&input);
    struct json request = input_json(&input);
    struct error err;

    read_as_text(text, size);
    if (json_type(hosts) == JSON_ARRAY && hosts_check(hosts, "", "hosts", &err) == 0)
        json_each (entry, hosts)
            CHECK(hosts_contain(hosts, entry));
    if (exchange_is_target(target) && json_type(request) == JSON_OBJECT)
        exchange_check(target, request, !exchange_is_read(request),
                       &(struct exchange_grants){hosts, hosts}, &err);
    return 0;
}
