#include "server/model/image_limits.h"

#include "base/base64.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"

#include <string.h>
#include <sys/param.h>

#define MANY 20
#define MOST 100
#define MAX_PIXELS_OF_MANY 2000
/* Images leave in batches, since each change costs the prompt cache. */
#define BATCH 5
/* Base64 digits that are searched for the size, which in a JPEG follows its metadata. */
#define HEAD_DIGITS (128 * KIB)
#define HEADER_BYTES 30
#define UNKNOWN_SIDE UINT32_MAX

static uint32_t big16(const unsigned char *at)
{
    return (uint32_t)at[0] << 8 | at[1];
}

static uint32_t little(const unsigned char *at, int bytes)
{
    uint32_t value = 0;

    while (bytes--)
        value = value << 8 | at[bytes];
    return value;
}

static uint32_t jpeg_side(const unsigned char *bytes, size_t len)
{
    for (size_t at = 2; at + 9 <= len && bytes[at] == 0xFF; at += 2 + big16(bytes + at + 2)) {
        unsigned char marker = bytes[at + 1];
        if (marker >= 0xC0 && marker <= 0xC3) /* The start of a frame. */
            return MAX(big16(bytes + at + 5), big16(bytes + at + 7));
    }
    return UNKNOWN_SIDE;
}

static uint32_t webp_side(const unsigned char *bytes)
{
    if (bytes[15] == 'X')
        return MAX(little(bytes + 24, 3), little(bytes + 27, 3)) + 1;
    if (bytes[15] == 'L')
        return MAX(little(bytes + 21, 4) & 0x3FFF, little(bytes + 21, 4) >> 14 & 0x3FFF) + 1;
    return MAX(little(bytes + 26, 2) & 0x3FFF, little(bytes + 28, 2) & 0x3FFF);
}

static uint32_t longer_side(struct json url)
{
    scoped_free char *text = json_strdup(url);
    const char *comma = text ? strchr(text, ',') : NULL;
    scoped_buf struct buf head = {0};

    if (!comma || !base64_decode(&head, comma + 1, strnlen(comma + 1, HEAD_DIGITS)) ||
        head.len < HEADER_BYTES)
        return UNKNOWN_SIDE;
    const unsigned char *bytes = (const unsigned char *)head.data;
    if (memcmp(bytes + 1, "PNG", 3) == 0)
        return MAX(big16(bytes + 16) << 16 | big16(bytes + 18),
                   big16(bytes + 20) << 16 | big16(bytes + 22));
    if (memcmp(bytes, "GIF", 3) == 0)
        return MAX(little(bytes + 6, 2), little(bytes + 8, 2));
    return memcmp(bytes, "RIFF", 4) == 0 ? webp_side(bytes) : jpeg_side(bytes, head.len);
}

static bool has_large_image(struct json messages)
{
    json_each (message, messages) {
        struct json images = json_get(message, "images");
        json_each (url, images)
            if (longer_side(url) > MAX_PIXELS_OF_MANY)
                return true;
    }
    return false;
}

/* Leaves out the images that are numbered from `from` up to `to`. `*number` counts them all. */
static void put_message(struct buf *out, struct json message, size_t *number, size_t from,
                        size_t to)
{
    struct json images = json_get(message, "images");
    size_t first = *number, end = first + json_count(images);
    scoped_buf struct buf content = {0};

    *number = end;
    if (MAX(first, from) >= MIN(end, to)) {
        json_put(out, NULL, message);
        return;
    }
    json_decode(json_get(message, "content"), &content);
    buf_printf(&content, "\n\n[Images left out here, to fit the model's limit: %zu]",
               MIN(end, to) - MAX(first, from));
    json_open(out, NULL, '{');
    json_put_members(out, message, FIELDS("content", "images"));
    json_put_buf(out, "content", &content);
    json_open(out, "images", '[');
    json_each (url, images) {
        if (first < from || first >= to)
            json_put(out, NULL, url);
        first++;
    }
    json_close(out, ']');
    json_close(out, '}');
}

struct json image_limits_apply(struct json messages, struct buf *room)
{
    size_t count = 0, of_task = 0, number = 0;
    bool replied = false;

    json_each (message, messages) {
        replied |= json_is(json_get(message, "role"), "assistant");
        count += json_count(json_get(message, "images"));
        of_task = replied ? of_task : count;
    }
    size_t limit = count > MANY && has_large_image(messages) ? MANY : MOST;
    if (count <= limit)
        return messages;
    size_t from = MIN(of_task, limit / 2), to = from + roundup(count - limit, BATCH);
    buf_truncate(room, 0);
    json_open(room, NULL, '[');
    json_each (message, messages)
        put_message(room, message, &number, from, to);
    json_close(room, ']');
    return json_of(room);
}
