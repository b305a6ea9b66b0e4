/* Properties of the JSON functions over generated and damaged documents. */
#include "base/json/write.h"
#include "base/mem.h"
#include "base/text.h"
#include "tests/unit/check.h"

#define ROUNDS 3000

/* Writes one value twice: canonically, and with members reversed, spaces and other escapes. */
struct twins {
    struct buf plain;
    struct buf noisy;
};

static void add_both(struct twins *out, uint64_t *seed, const char *token)
{
    buf_puts(&out->plain, token);
    buf_printf(&out->noisy, "%s%.*s", token, (int)draw(seed, 5), " \n\t\r");
}

static void generate_string(struct twins *out, uint64_t *seed)
{
    static const char *const pieces[][2] = {
        {"a", "\\u0061"},
        {"\\\"", "\\u0022"},
        {"\\\\", "\\\\"},
        {"/", "\\/"},
        {"]},:", "]},:"},
        {"\\u0000", "\\u0000"},
        {"\\u0008", "\\b"},
        {" ", " "},
        {"é", "\\u00E9"},
        {"\\n", "\\u000a"},
        {"\U0001F600", "\\ud83d\\ude00"},
    };

    buf_putc(&out->plain, '"');
    buf_putc(&out->noisy, '"');
    for (uint32_t left = draw(seed, 6); left > 0; left--) {
        const char *const *piece = pieces[draw(seed, countof(pieces))];
        buf_puts(&out->plain, piece[0]);
        buf_puts(&out->noisy, piece[draw(seed, 2)]);
    }
    add_both(out, seed, "\"");
}

static void generate(struct twins *out, uint64_t *seed, int depth);

static void generate_object(struct twins *out, uint64_t *seed, int depth)
{
    struct buf members[4] = {0};
    uint32_t count = draw(seed, countof(members) + 1);

    add_both(out, seed, "{");
    for (uint32_t i = 0; i < count; i++) {
        struct twins value = {0};
        generate(&value, seed, depth - 1);
        buf_printf(&out->plain, "%s\"k%u\":%s", i ? "," : "", i, buf_str(&value.plain));
        buf_printf(&members[i], "\"\\u006b%u\" : %s%s", i, buf_str(&value.noisy), i ? ", " : "");
        buf_free(&value.plain);
        buf_free(&value.noisy);
    }
    while (count--) {
        buf_puts(&out->noisy, buf_str(&members[count]));
        buf_free(&members[count]);
    }
    add_both(out, seed, "}");
}

static void generate(struct twins *out, uint64_t *seed, int depth)
{
    static const char *const scalars[] = {"null", "true",    "false",
                                          "-0",   "1.50e+3", "98765432109876543210"};

    switch (draw(seed, depth > 0 ? 5 : 2)) {
    case 0:
        add_both(out, seed, scalars[draw(seed, countof(scalars))]);
        break;
    case 1:
        generate_string(out, seed);
        break;
    case 2:
        add_both(out, seed, "[");
        for (uint32_t left = draw(seed, 4); left > 0; left--) {
            generate(out, seed, depth - 1);
            add_both(out, seed, left > 1 ? "," : "");
        }
        add_both(out, seed, "]");
        break;
    default:
        generate_object(out, seed, depth);
    }
}

static void check_canonical(const struct buf *text, const char *want)
{
    scoped_buf struct buf got = {0};
    struct json value;
    struct error err;

    CHECK(json_parse(text->data, text->len, &value, &err) == 0);
    CHECK(json_canonical(&got, value, &err) == 0);
    CHECK_STR(got.data, want);
}

static void check_equal_values(const struct twins *twins)
{
    scoped_buf struct buf minified = {0}, merged = {0};
    struct json noisy;
    struct error err;

    check_canonical(&twins->plain, twins->plain.data);
    check_canonical(&twins->noisy, twins->plain.data);
    CHECK(json_parse(twins->noisy.data, twins->noisy.len, &noisy, &err) == 0);
    json_minify(&minified, noisy);
    CHECK(!strchr(buf_str(&minified), '\n'));
    check_canonical(&minified, twins->plain.data);
    json_put_merged(&merged, NULL, json_of(&twins->plain), noisy);
    check_canonical(&merged, twins->plain.data);
}

/* Whatever the validator lets through, the walker must cut into valid parts. */
static void check_parts(struct json value)
{
    struct json again;
    struct error err;

    CHECK(json_parse(value.text, value.len, &again, &err) == 0 && json_same(value, again));
    json_each (item, value)
        check_parts(item);
    json_each_member (key, item, value) {
        CHECK(json_type(key) == JSON_STRING);
        check_parts(item);
    }
}

/* The copy has no terminator, so that the sanitizer sees any read past its end. */
static bool survives_damage(const struct buf *text, uint64_t *seed)
{
    static const char bytes[] = "\"\\{}[],:0-e.u \x80\xff";
    size_t len = draw(seed, 4) ? text->len : 1 + draw(seed, (uint32_t)text->len);
    scoped_free char *copy = memcpy(xalloc(len), text->data, len);
    struct json value;
    struct error err;

    copy[draw(seed, (uint32_t)len)] = bytes[draw(seed, sizeof(bytes))];
    if (json_parse(copy, len, &value, &err) < 0)
        return false;
    CHECK(utf8_valid(copy, len));
    check_parts(value);
    return true;
}

static void check_any_bytes_make_a_string(uint64_t *seed)
{
    scoped_buf struct buf bytes = {0}, written = {0}, decoded = {0};
    uint32_t bound = draw(seed, 2) ? 128 : 256;
    struct json value;
    struct error err;

    for (uint32_t left = draw(seed, 12); left > 0; left--)
        buf_putc(&bytes, (char)draw(seed, bound));
    json_put_buf(&written, NULL, &bytes);
    CHECK(json_parse(written.data, written.len, &value, &err) == 0);
    json_decode(value, &decoded);
    bool same = decoded.len == bytes.len && memcmp(decoded.data, buf_str(&bytes), bytes.len) == 0;
    CHECK(same == utf8_valid(bytes.data, bytes.len));
}

int main(void)
{
    uint64_t seed = 1;
    int survivors = 0;

    for (int round = 0; round < ROUNDS; round++) {
        struct twins twins = {0};
        generate(&twins, &seed, 4);
        check_equal_values(&twins);
        for (int i = 0; i < 10; i++)
            survivors += survives_damage(&twins.noisy, &seed);
        check_any_bytes_make_a_string(&seed);
        buf_free(&twins.plain);
        buf_free(&twins.noisy);
    }
    /* Both outcomes must be common, or the damage tested little. */
    CHECK(survivors > ROUNDS / 2 && survivors < ROUNDS * 5);
}
