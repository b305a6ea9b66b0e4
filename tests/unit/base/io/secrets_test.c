#include "base/io/endpoint.h"

#include "base/mem.h"
#include "base/text.h"
#include "tests/unit/check.h"

static struct json parsed(const char *text)
{
    struct json value;
    struct error err;

    CHECK(json_parse(text, strlen(text), &value, &err) == 0);
    return value;
}

static void expect_json(const struct secrets *secrets, const char *text, const char *want)
{
    scoped_buf struct buf out = {0};

    secrets_scrub_json(secrets, parsed(text), &out);
    CHECK_STR(buf_str(&out), want);
}

static void expect_excerpt(const struct secrets *secrets, const char *text, const char *want)
{
    scoped_buf struct buf words = {0};

    buf_puts(&words, text);
    scoped_free char *excerpt = secrets_excerpt(secrets, &words);
    CHECK_STR(excerpt, want);
}

static void test_scrubbing(void)
{
    struct secrets secrets = {0};

    secrets_add(&secrets, "ab/cd");
    secrets_add(&secrets, "ab/cd+ef");
    secrets_add(&secrets, "424242");
    secrets_add(&secrets, "x");
    expect_json(&secrets, "{\"\\u0061b\\/cd\": [1e400, \"x\\\"\", 424242, \"ab/cd+ef!\"]}",
                "{\"[secret]\": [1e400, \"x\\\"\", \"[secret]\", \"[secret]!\"]}");
    expect_json(&secrets, "\"?k=ab%2Fcd%2Bef\"", "\"?k=[secret]\"");
    expect_excerpt(&secrets, "{\"cut\": \"ab\\/cd", "{\"cut\": \"[secret]");
    expect_excerpt(&secrets, "\n<html><style>p {}</style>\r\n<h1>Bad\tgateway</h1>ab/cd</html>",
                   "Bad gateway [secret]");
    expect_excerpt(&secrets, "1 < 2", "1 < 2");
    secrets_free(&secrets);
}

static void test_no_cut_leaves_part_of_a_secret(void)
{
    struct secrets secrets = {0};

    secrets_add(&secrets, "QQQQQQQQ");
    for (size_t before = 580; before < 610; before++) {
        scoped_buf struct buf words = {0};
        while (words.len < before)
            buf_puts(&words, words.len % 7 ? "a" : "é");
        buf_puts(&words, "QQQQQQQQ and more and more and more");
        scoped_free char *excerpt = secrets_excerpt(&secrets, &words);
        CHECK(!strchr(excerpt, 'Q') && strlen(excerpt) <= 603);
        CHECK(utf8_valid(excerpt, strlen(excerpt)));
    }
    secrets_free(&secrets);
}

static void test_endpoint(void)
{
    struct endpoint endpoint = {0};
    struct error err;

    setenv("SECRETS_TEST", "from-env", 1);
    CHECK(endpoint_set_url(&endpoint, "https://u:pass1@h.test/v1/?format=json&key=k%2B12", "/c",
                           "p", "url", &err) == 0);
    CHECK_STR(endpoint.url, "https://u:pass1@h.test/v1/c?format=json&key=k%2B12");
    CHECK_STR(endpoint.origin, "https://h.test:443");
    endpoint_set_header(&endpoint, "Authorization", "old");
    CHECK(endpoint_read_headers(&endpoint,
                                parsed("{\"headers\": {\"authorization\": \"Bearer tok1\", "
                                       "\"A\": \"acme\", \"B\": {\"env\": \"SECRETS_TEST\"}}}"),
                                "p", &err) == 0);
    CHECK(endpoint.header_count == 3);
    CHECK_STR(endpoint.headers[0], "authorization: Bearer tok1");
    expect_excerpt(&endpoint.secrets, "pass1 json k+12 tok1 acme from-env",
                   "[secret] json [secret] [secret] acme [secret]");
    CHECK(endpoint_read_headers(&endpoint, parsed("{\"headers\": {\"A\": \"1\\r\\nB: 2\"}}"), "p",
                                &err) < 0);
    CHECK_STR(err.field, "p.headers.A");
    endpoint_free(&endpoint);
}

static void expect_names(const char *list, bool secret)
{
    scoped_free char *copy = xstrdup(list);

    for (char *rest = copy, *name; (name = strsep(&rest, " "));)
        if (secrets_named_like_one(name) != secret)
            CHECK_STR(name, secret ? "a secret's name" : "an ordinary name");
}

int main(void)
{
    expect_names("Authorization X-Auth oauth2 authentication key apikey X-API-KEY APIKeyV2 appkey "
                 "keyid accessKeyId api_keys GITHUB_TOKEN authtoken clientSecret Cookie pass "
                 "DB_PASS dbpass PGPASSWORD passwd passphrase passcode X-Amz-Signature credentials "
                 "author_token",
                 true);
    expect_names("author X-Author co_authors authority authorName keyword keywords keyboard monkey "
                 "Keycloak-Realm sort_key sortKey passenger passport passage bypass compass "
                 "tokenizer max_tokens secretary",
                 false);
    test_scrubbing();
    test_no_cut_leaves_part_of_a_secret();
    test_endpoint();
    return 0;
}
