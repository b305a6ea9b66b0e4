#include "server/egress/masks.h"

#include "base/json/write.h"

#include <stdio.h>
#include <string.h>

#define OPENING "[masked:"
#define DIGITS 16
#define MASK_LENGTH (sizeof(OPENING) + DIGITS)
#define LONGEST_PIECE 128
/* The worker looks for no shorter piece in output, so a cut leaves none. */
#define SHORTEST_SOUGHT 8

static size_t piece_length(const char *text)
{
    size_t len = 0;

    while (len <= LONGEST_PIECE && (unsigned char)text[len] >= ' ' && !strchr("\"\\", text[len]))
        len++;
    if (len <= LONGEST_PIECE)
        return len;
    len -= SHORTEST_SOUGHT;
    while (len > 1 && (text[len] & 0xC0) == 0x80)
        len--;
    return len;
}

static void mask_value(struct buf *out, const char *value, struct masking *masking,
                       struct map *seen)
{
    char digest[DIGEST_SIZE], mask[MASK_LENGTH + 1];

    while (*value) {
        size_t len = piece_length(value);
        if (!len) {
            buf_putc(out, *value++);
            continue;
        }
        sha256_hex2(masking->salt, strlen(masking->salt), value, len, digest);
        snprintf(mask, sizeof(mask), OPENING "%.*s]", DIGITS, digest);
        if (map_count_up(seen, mask) == 1)
            json_put_text(&masking->masks, mask, value, len);
        buf_puts(out, mask);
        value += len;
    }
}

void masks_put(struct buf *out, const char *key, struct json variables, struct masking *masking)
{
    scoped_map struct map seen = {0};

    json_open(&masking->masks, NULL, '{');
    json_open(out, key, '{');
    json_each_member (name, value, variables) {
        scoped_buf struct buf plain = {0}, masked = {0};
        json_decode(value, &plain);
        mask_value(&masked, buf_str(&plain), masking, &seen);
        json_put_key(out, name);
        json_put_buf(out, NULL, &masked);
    }
    json_close(out, '}');
    json_close(&masking->masks, '}');
}

bool masks_cover_header(const char *name)
{
    return strcasestr(name, "auth") || strcasestr(name, "key") || strcasestr(name, "token");
}

bool masks_are_in(struct json text)
{
    return text.len && memmem(text.text, text.len, OPENING, strlen(OPENING));
}

void masks_remove(const struct map *pieces, struct buf *text)
{
    const char *copied = buf_str(text), *end = copied + text->len;
    char mask[MASK_LENGTH + 1];
    struct buf plain = {0};

    for (const char *at = copied; (at = memmem(at, (size_t)(end - at), OPENING, strlen(OPENING)));
         at++) {
        snprintf(mask, sizeof(mask), "%.*s", (int)MASK_LENGTH, at);
        const char *piece = map_get(pieces, mask);
        if (!piece)
            continue;
        buf_add(&plain, copied, (size_t)(at - copied));
        buf_puts(&plain, piece);
        copied = at + MASK_LENGTH;
    }
    if (!plain.len)
        return;
    buf_add(&plain, copied, (size_t)(end - copied));
    buf_free(text);
    *text = plain;
}
