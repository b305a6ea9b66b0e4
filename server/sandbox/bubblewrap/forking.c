#include "server/sandbox/bubblewrap/forking.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "server/sandbox/backend.h"
#include "server/sandbox/bubblewrap/bwrap_args.h"
#include "server/sandbox/layout.h"

#include <arpa/inet.h>
#include <assert.h>
#include <errno.h>
#include <string.h>
#include <sys/socket.h>

#define MAX_FDS (1 + CGROUP_CONTROLLERS)

union attachment {
    char bytes[CMSG_SPACE(MAX_FDS * sizeof(int))];
    struct cmsghdr header;
};

static void write_order(struct buf *out, const struct host *host, const struct sandbox_spec *spec)
{
    struct process_limit limits[MAX_RLIMITS];
    size_t count = bwrap_args_rlimits(host, spec, JAIL_FORKED, limits);

    json_open(out, NULL, '{');
    json_put_str(out, "type", "fork");
    json_put_int(out, "workspace_mb", spec->workspace_mb);
    json_open(out, "writable", '[');
    for (const char *const *path = layout_writable; *path; path++)
        json_put_str(out, NULL, *path);
    json_close(out, ']');
    json_open(out, "rlimits", '[');
    for (size_t i = 0; i < count; i++) {
        json_open(out, NULL, '[');
        json_put_int(out, NULL, limits[i].resource);
        json_put_int(out, NULL, (int64_t)limits[i].value);
        json_close(out, ']');
    }
    json_close(out, ']');
    json_close(out, '}');
}

int forking_request(int template_stream, const struct host *host, const struct sandbox_spec *spec,
                    const int *fds, size_t fd_count, struct error *err)
{
    const struct buf *filter = &host->fork_filter;
    scoped_buf struct buf order = {0};
    union attachment attachment = {0};

    assert(fd_count <= MAX_FDS);
    write_order(&order, host, spec);
    uint32_t lengths[] = {htonl((uint32_t)order.len), htonl((uint32_t)filter->len)};
    struct iovec parts[] = {
        {lengths, sizeof(lengths)}, {order.data, order.len}, {filter->data, filter->len}};
    struct msghdr message = {.msg_iov = parts,
                             .msg_iovlen = countof(parts),
                             .msg_control = &attachment,
                             .msg_controllen = CMSG_SPACE(fd_count * sizeof(int))};

    attachment.header.cmsg_level = SOL_SOCKET;
    attachment.header.cmsg_type = SCM_RIGHTS;
    attachment.header.cmsg_len = CMSG_LEN(fd_count * sizeof(int));
    memcpy(CMSG_DATA(&attachment.header), fds, fd_count * sizeof(int));
    /* A few KiB go whole or not at all, and descriptors keep one message apart from the next. */
    if (sendmsg(template_stream, &message, MSG_NOSIGNAL | MSG_DONTWAIT) < 0)
        return error_errno(err, "cannot reach the template");
    return 0;
}

int forking_take_answer(struct jail *jail, struct error *err)
{
    union attachment attachment = {0};
    char text[256];
    int pidfd;
    struct msghdr message = {.msg_iov = &(struct iovec){text, sizeof(text)},
                             .msg_iovlen = 1,
                             .msg_control = &attachment,
                             .msg_controllen = CMSG_LEN(sizeof(pidfd))};
    /* The kernel reads no further than the byte that has the descriptor. */
    ssize_t len = recvmsg(jail->stream, &message, MSG_CMSG_CLOEXEC);

    if (len <= 0)
        return error_set(err, ERR_INTERNAL, "worker_died", "the fork ended without an answer");
    if (attachment.header.cmsg_type != SCM_RIGHTS ||
        attachment.header.cmsg_len != CMSG_LEN(sizeof(pidfd))) {
        errno = EMFILE;
        if (message.msg_flags & MSG_CTRUNC)
            return error_errno(err, "cannot take hold of a forked sandbox");
        backend_explain_death(err, text, (size_t)len);
        return -1;
    }
    memcpy(&pidfd, CMSG_DATA(&attachment.header), sizeof(pidfd));
    return process_adopt(pidfd, &jail->init, err);
}
