/* The listener over loopback sockets. The clients share the server's thread, and turn its loop. */
#include "base/clock.h"
#include "base/json/write.h"
#include "base/log.h"
#include "server/http/address.h"
#include "server/http/listener.h"
#include "tests/unit/check.h"

#include <arpa/inet.h>
#include <errno.h>
#include <event2/event.h>
#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

#define KEY "Authorization: Bearer secret\r\n"
#define HOLD "GET /hold HTTP/1.1\r\n" KEY "\r\n"
#define PING "GET /ping HTTP/1.1\r\nConnection: close\r\n\r\n"
#define SHORT_MS 100
#define NEVER_MS 600000
#define BIG_REPLY (32 * MIB)

static struct event_base *base;
static struct listener *listener;
static struct address address;
static struct request *held;
static int drains;

static void reply_with(struct request *request, int64_t number)
{
    struct buf body = {0};

    json_open(&body, NULL, '[');
    json_put_int(&body, NULL, number);
    json_close(&body, ']');
    request_reply_json(request, 200, &body);
}

static int measure(struct request *request, void *context, struct error *err)
{
    struct json body;

    if (request_json(request, &body, err) < 0)
        return -1;
    reply_with(request, (int64_t)body.len);
    return 0;
}

static int big(struct request *request, void *context, struct error *err)
{
    struct buf body = {.data = xalloc(BIG_REPLY + 1), .len = BIG_REPLY, .cap = BIG_REPLY + 1};

    memset(body.data, 'x', body.len);
    request_reply(request, 200, "text/plain", &body);
    return 0;
}

static void release(void *request)
{
    reply_with(request, -1);
    held = NULL;
}

static int hold(struct request *request, void *context, struct error *err)
{
    held = request;
    CHECK(request_hold(request, release, request));
    return 0;
}

static int keep(struct request *request, void *context, struct error *err)
{
    held = request;
    return 0;
}

static void start(int64_t patience_ms, int max_connections)
{
    static const struct route routes[] = {
        {"GET", "/ping", SCOPE_PUBLIC, measure},
        {"POST", "/measure", SCOPE_RUN, measure, .body = BODY_JSON},
        {"GET", "/hold", SCOPE_READ, hold},
        {"GET", "/keep", SCOPE_READ, keep},
        {"GET", "/big", SCOPE_READ, big},
        {NULL},
    };
    static const struct route_table tables[] = {{routes}, {NULL}};
    static struct auth auth;
    const struct listener_options options = {tables, &auth, max_connections, patience_ms,
                                             patience_ms};
    struct error err;

    auth_init(&auth, "secret");
    listener_free(listener);
    CHECK(address_parse("127.0.0.1:0", &address, &err) == 0);
    listener = listener_new(base, address_listen(&address, &err), &options, &err);
    CHECK(listener);
}

static void turn(void)
{
    event_base_loop(base, EVLOOP_NONBLOCK | EVLOOP_ONCE);
}

/* Returns how often the loop woke. */
static int run_for(int64_t ms)
{
    struct timeval delay = clock_timeval(ms);
    int wakes = 0;

    event_base_loopexit(base, &delay);
    do {
        event_base_loop(base, EVLOOP_ONCE);
        wakes++;
    } while (!event_base_got_exit(base));
    return wakes;
}

static void put(int fd, const char *bytes, size_t len)
{
    while (len) {
        ssize_t sent = send(fd, bytes, len, MSG_DONTWAIT);
        CHECK(sent > 0 || errno == EAGAIN);
        if (sent > 0) {
            bytes += sent;
            len -= (size_t)sent;
        }
        turn();
    }
}

static int dial(void)
{
    struct sockaddr_in to = {AF_INET, htons(address.port), {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);

    CHECK(fd >= 0 && connect(fd, (struct sockaddr *)&to, sizeof(to)) == 0);
    return fd;
}

static int ask(const char *text)
{
    int fd = dial();

    put(fd, text, strlen(text));
    return fd;
}

/* The request is sent before the loop turns, so that no delay can make it late. */
static int ask_at_once(const char *text)
{
    int fd = dial();

    CHECK(send(fd, text, strlen(text), 0) == (ssize_t)strlen(text));
    return fd;
}

/* Everything until the server closes. Closes `fd`. */
static char *take(int fd)
{
    struct buf all = {0};
    char bytes[4096];

    for (ssize_t got; (got = recv(fd, bytes, sizeof(bytes), MSG_DONTWAIT)) != 0; turn()) {
        CHECK(got > 0 || errno == EAGAIN);
        if (got > 0)
            buf_add(&all, bytes, (size_t)got);
    }
    close(fd);
    return buf_take(&all);
}

static void expect(int fd, const char *part)
{
    scoped_free char *reply = take(fd);

    CHECK_STR(strstr(reply, part) ? part : reply, part);
}

static int ask_and_be_held(const char *text)
{
    int fd = ask_at_once(text);

    while (!held)
        turn();
    return fd;
}

static void add_upload(struct buf *out, const char *headers, int len)
{
    buf_printf(out, "POST /measure HTTP/1.1\r\n%sContent-Length: %d\r\n\r\n\"%*s\"", headers, len,
               len - 2, "");
}

/* However the bytes are split, a key raises the limit for its own request and no other. */
static void test_key_is_seen_in_any_split(void)
{
    uint64_t seed = 7;

    start(NEVER_MS, 100);
    for (int round = 0; round < 40; round++) {
        scoped_buf struct buf text = {0};
        int fd = dial();

        add_upload(&text, KEY, 10);
        add_upload(&text, "authorization:\tbearer  secret \r\n", 70000);
        add_upload(&text, "X-Authorization: Bearer secret\r\n", 70001);
        for (size_t at = 0, len; at < text.len; at += len) {
            len = 1 + draw(&seed, at < 200 && round % 2 ? 9 : 9000);
            len = len < text.len - at ? len : text.len - at;
            put(fd, text.data + at, len);
        }
        scoped_free char *reply = take(fd);
        CHECK(strstr(reply, "[10]") && strstr(reply, "[70000]"));
        CHECK(strstr(reply, "HTTP/1.1 401") && strstr(reply, "send a valid key"));
    }
}

static void test_damaged_requests_never_get_html(void)
{
    static const char whole[] = "POST /measure HTTP/1.1\r\n" KEY "Transfer-Encoding: chunked\r\n"
                                "\r\n2\r\n{}\r\n0\r\n\r\nHEAD /ping?a=%41 HTTP/1.1\r\n\r\n";
    uint64_t seed = 3;
    int refused = 0;

    start(NEVER_MS, 100);
    for (int round = 0; round < 2000; round++) {
        char text[sizeof(whole)];
        int fd = dial();

        memcpy(text, whole, sizeof(text));
        for (uint32_t left = 1 + draw(&seed, 3); left; left--)
            text[draw(&seed, sizeof(text))] = "\r\n :/%09f-\xff"[draw(&seed, 12)];
        put(fd, text, sizeof(text) - 1);
        shutdown(fd, SHUT_WR);
        scoped_free char *reply = take(fd);
        CHECK(!strcasestr(reply, "html"));
        refused += strstr(reply, "invalid_request") != NULL;
    }
    CHECK(refused > 100);
    expect(ask(PING), "[0]");
}

static void test_endless_chunk_size(void)
{
    scoped_free char *text =
        xprintf("POST /measure HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n%0300000d", 0);

    start(NEVER_MS, 100);
    expect(ask(text), "HTTP/1.1 401");
}

static void test_head(void)
{
    start(NEVER_MS, 100);
    scoped_free char *reply = take(ask("HEAD /ping HTTP/1.1\r\nContent-Length: 41\r\n\r\n" PING));
    CHECK(strstr(reply, "Content-Length: 4\r\n"));
    CHECK_STR(strstr(reply, "\r\n\r\n"), "\r\n\r\n");
}

static void test_deadlines(void)
{
    char byte;

    start(SHORT_MS, 100);
    scoped_free char *silence = take(dial());
    CHECK_STR(silence, "");

    int fd = ask_at_once("GET /ping HTTP/1.1\r\nX: ");
    while (recv(fd, &byte, 1, MSG_PEEK | MSG_DONTWAIT) < 0) {
        put(fd, "x", 1);
        run_for(SHORT_MS / 10);
    }
    expect(fd, "request_timeout");
}

static void test_a_held_request_has_no_deadline(void)
{
    start(SHORT_MS, 100);
    int fd = ask_and_be_held(HOLD);
    run_for(3 * SHORT_MS);
    CHECK(held);
    reply_with(held, 42);
    held = NULL;
    expect(fd, "[42]");
}

/* With room for one connection, the second is served only once the first has been dropped. */
static void test_a_stalled_reader_is_dropped(void)
{
    start(SHORT_MS, 1);
    int stalled = ask_at_once("GET /big HTTP/1.1\r\n" KEY "\r\n");
    expect(ask_at_once(PING), "[0]");
    scoped_free char *reply = take(stalled);
    CHECK(strstr(reply, "HTTP/1.1 200") && strlen(reply) < BIG_REPLY);
}

static void test_leaving_ends_a_hold(void)
{
    start(NEVER_MS, 1);
    for (int reset = 0; reset < 2; reset++) {
        struct linger linger = {.l_onoff = reset};
        int fd = ask_and_be_held(HOLD);

        setsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger));
        close(fd);
        while (held)
            turn();
    }
    expect(ask(PING), "[0]");
}

static void test_running_out_of_descriptors(void)
{
    struct rlimit before;

    start(NEVER_MS, 100);
    int fd = ask_at_once(PING);
    CHECK(getrlimit(RLIMIT_NOFILE, &before) == 0);
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, before.rlim_max}) == 0);
    int wakes = run_for(2 * SHORT_MS);
    CHECK(setrlimit(RLIMIT_NOFILE, &before) == 0);
    CHECK(wakes < 50);
    expect(fd, "[0]");
}

static void on_drained(void *arg)
{
    drains++;
}

static void test_draining(void)
{
    start(NEVER_MS, 100);
    int fd = ask_and_be_held(HOLD);
    listener_drain(listener, NEVER_MS, on_drained, NULL);
    CHECK(!held && drains == 0);
    expect(fd, "[-1]");
    CHECK(drains == 1);
}

static void test_answering_after_the_listener_has_gone(void)
{
    start(NEVER_MS, 100);
    int fd = ask_and_be_held("GET /keep HTTP/1.1\r\n" KEY "\r\n");
    listener_drain(listener, 1, on_drained, NULL);
    while (drains < 2)
        turn();
    listener_free(listener);
    listener = NULL;
    CHECK(!request_hold(held, release, held));
    release(held);
    scoped_free char *reply = take(fd);
    CHECK_STR(reply, "");
}

int main(void)
{
    alarm(300);
    signal(SIGPIPE, SIG_IGN);
    log_set_level(LOG_LEVEL_ERROR);
    base = event_base_new();
    test_key_is_seen_in_any_split();
    test_damaged_requests_never_get_html();
    test_endless_chunk_size();
    test_head();
    test_deadlines();
    test_a_held_request_has_no_deadline();
    test_a_stalled_reader_is_dropped();
    test_leaving_ends_a_hold();
    test_running_out_of_descriptors();
    test_draining();
    test_answering_after_the_listener_has_gone();
    event_base_free(base);
    return 0;
}
