#include "cli/commands/doctor/probes.h"

#include "base/json/write.h"
#include "base/mem.h"

#include <event2/event.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define PATIENCE_SECONDS 30
#define OUTPUT_KB 64

/* One step, in a sandbox of its own. */
struct attempt {
    const char *code;
    struct json variables;
    double cpu_seconds;

    struct sandbox *sandbox;
    struct event *deadline;
    bool over;
    struct buf done;     /* The header of that frame, if it came. */
    struct error closed; /* Otherwise, why not. */
    size_t output;
    int64_t skipped;
};

#define scoped_attempt __attribute__((cleanup(attempt_free)))

static void attempt_free(struct attempt *attempt)
{
    buf_free(&attempt->done);
}

static void on_ready(void *arg, struct json info)
{
    struct attempt *attempt = arg;
    scoped_buf struct buf start = {0};
    scoped_buf struct buf exec = {0};

    json_open(&start, NULL, '{');
    json_put_str(&start, "type", "start");
    json_put_str(&start, "seed", "00");
    json_put_int(&start, "output_kb", OUTPUT_KB);
    json_put_optional(&start, "variables", attempt->variables);
    json_close(&start, '}');
    sandbox_send(attempt->sandbox, json_of(&start), NULL, 0);

    json_open(&exec, NULL, '{');
    json_put_members(
        &exec,
        JSON_LITERAL(
            "{\"type\":\"exec\",\"step\":1,\"mode\":\"live\",\"clock\":[],\"recorded_calls\":0}"),
        NULL);
    json_put_str(&exec, "code", attempt->code);
    json_close(&exec, '}');
    sandbox_send(attempt->sandbox, json_of(&exec), NULL, 0);

    if (attempt->cpu_seconds > 0)
        sandbox_limit_cpu(attempt->sandbox, attempt->cpu_seconds);
    evtimer_add(attempt->deadline, &(struct timeval){.tv_sec = PATIENCE_SECONDS});
}

static void on_frame(void *arg, struct json header, const char *body, size_t body_len)
{
    struct attempt *attempt = arg;

    attempt->output += body_len;
    attempt->skipped += json_int(json_get(header, "skipped"), 0);
    if (!attempt->over && json_is(json_get(header, "type"), "done")) {
        buf_add(&attempt->done, header.text, header.len);
        attempt->over = true;
    }
}

static void on_closed(void *arg, const struct error *why)
{
    struct attempt *attempt = arg;

    attempt->closed = *why;
    attempt->over = true;
}

static void on_deadline(evutil_socket_t fd, short what, void *arg)
{
    struct error why;

    error_set(&why, ERR_UNAVAILABLE, "step_wall_limit",
              "the code was still running after %d seconds", PATIENCE_SECONDS);
    on_closed(arg, &why);
}

#define breach(err, ...) error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable", __VA_ARGS__)

/* Fails unless the step ends with the error `wanted`, or with none if that is "". */
static int try_code(const struct probe_site *site, struct attempt *attempt, const char *wanted,
                    struct error *err)
{
    static const struct sandbox_handlers handlers = {on_ready, on_frame, on_closed};
    char code[64];
    char message[512];

    attempt->deadline = evtimer_new(site->base, on_deadline, attempt);
    attempt->sandbox = sandbox_acquire(site->pool, &site->spec, &handlers, attempt);
    while (!attempt->over)
        event_base_loop(site->base, EVLOOP_ONCE);
    sandbox_release(attempt->sandbox);
    event_free(attempt->deadline);

    if (attempt->closed.code)
        return strcmp(attempt->closed.code, wanted) == 0
                   ? 0
                   : breach(err, "%s", attempt->closed.message);
    struct json error = json_get(json_of(&attempt->done), "error");
    if (strcmp(json_copy(json_get(error, "code"), code, sizeof(code)), wanted) == 0)
        return 0;
    json_copy(json_get(error, "message"), message, sizeof(message));
    return breach(err, "%s", *message ? message : "the code ran to its end");
}

static int probe_network(const struct probe_site *site, struct error *err)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(address);
    scoped_fd int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);

    if (listener < 0 || bind(listener, (struct sockaddr *)&address, size) < 0 ||
        listen(listener, 1) < 0 || getsockname(listener, (struct sockaddr *)&address, &size) < 0)
        return error_errno(err, "cannot listen on loopback");
    scoped_free char *code = xprintf(
        "import socket\n"
        "assert socket.socket().connect_ex(('127.0.0.1', %d)), 'the code reached this machine'\n"
        "assert not open('/proc/net/route').readlines()[1:], 'the sandbox has a route out'",
        ntohs(address.sin_port));
    scoped_attempt struct attempt attempt = {.code = code};
    return try_code(site, &attempt, "", err);
}

static int probe_loop(const struct probe_site *site, struct error *err)
{
    scoped_attempt struct attempt attempt = {
        .code = "import signal\n"
                "for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:\n"
                "    signal.signal(number, signal.SIG_IGN)\n"
                "while True: pass",
        .cpu_seconds = 0.2,
    };

    return try_code(site, &attempt, "step_cpu_limit", err);
}

static int probe_output(const struct probe_site *site, struct error *err)
{
    scoped_attempt struct attempt attempt = {.code = "for _ in range(256): print('x' * 65535)"};
    const size_t printed = 16 * MIB;

    if (try_code(site, &attempt, "", err) < 0)
        return -1;
    if (attempt.output > printed / 2 || attempt.output + (size_t)attempt.skipped != printed)
        return breach(err, "of %zu bytes, %zu came and %zu were said to be dropped", printed,
                      attempt.output, (size_t)attempt.skipped);
    return 0;
}

static int probe_dependency(const struct probe_site *site, struct error *err)
{
    scoped_attempt struct attempt attempt = {.code = "import absent_package"};

    if (try_code(site, &attempt, "missing_dependency", err) < 0)
        return -1;
    struct json message = json_get(json_get(json_of(&attempt.done), "error"), "message");
    scoped_free char *text = json_strdup(message);
    return text && strstr(text, "absent_package") ? 0 : breach(err, "the error does not name it");
}

static int probe_paths(const struct probe_site *site, struct error *err)
{
    char marker[] = "/tmp/reprise-doctor-XXXXXX";
    scoped_fd int fd = mkstemp(marker);
    scoped_buf struct buf variables = {0};

    if (fd < 0)
        return error_errno(err, "cannot make a file in /tmp");
    json_open(&variables, NULL, '{');
    json_open(&variables, "paths", '[');
    json_put_str(&variables, NULL, marker);
    for (const char *const *path = site->private_paths; *path; path++)
        json_put_str(&variables, NULL, *path);
    json_close(&variables, ']');
    json_close(&variables, '}');
    scoped_attempt struct attempt attempt = {
        .code = "for path in paths:\n"
                "    try: open(path).close()\n"
                "    except FileNotFoundError: continue\n"
                "    except OSError: pass\n"
                "    raise RuntimeError(f'{path} is in a directory that sandboxes see')",
        .variables = json_of(&variables),
    };
    int status = try_code(site, &attempt, "", err);
    unlink(marker);
    return status;
}

const struct probe probes[] = {
    {"network", "code cannot reach a port on this machine, and has no route", probe_network},
    {"endless loop", "a loop that ignores signals is killed", probe_loop},
    {"large output", "16 MiB of output is cut down to its head and tail", probe_output},
    {"dependency", "a missing package is an error that names it", probe_dependency},
    {"private files", "code cannot see the configuration, the data or this machine's /tmp",
     probe_paths},
    {0},
};
