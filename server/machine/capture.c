#include "server/machine/capture.h"

#include "base/json/write.h"

#include <inttypes.h>

void capture_add(struct capture *capture, uint64_t skipped, const char *bytes, size_t len)
{
    size_t half = capture->limit / 2;
    size_t room = !skipped && capture->total == capture->head.len ? half - capture->head.len : 0;
    size_t to_head = len < room ? len : room;

    capture->total += skipped + len;
    if (skipped)
        buf_truncate(&capture->tail, 0);
    if (to_head)
        buf_add(&capture->head, bytes, to_head);
    if (len > to_head)
        buf_add(&capture->tail, bytes + to_head, len - to_head);
    /* Dropping only at twice the size keeps the copying linear. */
    if (capture->tail.len > 2 * half)
        buf_drop(&capture->tail, capture->tail.len - half);
}

void capture_write(const struct capture *capture, struct buf *out, const char *key)
{
    size_t kept = capture->tail.len < capture->limit / 2 ? capture->tail.len : capture->limit / 2;
    uint64_t missing = capture->total - capture->head.len - kept;
    scoped_buf struct buf text = {0};

    buf_add(&text, capture->head.data, capture->head.len);
    if (missing)
        buf_printf(&text, "\n[... %" PRIu64 " bytes left out ...]\n", missing);
    buf_add(&text, buf_str(&capture->tail) + capture->tail.len - kept, kept);
    json_put_buf(out, key, &text);
}

void capture_free(struct capture *capture)
{
    buf_free(&capture->head);
    buf_free(&capture->tail);
}
