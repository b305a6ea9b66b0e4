/* Host lists, and the judging of calls that only a forged frame could hold. Nothing is sent. */
#include "server/policy/exchange.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "server/egress/vault.h"
#include "tests/unit/check.h"

/* JSON in which ' stands for ". Lasts until `slot` is used again. */
static struct json parsed(int slot, const char *text)
{
    static char slots[4][512];
    struct json value;
    struct error err;

    snprintf(slots[slot], sizeof(slots[slot]), "%s", text);
    for (char *at = slots[slot]; (at = strchr(at, '\''));)
        *at = '"';
    CHECK(json_parse(slots[slot], strlen(slots[slot]), &value, &err) == 0);
    return value;
}

static bool contains(const char *hosts, const char *entry)
{
    return hosts_contain(parsed(0, hosts), parsed(1, entry));
}

static void test_containment(void)
{
    CHECK(contains("['A.test.']", "'a.test:81'") && !contains("['a.test:81']", "'a.test'"));
    CHECK(contains("['*.a.test']", "'x.y.a.test'") && contains("['*.a.test']", "'*.y.a.test'"));
    CHECK(!contains("['*.a.test']", "'a.test'") && !contains("['*.a.test']", "'xa.test'"));
    CHECK(!contains("['a.test']", "'*.a.test'") && !contains("['*.a.test']", "'*'"));
    CHECK(contains("['[::1]']", "'[0:0::1]:80'") && !contains("['a.test']", "'xa.test'"));
    CHECK(!contains("[{'host':'a.test','methods':['GET']}]", "'a.test'"));
    CHECK(contains("[{'host':'*','methods':['GET']},{'host':'a.test','methods':['PUT']}]",
                   "{'host':'a.test','methods':['GET','PUT']}"));
}

static void test_bad_entries(void)
{
    static const char *const bad[] = {
        "['']",
        "['a..b']",
        "['a/b']",
        "['a:0']",
        "['a:65536']",
        "['a:']",
        "['*a.test']",
        "['*.']",
        "['*.0.0.1']",
        "['127.1']",
        "['0x7f']",
        "['[1.2.3.4]']",
        "['::1']",
        "['a\\u0000.b']",
        "[1]",
        "[{}]",
        "[{'host':'a','methods':[]}]",
        "[{'host':'a','methods':['get']}]",
    };
    struct error err;

    for (size_t i = 0; i < countof(bad); i++)
        CHECK_STR(hosts_check(parsed(0, bad[i]), "p", "k", &err) < 0 ? bad[i] : "taken", bad[i]);
}

static const char *judge(const char *target, const char *arguments, const char *vault)
{
    const struct exchange_grants grants = {JSON_LITERAL("[\"*\"]"), JSON_LITERAL("[\"*.test\"]"),
                                           JSON_LITERAL("[\"KEY\"]"), parsed(2, vault)};
    struct error err;

    return exchange_check(parsed(0, target), parsed(1, arguments), false, &grants, &err) < 0
               ? err.code
               : "sent";
}

static void test_forged_calls(void)
{
    static const char *const forged[] = {
        "'url':'http://b.test/'",
        "'url':'http://a.test@b.test/'",
        "'url':'http://a.test\\\\@b.test/'",
        "'url':'http://a.test#@b.test/'",
        "'url':'http://a.test/ HTTP/1.1'",
        "'url':'http://a.test/\\u0000'",
        "'url':'file://a.test/'",
        "'url':'http://a.test/','url':'http://b.test/'",
        "'url':'http://a.test/','headers':{'A':'1\\r\\nB: 2'}",
        "'url':'http://a.test/','headers':{'A: 1':''}",
        "'url':'http://a.test/','headers':{'A':[['1']]}",
        "'url':'http://a.test/','headers':{'hOST':'b.test'}",
        "'url':'http://a.test/','headers':{'Transfer_Encoding':'chunked'}",
        "'url':'http://a.test/','headers':{'Content-Length':'0'}",
        "'url':'http://a.test/','body_base64':'A=AA'",
        "'url':'http://a.test/','body_base64':'AAA'",
    };

    for (size_t i = 0; i < countof(forged); i++) {
        scoped_free char *arguments = xprintf("{'method':'GET',%s}", forged[i]);
        CHECK_STR(judge("'http://a.test'", arguments, "{}"), "invalid_request");
    }
    CHECK_STR(judge("'http://a.test'", "{'method':'GET','url':'http://a.test?x'}", "{}"), "sent");
    CHECK_STR(judge("'http://a.test'", "{'method':'PUT','url':'http://a.test/'}", "{}"),
              "invalid_request");
    CHECK_STR(judge("'http://a.invalid'", "{'method':'GET','url':'http://a.invalid/'}", "{}"),
              "host_not_allowed");
}

static void test_secrets_need_tls(void)
{
    scoped_free char *key = placeholder_of("KEY");
    scoped_free char *plain = xprintf("{'method':'GET','url':'http://a.test/?%s'}", key);
    scoped_free char *secure = xprintf("{'method':'GET','url':'https://a.test/?%s'}", key);
    const char *strict = "{'KEY':{'hosts':['a.test']}}";

    /* Journals hold it, so it can never change. */
    CHECK_STR(key, "reprise_secret_KEY_5ca24005");
    CHECK_STR(judge("'https://a.test'", secure, strict), "sent");
    CHECK_STR(judge("'https://a.test'", secure, "{}"), "secret_not_allowed");
    CHECK_STR(judge("'http://a.test'", plain, strict), "secret_not_allowed");
    CHECK_STR(judge("'http://a.test'", plain, "{'KEY':{'hosts':['a.test'],'allow_http':true}}"),
              "sent");
}

static void test_bad_secrets(void)
{
    static const char *const bad[][2] = {
        {"{'PATH':{'value':'12345678','hosts':['a']}}", "secrets.PATH"},
        {"{'A':{'value':'1234567','hosts':['a']}}", "secrets.A.value"},
        {"{'A':{'value':'12345678'}}", "secrets.A.hosts"},
    };
    struct error err;

    for (size_t i = 0; i < countof(bad); i++) {
        CHECK(!vault_new(parsed(0, bad[i][0]), &err));
        CHECK_STR(err.field, bad[i][1]);
    }
}

/* Whatever is made of a URL's awkward pieces, only the allowed host passes. */
static void test_urls_at_random(void)
{
    static const char *const pieces[] = {"a.test", "a.test", "A.TEST", "b.test", "@",
                                         ":",      "80",     ".",      "/",      "?",
                                         "#",      "\\",     "%2e",    "[",      "]"};
    const struct exchange_grants grants = {JSON_LITERAL("[\"a.test\"]"), JSON_LITERAL("[\"*\"]")};
    uint64_t seed = 4;
    int passed = 0;

    for (int round = 0; round < 20000; round++) {
        scoped_buf struct buf url = {0};
        scoped_buf struct buf target = {0};
        scoped_buf struct buf arguments = {0};
        struct error err;
        buf_puts(&url, "http://");
        for (uint32_t n = draw(&seed, 6); n > 0; n--)
            buf_puts(&url, pieces[draw(&seed, countof(pieces))]);
        const char *authority = url.data + strlen("http://");
        size_t len = strcspn(authority, "/?");
        json_put_text(&target, NULL, url.data, strlen("http://") + len);
        json_open(&arguments, NULL, '{');
        json_put_str(&arguments, "method", "GET");
        json_put_buf(&arguments, "url", &url);
        json_close(&arguments, '}');
        if (exchange_check(json_of(&target), json_of(&arguments), false, &grants, &err) < 0)
            continue;
        passed++;
        CHECK(strncasecmp(authority, "a.test", 6) == 0);
        CHECK(6 + strspn(authority + 6, ".:80") == len);
    }
    CHECK(passed > 100);
}

int main(void)
{
    test_containment();
    test_bad_entries();
    test_forged_calls();
    test_secrets_need_tls();
    test_bad_secrets();
    test_urls_at_random();
    return 0;
}
