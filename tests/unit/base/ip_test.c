#include "base/ip.h"

#include "base/mem.h"
#include "tests/unit/check.h"

static bool is_public(const char *text)
{
    struct ip ip;

    CHECK(ip_parse(text, &ip));
    return ip_is_public(&ip);
}

static void check_all(const char *list, bool wanted)
{
    scoped_free char *copy = xstrdup(list);

    for (char *rest = copy, *text; (text = strsep(&rest, " "));) {
        CHECK_STR(is_public(text) == wanted ? text : "judged wrongly", text);
        if (strchr(text, ':'))
            continue;
        scoped_free char *mapped = xprintf("::ffff:%s", text);
        scoped_free char *nat64 = xprintf("64:ff9b::%s", text);
        scoped_free char *compatible = xprintf("::%s", text);
        CHECK(is_public(mapped) == wanted && is_public(nat64) == wanted && !is_public(compatible));
    }
}

int main(void)
{
    static const char *const odd[] = {"127.1",      "0x7f.0.0.1", "0177.0.0.1", "2130706433",
                                      "127.0.0.1.", "fe80::1%lo", "[::1]",      ""};
    struct ip ip;

    check_all("0.0.0.0 0.255.255.255 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.1 "
              "127.255.255.255 169.254.0.0 169.254.255.255 172.16.0.0 172.31.255.255 192.0.0.1 "
              "192.168.0.0 192.168.255.255 198.19.255.255 224.0.0.0 240.0.0.0 255.255.255.255 "
              ":: ::1 fe80::1 fec0::1 fc00::1 fdff::1 ff02::1 2002:7f00:1:: 2001::1 2001:db8::1 "
              "64:ff9b:1::1 ::ffff:0:a00:1 100::1",
              false);
    check_all("1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 128.0.0.0 "
              "169.253.255.255 169.255.0.0 172.15.255.255 172.32.0.0 192.167.255.255 192.169.0.0 "
              "198.20.0.0 223.255.255.255 2001:200::1 2003::1 2a00::1",
              true);
    for (size_t i = 0; i < countof(odd); i++)
        CHECK(!ip_parse(odd[i], &ip));
    return 0;
}
