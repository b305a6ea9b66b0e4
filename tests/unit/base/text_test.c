#include "base/mem.h"
#include "base/text.h"
#include "tests/unit/check.h"

static void test_every_character_round_trips(void)
{
    scoped_buf struct buf text = {0};
    uint32_t decoded;

    for (uint32_t character = 0; character <= 0x10FFFF; character++) {
        bool surrogate = character >= 0xD800 && character <= 0xDFFF;
        buf_truncate(&text, 0);
        utf8_encode(&text, character);
        CHECK(utf8_decode(text.data, text.len, &decoded) == (surrogate ? 0 : text.len));
        CHECK(surrogate || decoded == character);
        CHECK(text.len == 1 || utf8_decode(text.data, text.len - 1, &decoded) == 0);
    }
}

static void test_bad_bytes(void)
{
    static const char *const cases[] = {
        "\x80",       "\xc0\xaf",         "\xc1\xbf",         "\xe0\x9f\xbf",         "\xc3(",
        "ok\xe2\x82", "\xf0\x8f\xbf\xbf", "\xf4\x90\x80\x80", "\xf8\x88\x80\x80\x80",
    };

    for (size_t i = 0; i < countof(cases); i++)
        CHECK(!utf8_valid(cases[i], strlen(cases[i])));
    CHECK(utf8_valid("aé€😀", strlen("aé€😀")) && utf8_valid("", 0));
}

static void test_shorten(void)
{
    static const struct {
        const char *text;
        size_t limit;
        const char *want;
    } cases[] = {
        {"abcd", 4, "abcd"},
        {"abcdefgh", 4, "ab\n[... 4 bytes left out ...]\ngh"},
        {"a€€€b", 6, "a\n[... 9 bytes left out ...]\nb"},
        {"abc", 0, "\n[... 3 bytes left out ...]\n"},
    };

    for (size_t i = 0; i < countof(cases); i++) {
        scoped_buf struct buf out = {0};
        text_shorten(&out, cases[i].text, strlen(cases[i].text), cases[i].limit);
        CHECK_STR(out.data, cases[i].want);
    }
}

static void test_shorten_keeps_whole_characters(uint64_t *seed)
{
    static const char *const characters[] = {"a", "é", "€", "😀"};
    scoped_buf struct buf text = {0}, out = {0};

    for (uint32_t left = 1 + draw(seed, 40); left > 0; left--)
        buf_puts(&text, characters[draw(seed, countof(characters))]);
    size_t limit = text.len * draw(seed, 100) / 100;
    text_shorten(&out, text.data, text.len, limit);
    CHECK(utf8_valid(out.data, out.len));
    size_t head = strcspn(out.data, "\n");
    const char *tail = strrchr(out.data, '\n') + 1;
    size_t left_out = strtoul(out.data + head + strlen("\n[... "), NULL, 10);
    CHECK(head + strlen(tail) <= limit && head + left_out + strlen(tail) == text.len);
    CHECK(memcmp(out.data, buf_str(&text), head) == 0);
    CHECK_STR(tail, buf_str(&text) + head + left_out);
}

static void test_visible(void)
{
    static const char *const cases[][2] = {
        {"tab\tand\né😀", "tab\tand\né😀"},
        {"\x1b[2J\r\a\x7f", "\\x1b[2J\\x0d\\x07\\x7f"},
        {"\xc2\x9b", "\\u{009b}"},
        {"\x9b\xff", "\\x9b\\xff"},
        {"\u202Ex\u202C\u200B", "\\u{202e}x\\u{202c}\\u{200b}"},
        {"\U000E0041", "\\u{e0041}"},
    };

    for (size_t i = 0; i < countof(cases); i++) {
        scoped_buf struct buf out = {0};
        text_visible(&out, cases[i][0], strlen(cases[i][0]));
        CHECK_STR(out.data, cases[i][1]);
    }
}

static void test_visible_leaves_nothing_hidden(uint64_t *seed)
{
    scoped_buf struct buf text = {0}, out = {0};
    uint32_t character;

    for (int i = 0; i < 20; i++) {
        if (draw(seed, 2))
            buf_putc(&text, (char)draw(seed, 256));
        else
            utf8_encode(&text, draw(seed, 0x2100));
    }
    text_visible(&out, text.data, text.len);
    CHECK(out.len >= text.len);
    for (size_t at = 0, size; at < out.len; at += size) {
        size = utf8_decode(out.data + at, out.len - at, &character);
        CHECK(size && !text_is_invisible(character));
    }
}

int main(void)
{
    uint64_t seed = 1;

    test_every_character_round_trips();
    test_bad_bytes();
    test_shorten();
    test_visible();
    for (int round = 0; round < 5000; round++) {
        test_shorten_keeps_whole_characters(&seed);
        test_visible_leaves_nothing_hidden(&seed);
    }
}
