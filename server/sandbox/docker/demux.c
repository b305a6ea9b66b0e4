#include "server/sandbox/docker/demux.h"

#include <endian.h>
#include <event2/buffer.h>
#include <sys/param.h>

enum {
    STREAM_OUTPUT = 1,
    STREAM_ERRORS,
    STREAM_ENGINE, /* The engine's own complaints. */
};

struct header {
    uint8_t stream;
    uint8_t zeros[3];
    uint32_t length;
};

static void keep_errors(struct demux *demux, struct evbuffer *input, size_t len)
{
    size_t kept = MIN(len, DEMUX_MAX_ERRORS - demux->errors.len);

    if (kept > 0)
        buf_add(&demux->errors, evbuffer_pullup(input, (ev_ssize_t)kept), kept);
    evbuffer_drain(input, len);
}

bool demux_feed(struct demux *demux, struct evbuffer *input, struct evbuffer *output)
{
    struct header header;

    for (;;) {
        size_t len = MIN(evbuffer_get_length(input), demux->left);
        if (demux->is_output)
            evbuffer_remove_buffer(input, output, len);
        else
            keep_errors(demux, input, len);
        demux->left -= (uint32_t)len;

        if (evbuffer_copyout(input, &header, sizeof(header)) < (ev_ssize_t)sizeof(header))
            return true;
        if (header.stream < STREAM_OUTPUT || header.stream > STREAM_ENGINE || header.zeros[0] ||
            header.zeros[1] || header.zeros[2])
            return false;
        evbuffer_drain(input, sizeof(header));
        demux->is_output = header.stream == STREAM_OUTPUT;
        demux->left = be32toh(header.length);
    }
}
