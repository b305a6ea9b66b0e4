#include "base/mem.h"
#include "server/http/address.h"
#include "tests/unit/check.h"

int main(void)
{
    static const char *const good[] = {"127.0.0.1:7420", "localhost:0", "[::1]:65535", "[::]:80"};
    static const char *const bad[] = {
        "",      "7420",       ":7420",      "host",
        "host:", "host:65536", "host:-1",    "host:80x",
        "[]:80", "::1",        "[::1]",      "::1:80",
        "[:80",  "[::1]x:80",  "http://h:1", "h:99999999999999999999",
    };
    struct address address;
    struct error err;

    for (size_t i = 0; i < countof(good); i++) {
        CHECK(address_parse(good[i], &address, &err) == 0);
        scoped_free char *url = address_url(&address, "http");
        CHECK_STR(url + strlen("http://"), good[i]);
    }
    for (size_t i = 0; i < countof(bad); i++) {
        CHECK(address_parse(bad[i], &address, &err) < 0);
        CHECK_STR(err.code, "invalid_address");
    }
    return 0;
}
