#include "base/io/write_gate.h"

#include "base/io/http_client.h"
#include "base/io/timer.h"
#include "base/mem.h"
#include "tests/unit/check.h"

#include <arpa/inet.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define HOUR_MS ((int64_t)3600 * 1000)

static struct event_base *base;
static int outcome; /* A status, -1 for a failure, or 0 while the transfer lasts. */

static void run_loop_for(int64_t ms)
{
    struct timeval delay = clock_timeval(ms);

    event_base_loopexit(base, &delay);
    event_base_dispatch(base);
}

static bool is_readable(int fd)
{
    return poll(&(struct pollfd){fd, POLLIN}, 1, 0) > 0;
}

static void await_readable(int fd)
{
    while (!is_readable(fd))
        run_loop_for(1);
}

static void on_done(void *arg, struct http_transfer *transfer, const struct error *err)
{
    outcome = err ? -1 : http_status(transfer);
}

static int listen_on_loopback(char **url)
{
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(address);
    int fd = socket(AF_INET, SOCK_STREAM, 0);

    CHECK(bind(fd, (struct sockaddr *)&address, size) == 0 && listen(fd, 8) == 0 &&
          getsockname(fd, (struct sockaddr *)&address, &size) == 0);
    *url = xprintf("http://127.0.0.1:%d/", ntohs(address.sin_port));
    return fd;
}

static void start_write(struct http_client *client, const char *url, size_t len)
{
    static const struct http_handlers handlers = {NULL, on_done};
    scoped_free char *body = xalloc(len);

    outcome = 0;
    http_start(client,
               &(struct http_outgoing){"POST", url, NULL, body, len, 60000, .is_write = true},
               &handlers, NULL);
}

/* It waits while the gate is closed; and once it has left, the gate cannot cost it its reply. */
static void test_a_write_waits(struct http_client *client)
{
    static const char reply[] = "HTTP/1.1 204 No Content\r\n\r\n";
    scoped_free char *url = NULL;
    scoped_fd int listener = listen_on_loopback(&url);
    char request[KIB];

    write_gate_open_until(0);
    start_write(client, url, 1);
    run_loop_for(200);
    CHECK(!is_readable(listener) && !outcome);
    write_gate_open_until(write_gate_now() + HOUR_MS);
    await_readable(listener);
    scoped_fd int connection = accept(listener, NULL, NULL);
    await_readable(connection);
    run_loop_for(20);
    CHECK(read(connection, request, sizeof(request)) > 0);
    write_gate_open_until(0);
    run_loop_for(20);
    CHECK(write(connection, reply, strlen(reply)) > 0);
    while (!outcome)
        run_loop_for(1);
    CHECK(outcome == 204);
}

static void test_a_write_that_has_not_left_whole_is_cut(struct http_client *client)
{
    const size_t len = 64 * MIB; /* More than the kernel buffers. */
    scoped_free char *url = NULL, *piece = xalloc(MIB);
    scoped_fd int listener = listen_on_loopback(&url);
    size_t received = 0;

    write_gate_open_until(write_gate_now() + HOUR_MS);
    start_write(client, url, len);
    await_readable(listener);
    scoped_fd int connection = accept(listener, NULL, NULL);
    await_readable(connection);
    write_gate_open_until(0);
    for (ssize_t got = 1; got > 0 && received<len; received += got> 0 ? (size_t)got : 0) {
        await_readable(connection);
        got = read(connection, piece, MIB);
    }
    CHECK(received < len);
    while (!outcome)
        run_loop_for(1);
    CHECK(outcome == -1);
}

/* The child freezes between the check and the send, and wakes after its time. */
static void test_a_frozen_process_sends_nothing(bool is_pipe)
{
    int ends[2], status;
    char byte;

    CHECK((is_pipe ? pipe(ends) : socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) == 0);
    pid_t child = fork();
    if (child == 0) {
        struct gate_pass pass = {0};
        CHECK(write_gate_arm(IGNORE_ERROR) == 0);
        do
            write_gate_open_until(write_gate_now() + 100);
        while (!write_gate_enter(&pass, ends[1], is_pipe));
        raise(SIGSTOP);
        _exit(write(ends[1], "x", 1) == 1);
    }
    close(ends[1]);
    CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    poll(NULL, 0, 200);
    kill(child, SIGCONT);
    CHECK(read(ends[0], &byte, 1) == 0);
    CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status));
    close(ends[0]);
}

int main(void)
{
    signal(SIGPIPE, SIG_IGN);
    CHECK(write_gate_is_open());
    test_a_frozen_process_sends_nothing(false);
    test_a_frozen_process_sends_nothing(true);
    CHECK(write_gate_arm(IGNORE_ERROR) == 0 && !write_gate_is_open());
    base = event_base_new();
    struct http_client *client = http_client_new(base);
    test_a_write_waits(client);
    test_a_write_that_has_not_left_whole_is_cut(client);
    http_client_free(client);
    event_base_free(base);
    return 0;
}
