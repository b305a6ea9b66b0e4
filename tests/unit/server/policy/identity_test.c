/* Which writes are the same one: by example, and over seeded requests in many spellings. */
#include "server/policy/identity.h"

#include "base/base64.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/policy/placeholders.h"
#include "tests/unit/check.h"

#define ORIGIN "https://pay.test"
#define TARGET JSON_LITERAL("\"" ORIGIN "\"")
#define AS_JSON "Content-Type: application/json\n"
#define AS_FORM "Content-Type: application/x-www-form-urlencoded\n"
#define AS_PARTS(boundary) "Content-Type: multipart/form-data; boundary=" boundary "\n"
#define PART(boundary, rest, value) \
    "--" boundary "\r\nContent-Disposition: form-data; " rest "\r\n\r\n" value "\r\n"
#define FIELDS_DRAWN 6

/* From the least alike to the most. */
enum likeness {
    OTHER_PLACE,
    SAME_PLACE,
    SAME_SHAPE,
    NEAR_MATCH,
    SAME
};

struct request {
    const char *path, *headers, *body, *method;
    size_t len; /* Of a body that holds a NUL. */
};

static struct json parsed(const char *text)
{
    struct json value = {0};
    struct error err;

    CHECK(!text || json_parse(text, strlen(text), &value, &err) == 0);
    return value;
}

static struct json write_request(struct buf *out, struct request request)
{
    scoped_free char *url = xprintf(ORIGIN "%s", request.path ? request.path : "/");
    scoped_free char *headers = xstrdup(request.headers ? request.headers : "");
    const char *body = request.body ? request.body : "";
    scoped_buf struct buf encoded = {0};

    json_open(out, NULL, '{');
    json_put_str(out, "method", request.method ? request.method : "POST");
    json_put_str(out, "url", url);
    json_open(out, "headers", '{');
    for (char *rest = headers, *line; *(line = strsep(&rest, "\n"));) {
        const char *name = strsep(&line, ":");
        json_put_str(out, name, line + 1);
    }
    json_close(out, '}');
    base64_encode(&encoded, body, request.len ? request.len : strlen(body));
    json_put_buf(out, "body_base64", &encoded);
    json_close(out, '}');
    return json_of(out);
}

static struct identity of_request(struct request request, const char *declared)
{
    scoped_buf struct buf text = {0};

    return identity_of(TARGET, write_request(&text, request), (struct json){0}, parsed(declared));
}

static struct identity of_call(const char *arguments, const char *bound, const char *declared)
{
    return identity_of(JSON_LITERAL("\"pay\""), parsed(arguments), parsed(bound), parsed(declared));
}

static enum likeness likeness(struct identity a, struct identity b)
{
    bool same[] = {!strcmp(a.place, b.place), !strcmp(a.shape, b.shape),
                   !strcmp(a.content, b.content), !strcmp(a.exact, b.exact)};

    CHECK(same[0] >= same[1] && same[1] >= same[2] && same[2] >= same[3]);
    return (enum likeness)(same[0] + same[1] + same[2] + same[3]);
}

static bool declared_same(struct identity a, struct identity b)
{
    CHECK(*a.declared && *b.declared);
    return strcmp(a.declared, b.declared) == 0;
}

static void test_tool_calls(void)
{
    static const struct {
        const char *a, *b;
        enum likeness wanted;
    } cases[] = {
        {"{\"a\":5,\"b\":{\"x\":\"é\",\"y\":1.50}}",
         "{\"b\":{\"y\":1.5,\"x\":\"\\u00e9\"}, \"a\":5.0}", SAME},
        {"{\"a\":50}", "{\"a\":5}", SAME_PLACE},
        {"{\"a\":1.0e10}", "{\"a\":1.0e1}", SAME_PLACE},
        {"{\"a\":9007199254740993}", "{\"a\":9007199254740992}", SAME_PLACE},
        {"{\"a\":\"5.0\"}", "{\"a\":\"5\"}", SAME_SHAPE},
        {"{\"a\":\"5\"}", "{\"a\":5}", SAME_PLACE},
        {"{\"a\":[1,2]}", "{\"a\":[2,1]}", SAME_PLACE},
        {"{\"a\":[\"x\",{\"k\":\"y\\\"\"}]}", "{\"a\":[\"\",{\"k\":\"z\"}]}", SAME_SHAPE},
        {"{\"a\":\"x\"}", "{\"b\":\"x\"}", SAME_PLACE},
        {"{\"a\":\"\\ud800\"}", "{\"a\":\"\\ud801\"}", SAME_SHAPE},
        {"{\"a\":1,\"a\":2}", "{\"a\":2,\"a\":1}", SAME_PLACE},
    };

    for (size_t i = 0; i < countof(cases); i++)
        CHECK(likeness(of_call(cases[i].a, NULL, NULL), of_call(cases[i].b, NULL, NULL)) ==
              cases[i].wanted);
    CHECK(likeness(of_call("{}", NULL, NULL), identity_of(JSON_LITERAL("\"mail\""), parsed("{}"),
                                                          parsed(NULL), parsed(NULL))) ==
          OTHER_PLACE);
}

static void test_declared_arguments(void)
{
    const char *names = "[\"order\",\"line\"]", *call = "{\"order\":7,\"line\":1,\"note\":\"a\"}";
    struct identity first = of_call(call, NULL, names);

    CHECK(
        declared_same(first, of_call("{\"line\":1,\"order\":7.0}", "{}", "[\"line\",\"order\"]")));
    CHECK(!declared_same(first, of_call("{\"order\":1,\"line\":7}", NULL, names)));
    CHECK(!declared_same(first, of_call(call, "{\"note\":\"a\"}", names)));
    CHECK(!declared_same(first, of_call(call, NULL, "[\"order\"]")));
    CHECK_STR(of_call("{\"order\":7}", NULL, names).declared, "");
    CHECK_STR(of_call("{\"order\":7,\"line\":null}", NULL, names).declared, "");
    CHECK_STR(of_call(call, NULL, "[]").declared, "");
    CHECK_STR(of_call(call, NULL, NULL).declared, "");
}

static const struct {
    struct request a, b;
    enum likeness wanted;
} request_cases[] = {
    {{"/a"}, {"/b"}, OTHER_PLACE},
    {{"/a%2Fb"}, {"/a/b"}, OTHER_PLACE},
    {{"/%7ea%2f"}, {"/~a%2F"}, SAME},
    {{"/a"}, {"/a", .method = "DELETE"}, SAME_PLACE},
    {{"/?a=1&b=x+y"}, {"/?b=x%20y&a=1"}, SAME},
    {{"/?a=1&a=2"}, {"/?a=2&a=1"}, SAME_PLACE},
    {{"/?a=x%26b%3Dy"}, {"/?a=x&b=y"}, SAME_PLACE},
    {{"/?uploads"}, {"/?uploads="}, SAME_SHAPE},
    {{"/?i[][a]=1&i[][b]=2&i[][a]=3"}, {"/?i[][a]=1&i[][a]=3&i[][b]=2"}, SAME_PLACE},
    {{"/?X-Amz-Algorithm=A&X-Amz-Date=1&X-Amz-Signature=a&part=1"},
     {"/?X-Amz-Algorithm=A&X-Amz-Date=2&X-Amz-Signature=b&part=1"},
     SAME},
    {{"/?AWSAccessKeyId=a&Signature=a&Expires=1"},
     {"/?AWSAccessKeyId=b&Signature=b&Expires=2"},
     SAME},
    {{"/?sv=1&sig=a&se=1"}, {"/?sv=1&sig=b&se=2"}, SAME},
    {{"/?sig=TERM"}, {"/?sig=KILL"}, SAME_SHAPE},
    {{"/?expires=1"}, {"/?expires=2"}, SAME_PLACE},

    {{.headers = AS_JSON, "{\"a\":5,\"b\":\"x\"}"},
     {.headers = "content-type: application/json; charset=UTF-8\n", "{\"b\": \"x\", \"a\": 5.0}"},
     SAME},
    {{.headers = AS_JSON, "{\"a\":5,\"b\":6}"},
     {.headers = AS_FORM, "{\"b\":6,\"a\":5}"},
     NEAR_MATCH},
    {{.body = "{\"a\":5}", "PUT"}, {.body = "{\"a\": 5}", "PUT"}, SAME_SHAPE},
    {{.headers = AS_JSON, "{\"a\":1,\"a\":2}"}, {.headers = AS_JSON, "{\"a\":2}"}, SAME_PLACE},
    {{.headers = AS_JSON, "{\"a\":1"}, {.headers = AS_JSON, "{\"a\": 1"}, SAME_SHAPE},
    {{.headers = AS_FORM, "cents=5&to=a+b"}, {.headers = AS_FORM, "to=a%20b&cents=5"}, SAME},
    {{.headers = AS_FORM, "cents=5&to=a"}, {.headers = AS_FORM, "cents=5&to=b"}, SAME_SHAPE},
    {{.headers = AS_FORM, "cents=5&to=a"}, {.headers = AS_FORM, "cents=6&to=a"}, SAME_PLACE},
    {{.headers = AS_FORM, "version=1.0"}, {.headers = AS_FORM, "version=1"}, SAME_PLACE},
    {{.headers = AS_FORM, "a=%00x"}, {.headers = AS_FORM, "a=%00y"}, SAME_SHAPE},
    {{.headers = AS_FORM, "a=1&b=2\n"}, {.headers = AS_FORM, "b=2\n&a=1"}, SAME_SHAPE},
    {{"/?a=1", AS_FORM}, {"/", AS_FORM, "a=1"}, SAME_PLACE},
    {{.headers = AS_FORM}, {0}, SAME},
    {{.body = "a\0b", .len = 3}, {.body = "a\0c", .len = 3}, SAME_SHAPE},

    {{.headers = AS_PARTS("x"),
      PART("x", "name=\"a\"", "1") PART("x", "name=\"f\"", "z") "--x--\r\n"},
     {.headers = AS_PARTS("\"y y\""),
      PART("y y", "name=\"f\"", "z") PART("y y", "name=\"a\"", "1") "--y y--"},
     SAME},
    {{.headers = AS_PARTS("x"), PART("x", "name=\"f\"; filename=\"a\"", "z") "--x--"},
     {.headers = AS_PARTS("x"), PART("x", "name=\"f\"; filename=\"b\"", "z") "--x--"},
     SAME_SHAPE},
    {{.headers = AS_PARTS("x"), PART("x", "name=\"f\"", "z") "--x--"},
     {.headers = AS_PARTS("x"), PART("x", "name=\"f\"", "z\r\n") "--x--"},
     SAME_SHAPE},
    {{.headers = AS_PARTS("x"), PART("x", "name=\"f\"", "z") "--x--"},
     {.headers = AS_PARTS("x"), PART("x", "name=\"f\"", "z") "--x--\r\nmore"},
     SAME_PLACE},
    {{.headers = "Content-Encoding: aws-chunked\nX-Amz-Trailer: x-amz-checksum-crc32\n",
      "2;chunk-signature=a\r\nhe\r\n3\r\nllo\r\n0\r\nx-amz-checksum-crc32:a\r\n\r\n"},
     {.body = "hello"},
     SAME},
    {{.headers = "Content-Encoding: aws-chunked\n", "9\r\nhello\r\n"},
     {.headers = "Content-Encoding: aws-chunked\n", "9\r\nhellp\r\n"},
     SAME_SHAPE},
    {{.headers = "Content-Encoding: gzip\n", "\x1f\x8b\x08\x01time12data"},
     {.headers = "Content-Encoding: gzip\n", "\x1f\x8b\x08\x01TIME12data"},
     SAME},

    {{.headers =
          "Idempotency-Key: a\nAuthorization: Bearer a\nUser-Agent: a\nAccept: */*\n"
          "X-Stripe-Client-Telemetry: 1\nX-Stripe-Client-User-Agent: a\nDate: a\nCookie: a\n"
          "X-Stainless-Retry-Count: 1\namz-sdk-request: attempt=2\namz-sdk-invocation-id: a\n"
          "X-Amz-Date: a\ntraceparent: a\nX-Request-Id: a\nX-Api-Key: a\n"},
     {0},
     SAME},
    {{.headers = "A: 1\nB: 2\n"}, {.headers = "b: 2\na: 1\n"}, SAME},
    {{.headers = "Stripe-Account: a\n"}, {.headers = "Stripe-Account: b\n"}, NEAR_MATCH},
    {{.headers = "If-Match: a\n"}, {0}, NEAR_MATCH},
    {{.headers = "X-Amz-Meta-Timestamp: 1\n"},
     {.headers = "X-Amz-Meta-Timestamp: 2\n"},
     NEAR_MATCH},
};

static void test_requests(void)
{
    for (size_t i = 0; i < countof(request_cases); i++) {
        enum likeness found =
            likeness(of_request(request_cases[i].a, NULL), of_request(request_cases[i].b, NULL));
        if (found != request_cases[i].wanted)
            fprintf(stderr, "case %zu is of likeness %d\n", i, found);
        CHECK(found == request_cases[i].wanted);
    }
}

enum secret_place {
    IN_HEADER,
    IN_BASIC,
    IN_QUERY
};

static struct identity with_secret(const char *name, enum secret_place place)
{
    scoped_free char *placeholder = placeholder_of(name);
    scoped_free char *path = xprintf("/?id=1&token=%s", place == IN_QUERY ? placeholder : "");
    scoped_buf struct buf header = {0};

    buf_printf(&header, "Authorization: %s", place == IN_BASIC ? BASIC : "Bearer ");
    if (place == IN_BASIC)
        base64_encode(&header, placeholder, strlen(placeholder));
    buf_printf(&header, "%s\n", place == IN_HEADER ? placeholder : "");
    return of_request((struct request){path, header.data}, "[\"id\"]");
}

static void test_secrets_count_by_name(void)
{
    for (enum secret_place place = IN_HEADER; place <= IN_QUERY; place++) {
        CHECK(likeness(with_secret("KEY_A", place), with_secret("KEY_B", place)) == NEAR_MATCH);
        CHECK(!declared_same(with_secret("KEY_A", place), with_secret("KEY_B", place)));
    }
    CHECK(likeness(with_secret("KEY_A", IN_HEADER), with_secret("KEY_A", IN_BASIC)) == SAME);
}

static void test_declared_fields(void)
{
    const char *names = "[\"order\",\"shop\"]";
    struct identity first = of_request((struct request){"/?shop=a", AS_FORM, "order=7&n=a"}, names);
    static const struct request others[] = {
        {"/?shop=b", AS_FORM, "order=7"},
        {"/?shop=a", AS_FORM, "order=7&order=8"},
        {"/other?shop=a", AS_FORM, "order=7"},
        {"/?shop=a", AS_FORM, "order=7", "DELETE"},
        {"/?shop=a", AS_FORM "Stripe-Account: b\n", "order=7"},
    };

    CHECK(declared_same(
        first, of_request((struct request){"/?shop=a&x=1", AS_FORM "A: b\n", "order=7"}, names)));
    for (size_t i = 0; i < countof(others); i++)
        CHECK(!declared_same(first, of_request(others[i], names)));
    CHECK(declared_same(
        of_request((struct request){"/", AS_JSON, "{\"order\":7,\"shop\":1,\"n\":1}"}, names),
        of_request((struct request){"/", AS_JSON, "{\"shop\":1,\"order\":7}"}, names)));
    CHECK_STR(of_request((struct request){"/", AS_FORM, "order=7"}, names).declared, "");
    CHECK_STR(of_request((struct request){"/?shop=a", AS_JSON, "{\"order\":7,\"order\":8}"}, names)
                  .declared,
              "");
}

static void test_own_keys(void)
{
    struct request keyed = {.headers = "idempotency-KEY: k1\n"};
    scoped_buf struct buf text = {0};
    scoped_free char *key = identity_own_key(TARGET, write_request(&text, keyed));

    CHECK_STR(key, "k1");
    CHECK(!identity_own_key(JSON_LITERAL("\"pay\""), json_of(&text)));
    CHECK_STR(of_request((struct request){0}, NULL).key, "");
    CHECK_STR(of_request((struct request){"/b", "Idempotency-Key: k1\n"}, NULL).key,
              of_request(keyed, NULL).key);
    CHECK(strcmp(of_request((struct request){"/", "Idempotency-Key: k2\n"}, NULL).key,
                 of_request(keyed, NULL).key) != 0);
}

static void test_differences(void)
{
    scoped_buf struct buf a = {0}, b = {0}, of_tool = {0}, of_host = {0}, of_long = {0};
    scoped_free char *first = xprintf("{\"t\":\"%05000d\"}", 1);
    scoped_free char *second = xprintf("{\"t\":\"%05000d\"}", 2);

    identity_put_differences(&of_tool, NULL, JSON_LITERAL("\"pay\""),
                             parsed("{\"a\":5,\"b\":\"x\",\"c\":1}"),
                             parsed("{\"b\":\"y\",\"a\":5.0}"));
    CHECK_STR(of_tool.data,
              "{\"b\":{\"earlier\":\"x\",\"now\":\"y\"},\"c\":{\"earlier\":1,\"now\":null}}");
    identity_put_differences(
        &of_host, NULL, TARGET,
        write_request(&a, (struct request){"/", AS_FORM "A: 1\nDate: 1\n", "n=1&to=a"}),
        write_request(&b, (struct request){"/", AS_FORM "B: 2\nDate: 2\n", "to=b&n=1"}));
    CHECK_STR(of_host.data, "{\"body\":{\"earlier\":\"n=1&to=a\",\"now\":\"n=1&to=b\"},"
                            "\"headers\":{\"earlier\":{\"a\":\"1\"},\"now\":{\"b\":\"2\"}}}");
    identity_put_differences(&of_long, NULL, JSON_LITERAL("\"pay\""), parsed(first),
                             parsed(second));
    CHECK(of_long.len < 300 && strstr(of_long.data, "001") && strstr(of_long.data, "002"));
}

/* Fields with distinct names, whose values are full of what the encodings give a meaning. */
struct drawn {
    char values[FIELDS_DRAWN][8];
};

static void add_encoded(struct buf *out, const char *value, enum json_type as, uint64_t *seed)
{
    for (; *value; value++) {
        if (*value >= 'a' && draw(seed, 2))
            buf_putc(out, *value);
        else
            buf_printf(out,
                       as == JSON_STRING ? "\\u%04x"
                       : draw(seed, 2)   ? "%%%02x"
                                         : "%%%02X",
                       *value);
    }
}

/* Each time in another order, with other escapes and another boundary. */
static struct identity spell(const struct drawn *drawn, uint32_t kind, uint64_t *seed)
{
    uint32_t first = draw(seed, FIELDS_DRAWN), boundary = draw(seed, 1000000);
    scoped_free char *as_parts = xprintf(AS_PARTS("B%u"), boundary);
    scoped_buf struct buf body = {0};

    for (uint32_t i = 0; i < FIELDS_DRAWN; i++) {
        uint32_t at = (first + i) % FIELDS_DRAWN;
        if (kind == 0) {
            buf_printf(&body, "%s%*s\"f%u\":\"", i ? "," : "{", (int)draw(seed, 3), "", at);
            add_encoded(&body, drawn->values[at], JSON_STRING, seed);
            buf_puts(&body, i + 1 < FIELDS_DRAWN ? "\"" : "\"}");
        } else if (kind == 1) {
            buf_printf(&body, "%sf%u=", i ? "&" : "", at);
            add_encoded(&body, drawn->values[at], JSON_ABSENT, seed);
        } else {
            buf_printf(&body, PART("B%u", "name=\"f%u\"", "%s"), boundary, at, drawn->values[at]);
        }
    }
    if (kind == 2)
        buf_printf(&body, "--B%u--\r\n", boundary);
    const char *types[] = {AS_JSON, AS_FORM, as_parts};
    return of_request((struct request){"/", types[kind], body.data}, "[\"f0\"]");
}

static void test_seeded_spellings(void)
{
    static const char letters[] = "ab &=+%\"\\\r\n-:";

    for (uint64_t round = 0; round < 3000; round++) {
        uint64_t seed = round;
        struct drawn drawn = {0};
        for (size_t i = 0; i < FIELDS_DRAWN; i++)
            for (uint32_t at = 0, len = draw(&seed, 7); at < len; at++)
                drawn.values[i][at] = letters[draw(&seed, sizeof(letters) - 1)];
        uint32_t kind = draw(&seed, 3), changed = draw(&seed, FIELDS_DRAWN);
        struct identity first = spell(&drawn, kind, &seed);
        CHECK(likeness(first, spell(&drawn, kind, &seed)) == SAME);

        char *value = drawn.values[changed];
        value[strlen(value)] = letters[draw(&seed, sizeof(letters) - 1)];
        struct identity other = spell(&drawn, kind, &seed);
        CHECK(likeness(first, other) == SAME_SHAPE);
        CHECK(declared_same(first, other) == (changed != 0));
    }
}

static void test_more_fields_than_are_parsed(void)
{
    scoped_buf struct buf body = {0};

    for (int i = 0; i < 70000; i++)
        buf_puts(&body, "a=1&");
    struct identity first = of_request((struct request){"/", AS_FORM, body.data}, NULL);
    body.data[body.len - 2] = '2';
    CHECK(likeness(first, of_request((struct request){"/", AS_FORM, body.data}, NULL)) <
          NEAR_MATCH);
}

/* Journals hold these, so they may never change. */
static void test_stored_digests(void)
{
    struct identity call = of_call("{\"s\":\"x\",\"n\":5}", NULL, "[\"n\"]");
    struct identity request =
        of_request((struct request){"/a?q=x", AS_FORM "Idempotency-Key: k\n", "n=5"}, "[\"n\"]");

    CHECK_STR(call.place, "342998a12a754149cea78ec1b7bd99a9");
    CHECK_STR(call.exact, "a4dd971a24e7582fb02dad41e582ee3f");
    CHECK_STR(call.shape, "68b8436d11700f7460273c0e8528fbf6");
    CHECK_STR(call.declared, "90d4ebf4712d59b962e8a208a397fdbd");
    CHECK_STR(request.place, "be6c4e153b39debaaa0082d5e14d2aac");
    CHECK_STR(request.content, "de95d0e6db0a31d740c0987c24a24235");
    CHECK_STR(request.exact, "e658746b789a6b012843f5402cb07969");
    CHECK_STR(request.shape, "d17b8105fc71e5bb45bdcb3dd1f5b1c1");
    CHECK_STR(request.declared, "678ed49a278649224ba9a13b159a190e");
    CHECK_STR(request.key, "9f76da697cde3212e9771e20b504a6c6");
}

int main(void)
{
    test_stored_digests();
    test_tool_calls();
    test_declared_arguments();
    test_requests();
    test_secrets_count_by_name();
    test_declared_fields();
    test_own_keys();
    test_differences();
    test_seeded_spellings();
    test_more_fields_than_are_parsed();
    return 0;
}
