/* What E2B's SDKs send, and what a worker answers them. */
#include "api/e2b/replies.h"
#include "api/e2b/requests.h"
#include "base/json/write.h"
#include "server/egress/credentials.h"
#include "server/http/auth.h"
#include "tests/fuzz/fuzz.h"

#include <string.h>

/* Whatever went in, a call is one string literal on one line. */
static void check_call(const struct buf *code)
{
    const char *literal = strchr(code->data, ',') + 1;
    struct json value;

    CHECK(strcspn(code->data, "\r\n") == code->len);
    CHECK(json_parse(literal, strlen(literal) - 1, &value, IGNORE_ERROR) == 0);
    CHECK(json_type(value) == JSON_STRING);
}

static void read_bytes(const char *bytes, size_t size)
{
    static const struct auth auth = {.token_secret = "secret"};
    scoped_free char *text = xmemdup(bytes, size);
    scoped_buf struct buf code = {0};
    struct query pairs = {0};
    struct masking masking = {0};
    char run[ID_SIZE];

    if (e2b_code_of_process(&code, bytes, size, "1000", &masking, IGNORE_ERROR) == 0)
        check_call(&code);
    buf_free(&masking.masks);
    e2b_read_metadata_filter(text, &pairs, IGNORE_ERROR);
    query_free(&pairs);
    CHECK(auth_identify_token(&auth, text, &(struct caller){0}, run, IGNORE_ERROR) < 0);
}

/* Taking the masks off the run's request gives the variables back. */
static void check_masks(struct json envs, struct json run, struct json masks)
{
    scoped_credentials struct credentials *set = NULL;
    scoped_buf struct buf text = {0}, before = {0}, after = {0};

    if (credentials_add_masks(&set, NULL, masks, "key", IGNORE_ERROR) < 0)
        return;
    json_put(&text, NULL, json_get(json_get(json_get(run, "variables"), "_e2b"), "envs"));
    credentials_unmask(set, &text);
    check_written(&text);
    if (json_present(envs) && json_canonical(&before, envs, IGNORE_ERROR) == 0) {
        CHECK(json_canonical(&after, json_of(&text), IGNORE_ERROR) == 0);
        CHECK(json_same(json_of(&before), json_of(&after)));
    }
}

static void read_request(struct json body)
{
    scoped_buf struct buf run = {0}, cell = {0}, call = {0};
    struct masking masking = {0};

    if (e2b_read_creation(body, 0, &(struct e2b_sandbox){0}, IGNORE_ERROR) == 0) {
        e2b_put_run(&run, body, NULL, "default", &(struct policy){0}, &masking);
        check_written(&run);
        check_masks(json_get(body, "envVars"), json_of(&run), json_of(&masking.masks));
        buf_free(&masking.masks);
    }
    e2b_code_of_cell(&cell, body, &masking, IGNORE_ERROR);
    buf_free(&masking.masks);
    if (e2b_code_of_call(&call, "stat", body, IGNORE_ERROR) == 0)
        check_call(&call);
}

static void read_outcome(struct json outcome)
{
    scoped_buf struct buf lines = {0}, frames = {0}, whole = {0}, file = {0};

    e2b_cell_reply.render(&lines, outcome, "");
    CHECK(e2b_take_status(&lines) == 200);
    CHECK(!strstr(lines.data, "\xE2\x80\xA8"));
    for (struct input rest = {lines.data, lines.data + lines.len}; rest.at < rest.end;)
        CHECK(json_get(input_json(&rest), "type").text);
    e2b_process_reply.render(&frames, outcome, "notice");
    e2b_json_reply.render(&whole, outcome, "");
    CHECK(e2b_take_status(&whole) >= 200);
    check_written(&whole);
    e2b_file_reply.render(&file, outcome, "");
    CHECK(e2b_take_status(&file) < 600);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct input input = input_of(data, size);
    struct json first = input_json(&input);

    read_bytes((const char *)data, size);
    read_request(first);
    read_outcome(first);
    return 0;
}
