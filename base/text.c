#include "base/text.h"

#include "base/mem.h"

#include <string.h>
#include <unictype.h>
#include <uninorm.h>

#define PRIVATE_USE_PLANE 0xF0000

static bool is_continuation(char byte)
{
    return ((unsigned char)byte & 0xC0) == 0x80;
}

size_t utf8_decode(const char *text, size_t len, uint32_t *character)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    unsigned char lead = (unsigned char)text[0];

    *character = lead;
    if (lead < 0x80)
        return 1;
    size_t size = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
    if (lead < 0xC2 || lead > 0xF4 || size > len)
        return 0;
    uint32_t value = lead & (0xFFU >> (size + 1));
    for (size_t i = 1; i < size; i++) {
        if (!is_continuation(text[i]))
            return 0;
        value = value << 6 | ((unsigned char)text[i] & 0x3F);
    }
    if (value < smallest[size] || value > 0x10FFFF || (value >= 0xD800 && value <= 0xDFFF))
        return 0;
    *character = value;
    return size;
}

char *utf8_write(char *to, uint32_t character)
{
    int more = character >= 0x10000 ? 3 : character >= 0x800 ? 2 : character >= 0x80;

    *to++ = (char)((more ? 0xFF80U >> more : 0) | character >> (6 * more));
    while (more--)
        *to++ = (char)(0x80 | (character >> (6 * more) & 0x3F));
    return to;
}

void utf8_encode(struct buf *out, uint32_t character)
{
    buf_end_at(out, utf8_write(buf_reserve(out, 4), character));
}

bool utf8_valid(const char *text, size_t len)
{
    uint32_t character;

    for (size_t at = 0; at < len;) {
        size_t size = utf8_decode(text + at, len - at, &character);
        if (!size)
            return false;
        at += size;
    }
    return true;
}

void text_shorten(struct buf *out, const char *text, size_t len, size_t limit)
{
    if (len <= limit) {
        buf_add(out, text, len);
        return;
    }
    size_t head = limit / 2;
    size_t tail = len - limit / 2;
    for (int i = 0; i < 3 && head > 0 && is_continuation(text[head]); i++)
        head--;
    for (int i = 0; i < 3 && tail < len && is_continuation(text[tail]); i++)
        tail++;
    buf_add(out, text, head);
    buf_printf(out, "\n[... %zu bytes left out ...]\n", tail - head);
    buf_add(out, text + tail, len - tail);
}

bool text_is_invisible(uint32_t character)
{
    static const uint32_t ranges[][2] = {
        {0x00, 0x08},     {0x0B, 0x1F},       {0x7F, 0x9F},       {0xAD, 0xAD},
        {0x34F, 0x34F},   {0x61C, 0x61C},     {0x115F, 0x1160},   {0x17B4, 0x17B5},
        {0x180B, 0x180F}, {0x200B, 0x200F},   {0x2028, 0x202E},   {0x2060, 0x206F},
        {0x3164, 0x3164}, {0xFE00, 0xFE0D},   {0xFEFF, 0xFEFF},   {0xFFA0, 0xFFA0},
        {0xFFF9, 0xFFFB}, {0x1D173, 0x1D17A}, {0xE0000, 0xE0FFF},
    };

    for (size_t i = 0; i < countof(ranges) && character >= ranges[i][0]; i++)
        if (character <= ranges[i][1])
            return true;
    return false;
}

void text_visible(struct buf *out, const char *text, size_t len)
{
    uint32_t character;

    for (size_t at = 0; at < len;) {
        size_t size = utf8_decode(text + at, len - at, &character);
        if (size && !text_is_invisible(character))
            buf_add(out, text + at, size);
        else if (size <= 1)
            buf_printf(out, "\\x%02x", (unsigned char)text[at]);
        else
            buf_printf(out, "\\u{%04x}", character);
        at += size ? size : 1;
    }
}

void add_shell_word(struct buf *out, const char *word)
{
    static const char plain[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+./:@,";

    if (*word && !word[strspn(word, plain)]) {
        buf_printf(out, " %s", word);
        return;
    }
    buf_puts(out, " '");
    for (; *word; word++) {
        if (*word == '\'')
            buf_puts(out, "'\\''");
        else
            buf_putc(out, *word);
    }
    buf_putc(out, '\'');
}

/* Hangul has spaces, but none between a word and its particles. */
static const uint32_t unspaced[][2] = {
    {0x0E00, 0x109F}, /* Thai, Lao, Tibetan, Myanmar */
    {0x1780, 0x17FF}, /* Khmer */
    {0x3005, 0x3007}, /* Ideographic marks */
    {0x3040, 0x9FFF}, /* Kana, Bopomofo, Han */
    {0xAC00, 0xD7FF}, /* Hangul */
    {0xF900, 0xFAFF}, /* More Han */
    {0x20000, 0x3FFFF},
};

static void add_normalized(struct buf *out, uninorm_t form, const char *text, size_t len)
{
    size_t ascii = 0, size = 0;

    while (ascii < len && (unsigned char)text[ascii] < 0x80)
        ascii++;
    scoped_free char *normal =
        ascii < len ? (char *)u8_normalize(form, (const uint8_t *)text, len, NULL, &size) : NULL;
    buf_add(out, normal ?: text, normal ? size : len);
}

void text_compose(struct buf *text)
{
    scoped_buf struct buf given = *text;

    *text = (struct buf){0};
    add_normalized(text, UNINORM_NFC, buf_str(&given), given.len);
}

static bool is_unspaced(uint32_t character)
{
    for (size_t i = 0; i < countof(unspaced) && character >= unspaced[i][0]; i++)
        if (character <= unspaced[i][1])
            return true;
    return false;
}

void text_add_searchable(struct buf *out, const char *text, size_t len)
{
    scoped_buf struct buf normal = {0};
    size_t copied = 0;

    add_normalized(&normal, UNINORM_NFKC, text, len);
    for (size_t at = 0, size; at < normal.len; at += size ?: 1) {
        uint32_t character = 0;
        size = utf8_decode(normal.data + at, normal.len - at, &character);
        if (!size || !is_unspaced(character))
            continue;
        /* Thai's vowels are marks, which the index would drop. It keeps private characters. */
        if (uc_is_general_category(character, UC_MARK))
            character += PRIVATE_USE_PLANE;
        buf_add(out, normal.data + copied, at - copied);
        buf_putc(out, ' ');
        utf8_encode(out, character);
        buf_putc(out, ' ');
        copied = at + size;
    }
    buf_add(out, buf_str(&normal) + copied, normal.len - copied);
}

bool text_is_among(const char *text, const char *const *choices)
{
    while (*choices && strcmp(*choices, text) != 0)
        choices++;
    return *choices != NULL;
}
