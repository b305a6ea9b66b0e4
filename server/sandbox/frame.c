#include "server/sandbox/frame.h"

#include <arpa/inet.h>
#include <event2/buffer.h>
#include <stdlib.h>

static int check_lengths(const char *direction, size_t header, size_t body, struct error *err)
{
    if (header <= (size_t)FRAME_MAX_HEADER && body <= (size_t)FRAME_MAX_BODY)
        return 0;
    return error_set(err, ERR_TOO_LARGE, "worker_protocol",
                     "a frame %s the worker is too large: its header has %zu bytes (at most %d) "
                     "and its body %zu (at most %d)",
                     direction, header, FRAME_MAX_HEADER, body, FRAME_MAX_BODY);
}

int frame_peek(struct evbuffer *input, struct frame *frame, struct error *err)
{
    uint32_t lengths[2];

    if (evbuffer_copyout(input, lengths, sizeof(lengths)) != (ev_ssize_t)sizeof(lengths))
        return 0;
    size_t header_len = ntohl(lengths[0]);
    frame->body_len = ntohl(lengths[1]);
    if (check_lengths("from", header_len, frame->body_len, err) < 0)
        return -1;
    frame->size = sizeof(lengths) + header_len + frame->body_len;
    if (evbuffer_get_length(input) < frame->size)
        return 0;

    const char *bytes = (const char *)evbuffer_pullup(input, (ev_ssize_t)frame->size);
    if (!bytes)
        abort(); /* Out of memory; see base/mem.h. */
    frame->body = bytes + sizeof(lengths) + header_len;
    if (json_parse_wrapped(bytes + sizeof(lengths), header_len, &frame->header, err) < 0)
        return error_set(err, ERR_INVALID, "worker_protocol",
                         "the worker sent a malformed frame: %s", err->message);
    if (json_type(frame->header) != JSON_OBJECT)
        return error_set(err, ERR_INVALID, "worker_protocol",
                         "the worker sent a frame whose header is %s, not an object",
                         json_type_name(json_type(frame->header)));
    return 1;
}

static void add(struct evbuffer *output, const void *bytes, size_t len)
{
    if (len > 0 && evbuffer_add(output, bytes, len) < 0)
        abort();
}

static void add_length(struct evbuffer *output, size_t len)
{
    uint32_t encoded = htonl((uint32_t)len);

    add(output, &encoded, sizeof(encoded));
}

int frame_write(struct evbuffer *output, struct json header, const char *body, size_t body_len,
                struct error *err)
{
    if (check_lengths("for", header.len, body_len, err) < 0)
        return -1;
    add_length(output, header.len);
    add_length(output, body_len);
    add(output, header.text, header.len);
    add(output, body, body_len);
    return 0;
}
