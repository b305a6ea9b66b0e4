#include "server/request/webhook_config.h"

#include "base/ip.h"
#include "base/mem.h"
#include "server/request/traceparent.h"
#include "tests/unit/check.h"

#define CONFIG                                                         \
    "{\"a\": {\"secret\": \"whsec_MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3\"," \
    "\"allow_hosts\": [\"*.example.com\", \"inside.test:8080\"]}}"

static bool allows(const struct webhook *webhook, const char *url, const char *address)
{
    struct ip ip;

    CHECK(ip_parse(address, &ip));
    return webhook_allows(webhook, url, &ip);
}

static void check_addresses(const struct webhook *webhook)
{
    static const char *const closed[] = {"127.0.0.1", "10.0.0.1",           "169.254.169.254",
                                         "::1",       "::ffff:192.168.0.1", "fd00::1"};

    CHECK(allows(webhook, "https://App.Example.com/done", "8.8.8.8"));
    for (size_t i = 0; i < countof(closed); i++)
        CHECK(!allows(webhook, "https://app.example.com/done", closed[i]));
    CHECK(allows(webhook, "http://inside.test:8080/", "10.0.0.1"));
    CHECK(!allows(webhook, "http://inside.test:8081/", "10.0.0.1"));
    CHECK(!allows(webhook, "https://app.example.com@other.test/", "8.8.8.8"));
    CHECK(!allows(webhook, "https://other.test/#app.example.com", "8.8.8.8"));
    CHECK(!allows(webhook, "ftp://app.example.com/", "8.8.8.8"));
}

/* A traceparent is of no use with a character changed to one that is not a digit, or cut short. */
static void check_traceparents(void)
{
    const char *good = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";

    CHECK(traceparent_valid(good) && !traceparent_valid(NULL));
    CHECK(!traceparent_valid("00-4bf92f3577b34da6a3ce929d0e0e4736-0000000000000000-01"));
    for (size_t at = 0; good[at]; at++) {
        for (const char *bad = "Ag \""; bad; bad = *bad ? bad + 1 : NULL) {
            scoped_free char *changed = xstrdup(good);
            changed[at] = *bad;
            CHECK(!traceparent_valid(changed));
        }
    }
}

int main(void)
{
    struct webhook_list list = {0};
    struct error err;

    CHECK(webhook_list_read(JSON_LITERAL(CONFIG), &list, &err) == 0);
    scoped_free char *signature = webhook_sign(list.items, "evt_1", 1700000000, "{}");
    CHECK_STR(signature, "v1,NNE7l8yBGUIZix+ZWhuw1i0d7yHV58dTPlowMVgdMTA=");
    check_addresses(list.items);
    webhook_list_free(&list);
    check_traceparents();
    return 0;
}
