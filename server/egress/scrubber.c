#include "server/egress/scrubber.h"

#include "base/base64.h"
#include "base/crypto.h"
#include "base/mem.h"

#include <ctype.h>
#include <stdint.h>
#include <string.h>

#define OPENING_BYTES 4
/* Comparisons. A caller chooses its tokens, and could make each byte of a reply cost thousands. */
#define WORK_PER_BYTE 64
#define WORK_FOR_ANY 4096
#define LONGEST_VALUE (8 * KIB)

struct needle {
    struct needle *next; /* No longer than this one. */
    char *text, *stand_in;
    size_t len;
    bool wraps; /* Line breaks may come anywhere in it. */
    /* In Base64, the character on that side holds some of the secret's bits. */
    bool shares_before, shares_after;
};

static unsigned char fold(int byte)
{
    return (unsigned char)(byte >= 'A' && byte <= 'Z' ? byte + ('a' - 'A') : byte);
}

/* The hash of the first bytes, or -1 if they must be decoded before they can be compared. */
static int opening(const char *text)
{
    static const bool escapes[256] = {
        ['+'] = true, ['%'] = true, ['&'] = true, ['\\'] = true, ['\r'] = true, ['\n'] = true};
    uint32_t hash = 0;

    for (size_t i = 0; i < OPENING_BYTES && text[i]; i++) {
        if (escapes[(unsigned char)text[i]])
            return -1;
        hash = hash << 8 | fold(text[i]);
    }
    return (int)(hash * 2654435761U >> 16);
}

static struct needle *add_needle(struct scrubber *scrubber, const char *text, size_t len,
                                 const char *stand_in)
{
    struct needle *needle = xalloc(sizeof(*needle));
    struct needle **place = &scrubber->by_first_byte[fold(*text)];

    while (*place && (*place)->len >= len)
        place = &(*place)->next;
    *needle = (struct needle){*place, xmemdup(text, len), xstrdup(stand_in), len};
    *place = needle;
    if (opening(text) >= 0)
        scrubber->openings[opening(text)] = true;
    return needle;
}

/* The value as it looks inside a Base64 text, `shift` bytes after the start of a group. */
static void add_base64(struct scrubber *scrubber, const char *value, size_t shift,
                       const char *stand_in)
{
    scoped_free char *shifted = xprintf("%*s%s", (int)shift, "", value);
    scoped_buf struct buf encoded = {0};
    size_t bits = strlen(shifted) * 8, from = (shift * 8 + 5) / 6, to = bits / 6;

    base64_encode(&encoded, shifted, strlen(shifted));
    for (bool again = true; again;) {
        struct needle *needle = add_needle(scrubber, encoded.data + from, to - from, stand_in);
        needle->wraps = true;
        needle->shares_before = shift > 0;
        needle->shares_after = bits % 6 > 0;
        again = false;
        for (char *at = encoded.data; (at = strpbrk(at, "+/")); again = true)
            *at = *at == '+' ? '-' : '_';
    }
}

bool scrubber_takes(const char *value)
{
    size_t len = 0;

    while (isprint((unsigned char)value[len]))
        len++;
    return !value[len] && len >= SCRUBBER_SHORTEST && len <= LONGEST_VALUE;
}

void scrubber_add(struct scrubber *scrubber, const char *value, const char *stand_in)
{
    size_t len = strlen(value);
    scoped_free char *hex = xalloc(2 * len + 1);

    hex_encode(value, len, hex);
    add_needle(scrubber, value, len, stand_in);
    add_needle(scrubber, hex, 2 * len, stand_in)->wraps = true;
    for (size_t shift = 0; shift < 3; shift++)
        add_base64(scrubber, value, shift, stand_in);
    scrubber->used = true;
}

void scrubber_free(struct scrubber *scrubber)
{
    for (size_t i = 0; i < countof(scrubber->by_first_byte); i++) {
        for (struct needle *needle = scrubber->by_first_byte[i], *next; needle; needle = next) {
            next = needle->next;
            free(needle->text);
            free(needle->stand_in);
            free(needle);
        }
    }
    memset(scrubber, 0, sizeof(*scrubber));
}

/* The readers below take text that ends in a NUL, and return the end of what they read, or NULL. */

static const char *read_number(const char *at, int base, int least, int most, int *value)
{
    int count = 0;

    for (*value = 0; count < most; count++, at++) {
        int byte = fold(*at);
        if (!(base == 16 ? isxdigit(byte) : isdigit(byte)))
            break;
        *value = *value * base + (isdigit(byte) ? byte - '0' : byte - 'a' + 10);
    }
    return count >= least && *value < 128 ? at : NULL;
}

static const char *read_entity(const char *at, int *byte)
{
    static const char *const named[] = {"amp;", "lt;", "gt;", "quot;", "apos;"};
    static const unsigned char meant[] = "&<>\"'";

    if (*at == '#') {
        bool hex = fold(at[1]) == 'x';
        at = read_number(at + 1 + hex, hex ? 16 : 10, 1, 4, byte);
        return at && *at == ';' ? at + 1 : NULL;
    }
    for (size_t i = 0; i < countof(named); i++) {
        *byte = meant[i];
        if (strncmp(at, named[i], strlen(named[i])) == 0)
            return at + strlen(named[i]);
    }
    return NULL;
}

static const char *read_escape(const char *at, int *byte)
{
    switch (*at) {
    case '+':
        *byte = ' ';
        return at + 1;
    case '%':
        /* A URL within a URL is encoded twice. */
        if (at[1] == '2' && at[2] == '5' && read_number(at + 3, 16, 2, 2, byte))
            return at + 5;
        return read_number(at + 1, 16, 2, 2, byte);
    case '&':
        return read_entity(at + 1, byte);
    case '\\':
        if (at[1] == 'u')
            return read_number(at + 2, 16, 4, 4, byte);
        *byte = (unsigned char)at[1];
        return ispunct(*byte) ? at + 2 : NULL;
    default:
        return NULL;
    }
}

static const char *read_byte(const char *at, char wanted)
{
    int byte;
    const char *end = read_escape(at, &byte);

    if (end && fold(byte) == fold(wanted))
        return end;
    if (wanted == '%' && strncmp(at, "%25", 3) == 0)
        return at + 3;
    return fold(*at) == fold(wanted) ? at + 1 : NULL;
}

static const char *skip_line_break(const char *at)
{
    at += *at == '\r' ? 1 : at[0] == '\\' && at[1] == 'r' ? 2 : 0;
    return at + (*at == '\n' ? 1 : at[0] == '\\' && at[1] == 'n' ? 2 : 0);
}

static bool is_base64(char byte)
{
    return byte && (isalnum((unsigned char)byte) || strchr("+/-_", byte));
}

static const char *read_needle(const char *at, const struct needle *needle, size_t *work)
{
    const char *end = at;

    for (size_t i = 0; end && i < needle->len; i++, (*work)++)
        end = read_byte(needle->wraps ? skip_line_break(end) : end, needle->text[i]);
    /* The secret itself may hold what looks like an escape. */
    if (!end && !needle->wraps && strncasecmp(at, needle->text, needle->len) == 0)
        return at + needle->len;
    return end && needle->shares_after && is_base64(*end) ? end + 1 : end;
}

static const struct needle *find(const struct needle *needle, const char *at, const char **end,
                                 size_t *work)
{
    while (needle && !(*end = read_needle(at, needle, work)))
        needle = needle->next;
    return needle;
}

static const struct needle *find_at(const struct scrubber *scrubber, const char *at,
                                    const char **end, size_t *work)
{
    int hash = opening(at), byte;

    if (hash >= 0 && !scrubber->openings[hash])
        return NULL;
    const struct needle *found = find(scrubber->by_first_byte[fold(*at)], at, end, work);
    if (!found && read_escape(at, &byte))
        found = find(scrubber->by_first_byte[fold(byte)], at, end, work);
    return found;
}

bool scrubber_apply(const struct scrubber *scrubber, struct buf *text)
{
    const char *copied = buf_str(text), *stop = copied + text->len;
    struct buf clean = {0};
    size_t work = 0;

    for (const char *at = copied, *end = NULL; scrubber->used && at < stop;) {
        const struct needle *found = find_at(scrubber, at, &end, &work);
        if (!found && work > WORK_FOR_ANY + WORK_PER_BYTE * text->len) {
            buf_add(&clean, copied, (size_t)(at - copied));
            buf_puts(&clean, "[secret]");
            copied = stop;
            break;
        }
        if (!found) {
            at++;
            continue;
        }
        at -= found->shares_before && at > copied && is_base64(at[-1]);
        buf_add(&clean, copied, (size_t)(at - copied));
        buf_puts(&clean, found->stand_in);
        copied = at = end;
    }
    if (!clean.data)
        return false;
    buf_add(&clean, copied, (size_t)(stop - copied));
    buf_free(text);
    *text = clean;
    return true;
}
