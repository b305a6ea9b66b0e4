#include "server/egress/scrubber.h"

#include "base/base64.h"
#include "base/mem.h"
#include "tests/unit/check.h"

static void check_scrubbed(const char *secret, const char *text, const char *wanted)
{
    struct scrubber scrubber = {0};
    scoped_buf struct buf copy = {0};

    scrubber_add(&scrubber, secret, "#");
    buf_puts(&copy, text);
    scrubber_apply(&scrubber, &copy);
    CHECK_STR(buf_str(&copy), wanted);
    scrubber_free(&scrubber);
}

static void test_examples(void)
{
    check_scrubbed("ab/cd ef", "AB\\/cd+ef,ab%252Fcd%20ef,ab/cd e", "#,#,ab/cd e");
    check_scrubbed("a%41\\&lt;b", "a%41\\&lt;b a%2541%5C%26lt%3Bb a%41\\\\&amp;lt;b", "# # #");
    check_scrubbed("abcdefgh", "6162636465666768 YWJj\r\nZGVm\\nZ2g=", "# #=");
    check_scrubbed("??\?>>>???", "Pz8_Pj4-Pz8_ Pz8%2FPj4%2BPz8\\/", "# #");
    check_scrubbed("abcdefgh", "%\\u00&#x&#1;abcdefg\\", "%\\u00&#x&#1;abcdefg\\");
}

static void test_at_random(void)
{
    static const char *const escapes[] = {"%%%02X", "%%%02x", "\\u%04x", "&#%d;", "&#x%X;", "%c"};
    uint64_t seed = 11;

    for (int round = 0; round < 3000; round++) {
        char secret[40] = "";
        scoped_buf struct buf escaped = {0};
        scoped_buf struct buf encoded = {0};
        scoped_buf struct buf decoded = {0};
        for (uint32_t i = 0, len = SCRUBBER_SHORTEST + draw(&seed, 30); i < len; i++) {
            secret[i] = (char)(' ' + draw(&seed, 95));
            /* No encoder leaves the start of its own escapes as it is. */
            uint32_t ways = countof(escapes) - (strchr("%\\&", secret[i]) != NULL);
            buf_printf(&escaped, escapes[draw(&seed, ways)], secret[i]);
        }
        check_scrubbed(secret, secret, "#");
        check_scrubbed(secret, escaped.data, "#");

        size_t shift = draw(&seed, 3);
        scoped_free char *padded = xprintf("%*s%s", (int)shift, "", secret);
        base64_encode(&encoded, padded, strlen(padded));
        CHECK(base64_decode(&decoded, encoded.data, encoded.len));
        CHECK_STR(decoded.data, padded);
        scoped_free char *wanted =
            xprintf("%.*s#%s", (int)shift, encoded.data, strchrnul(encoded.data, '='));
        check_scrubbed(secret, encoded.data, wanted);
    }
}

int main(void)
{
    test_examples();
    test_at_random();
    return 0;
}
