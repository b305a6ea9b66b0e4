/* Two lines of JSON, a request and the names of an identity, and then a body. Nothing is sent. */
#include "base/base64.h"
#include "base/json/fields.h"
#include "server/policy/identity.h"
#include "tests/fuzz/fuzz.h"

static struct json with_body(struct buf *out, struct json request, const char *body, size_t len)
{
    scoped_buf struct buf encoded = {0};

    base64_encode(&encoded, body, len);
    json_open(out, NULL, '{');
    json_put_members(out, request, FIELDS("body_base64"));
    json_put_buf(out, "body_base64", &encoded);
    json_close(out, '}');
    return json_of(out);
}

static void compare(struct json target, struct json a, struct json b, struct json declared)
{
    struct identity first = identity_of(target, a, (struct json){0}, declared);
    struct identity second = identity_of(target, b, (struct json){0}, declared);
    scoped_buf struct buf differences = {0};

    identity_put_differences(&differences, NULL, target, a, b);
    check_written(&differences);
    if (strcmp(first.content, second.content) == 0)
        CHECK(strcmp(first.shape, second.shape) == 0);
    if (strcmp(first.exact, second.exact) == 0) {
        CHECK(strcmp(first.content, second.content) == 0);
        CHECK_STR(differences.data, "{}");
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct input input = input_of(data, size);
    struct json request = input_json(&input);
    struct json declared = input_json(&input);
    size_t len = (size_t)(input.end - input.at);
    scoped_buf struct buf whole = {0};
    scoped_buf struct buf shorter = {0};

    if (json_type(request) != JSON_OBJECT)
        return 0;
    compare(JSON_LITERAL("\"https://a.test\""), with_body(&whole, request, input.at, len),
            with_body(&shorter, request, input.at, len - (len > 0)), declared);
    compare(JSON_LITERAL("\"tool\""), request, json_of(&shorter), declared);
    return 0;
}
