/* The contract of sandbox.h, on real sandboxes. */
#include "base/json/write.h"
#include "base/mem.h"
#include "server/sandbox/internal.h"
#include "tests/unit/check.h"

#include <errno.h>
#include <event2/event.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static const struct sandbox_spec usual = {256, 16, 16};
static const struct sandbox_spec other = {128, 8, 8, .project = "forked"};
static struct event_base *base;

struct owner {
    struct sandbox *sandbox;
    bool ready;
    bool finished; /* A step is done, or the sandbox has closed. */
    bool release_when_ready;
    bool release_on_frame;
    struct buf done;
    struct error why;
};

static void release(struct owner *owner)
{
    sandbox_release(owner->sandbox);
    owner->sandbox = NULL;
    owner->finished = true;
    buf_free(&owner->done);
}

static void on_ready(void *arg, struct json info)
{
    struct owner *owner = arg;

    CHECK(owner->sandbox && !owner->ready);
    owner->ready = true;
    if (owner->release_when_ready)
        release(owner);
    CHECK(json_is(json_get(info, "backend"), "bubblewrap"));
}

static void on_frame(void *arg, struct json header, const char *body, size_t body_len)
{
    struct owner *owner = arg;

    CHECK(owner->sandbox && owner->ready && !owner->why.code);
    if (owner->release_on_frame)
        release(owner);
    if (json_is(json_get(header, "type"), "done") && owner->sandbox) {
        buf_add(&owner->done, header.text, header.len);
        owner->finished = true;
    }
}

static void on_closed(void *arg, const struct error *why)
{
    struct owner *owner = arg;

    CHECK(owner->sandbox && !owner->why.code);
    owner->why = *why;
    owner->finished = true;
}

static void acquire(struct sandbox_pool *pool, const struct sandbox_spec *spec, struct owner *owner)
{
    static const struct sandbox_handlers handlers = {on_ready, on_frame, on_closed};

    owner->sandbox = sandbox_acquire(pool, spec, &handlers, owner);
}

static void await_ready(const struct owner *owner)
{
    while (!owner->ready && !owner->finished)
        event_base_loop(base, EVLOOP_ONCE);
}

static void await_finished(const struct owner *owner)
{
    while (!owner->finished)
        event_base_loop(base, EVLOOP_ONCE);
}

static void execute(struct owner *owner, const char *code)
{
    scoped_buf struct buf exec = {0};

    await_ready(owner);
    CHECK_STR(owner->why.message, "");
    sandbox_send(owner->sandbox,
                 JSON_LITERAL("{\"type\":\"start\",\"variables\":{},\"tools\":[],\"seed\":\"00\","
                              "\"output_kb\":64}"),
                 NULL, 0);
    json_open(&exec, NULL, '{');
    json_put_str(&exec, "type", "exec");
    json_put_int(&exec, "step", 1);
    json_put_str(&exec, "code", code);
    json_put_str(&exec, "mode", "live");
    json_put(&exec, "clock", JSON_LITERAL("[]"));
    json_put_int(&exec, "recorded_calls", 0);
    json_close(&exec, '}');
    sandbox_send(owner->sandbox, json_of(&exec), NULL, 0);
}

static void test_more_sandboxes_than_may_start_at_once(struct sandbox_pool *pool)
{
    struct owner owners[10] = {0};

    for (size_t i = 0; i < countof(owners); i++)
        acquire(pool, i % 2 ? &usual : &other, &owners[i]);
    for (size_t i = 0; i < countof(owners); i++) {
        execute(&owners[i], "6 * 7");
        await_finished(&owners[i]);
        CHECK(json_int(json_get(json_of(&owners[i].done), "result"), 0) == 42);
        release(&owners[i]);
    }
}

static void test_release_at_every_stage(struct sandbox_pool *pool)
{
    struct owner in_ready = {.release_when_ready = true};
    struct owner in_frame = {.release_on_frame = true};

    for (int rounds = 0; rounds < 6; rounds++) {
        struct owner early = {0};
        acquire(pool, &other, &early);
        for (int i = 0; i < rounds && !early.ready; i++)
            event_base_loop(base, EVLOOP_ONCE);
        release(&early);
    }
    acquire(pool, &usual, &in_ready);
    await_finished(&in_ready);
    acquire(pool, &usual, &in_frame);
    execute(&in_frame, "print('a', flush=True); print('b')");
    await_finished(&in_frame);
    CHECK(!in_ready.sandbox && !in_frame.sandbox);
}

static void test_pause_before_ready(struct sandbox_pool *pool)
{
    struct owner owners[2] = {0};

    for (size_t i = 0; i < countof(owners); i++) {
        acquire(pool, i ? &usual : &other, &owners[i]);
        sandbox_pause(owners[i].sandbox, true);
    }
    event_base_loopexit(base, &(struct timeval){.tv_usec = 300000});
    event_base_dispatch(base);
    for (size_t i = 0; i < countof(owners); i++) {
        CHECK(!owners[i].ready);
        sandbox_pause(owners[i].sandbox, false);
        execute(&owners[i], "6 * 7");
        release(&owners[i]);
    }
}

static void test_processor_time(struct sandbox_pool *pool)
{
    struct owner owner = {0};

    acquire(pool, &usual, &owner);
    execute(&owner, "while True: pass");
    sandbox_limit_cpu(owner.sandbox, 0.1);
    await_finished(&owner);
    CHECK_STR(owner.why.code, "step_cpu_limit");
    sandbox_send(owner.sandbox, JSON_LITERAL("{}"), NULL, 0);
    sandbox_limit_cpu(owner.sandbox, 1);
    release(&owner);
}

static void test_too_much_unread(struct sandbox_pool *pool)
{
    scoped_free char *body = xalloc(MIB);
    struct owner owner = {0};

    acquire(pool, &usual, &owner);
    await_ready(&owner);
    for (int i = 0; i < 100; i++)
        sandbox_send(owner.sandbox, JSON_LITERAL("{}"), body, MIB);
    CHECK(!owner.finished);
    await_finished(&owner);
    CHECK_STR(owner.why.code, "worker_protocol");
    release(&owner);
}

static void test_a_start_that_fails(struct sandbox_pool *pool)
{
    struct owner owner = {0};

    acquire(pool, &(struct sandbox_spec){1, 8, 8}, &owner);
    await_ready(&owner);
    CHECK(!owner.ready);
    CHECK_STR(owner.why.code, "sandbox_unavailable");
    release(&owner);
}

static void test_pool(struct json config)
{
    struct error err = {0};
    struct sandbox_pool *pool = sandbox_pool_new(base, config, &usual, __FILE__, &err);

    if (pool)
        sandbox_pool_check(pool, &err);
    CHECK_STR(err.message, "");
    CHECK(json_count(json_get(sandbox_pool_info(pool), "limits")) == 4);
    test_more_sandboxes_than_may_start_at_once(pool);
    test_release_at_every_stage(pool);
    test_pause_before_ready(pool);
    test_processor_time(pool);
    test_too_much_unread(pool);
    test_a_start_that_fails(pool);
    sandbox_pool_free(pool);
    CHECK(waitpid(-1, NULL, WNOHANG) < 0 && errno == ECHILD);
}

static void run_until_wanted(struct sandbox_pool *pool, int64_t spares)
{
    while (pool->warm.wanted != spares)
        event_base_loop(base, EVLOOP_ONCE);
}

/* All are asked for before the loop turns, so none finds a spare of its own kind. */
static void burst(struct sandbox_pool *pool, const struct sandbox_spec *spec, size_t count)
{
    struct owner owners[12] = {0};

    for (size_t i = 0; i < count; i++)
        acquire(pool, spec, &owners[i]);
    for (size_t i = 0; i < count; i++)
        release(&owners[i]);
}

static void test_pools_follow_demand(void)
{
    struct json config =
        JSON_LITERAL("{\"warm_workers\":1,\"extra_warm_workers\":6,\"warm_seconds\":1}");
    struct sandbox_spec third = other;
    struct error err = {0};
    struct sandbox_pool *pool = sandbox_pool_new(base, config, &usual, __FILE__, &err);

    CHECK(pool && sandbox_pool_check(pool, &err) == 0);
    burst(pool, &other, 1);
    CHECK(pool->warm.wanted == 1);
    burst(pool, &other, 4);
    CHECK(pool->warm.wanted == 1 + 4);
    burst(pool, &other, 12);
    CHECK(pool->warm.wanted == 1 + 6);
    third.workspace_mb++;
    burst(pool, &third, 12);
    CHECK(pool->warm.wanted == 1 + 6 && pool->warm.count == 3);
    sandbox_pool_shrink(pool);
    CHECK(pool->warm.wanted == 1 + 1 + 1);
    burst(pool, &usual, 4);
    CHECK(pool->warm.wanted > 1 + 1 + 1);
    run_until_wanted(pool, 1);
    sandbox_pool_free(pool);
    CHECK(waitpid(-1, NULL, WNOHANG) < 0 && errno == ECHILD);
}

static int count_descriptors(void)
{
    int count = 0;

    for (int fd = 0; fd < 1024; fd++)
        count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

/* Whether a sandbox starts under that soft limit. If not, it must say what is `lacking`. */
static bool starts_within(struct sandbox_pool *pool, const struct sandbox_spec *spec, int resource,
                          rlim_t limit, const char *lacking)
{
    struct owner owner = {0};
    struct rlimit before;
    int descriptors = count_descriptors();

    CHECK(getrlimit(resource, &before) == 0);
    CHECK(setrlimit(resource, &(struct rlimit){limit, before.rlim_max}) == 0);
    acquire(pool, spec, &owner);
    await_ready(&owner);
    CHECK(setrlimit(resource, &before) == 0);
    if (!owner.ready) {
        CHECK_STR(strstr(owner.why.message, lacking) ? lacking : owner.why.message, lacking);
        CHECK(owner.why.kind == ERR_EXHAUSTED);
        CHECK_STR(owner.why.code, "resources_exhausted");
    }
    release(&owner);
    /* A thread closes a sandbox's descriptors, which the next start must not find open. */
    while (count_descriptors() > descriptors) {
        event_base_loop(base, EVLOOP_NONBLOCK);
        usleep(1000);
    }
    return owner.ready;
}

/* The descriptors run out at each point of a start in turn. */
static void test_shortages(struct json config)
{
    int before = count_descriptors(), failures = 0;
    struct error err = {0};
    struct sandbox_pool *pool = sandbox_pool_new(base, config, &usual, __FILE__, &err);

    CHECK(pool && sandbox_pool_check(pool, &err) == 0);
    while (
        !starts_within(pool, &usual, RLIMIT_NOFILE, before + failures, "lack of file descriptors"))
        CHECK(++failures < 100);
    CHECK(failures > 10);
    CHECK(!starts_within(pool, &usual, RLIMIT_NPROC, 0, "lack of processes"));
    sandbox_pool_free(pool);
    event_base_loop(base, EVLOOP_NONBLOCK);
    CHECK(count_descriptors() == before);
    CHECK(waitpid(-1, NULL, WNOHANG) < 0 && errno == ECHILD);
}

static void test_a_template_outlasts_a_shortage(void)
{
    struct json config = JSON_LITERAL("{\"warm_workers\":1,\"extra_warm_workers\":0}");
    int before = count_descriptors(), failures = 0;
    struct error err = {0};
    struct sandbox_pool *pool = sandbox_pool_new(base, config, &usual, __FILE__, &err);

    CHECK(pool && sandbox_pool_check(pool, &err) == 0);
    CHECK(sandbox_pool_check_forking(pool, &other, &err) == 0);
    while (!starts_within(pool, &other, RLIMIT_NOFILE, before + failures, "file descriptors"))
        CHECK(++failures < 100);
    CHECK(failures > 0 && pool->templates.started == 1 && templates_can_fork(pool, &other));
    sandbox_pool_free(pool);
    event_base_loop(base, EVLOOP_NONBLOCK);
    CHECK(count_descriptors() == before);
    CHECK(waitpid(-1, NULL, WNOHANG) < 0 && errno == ECHILD);
}

static void check_refused(const char *config, const char *field)
{
    struct error err = {0};

    CHECK(!sandbox_pool_new(base, (struct json){config, strlen(config)}, &usual, __FILE__, &err));
    CHECK_STR(err.field, field);
}

int main(void)
{
    signal(SIGPIPE, SIG_IGN);
    base = event_base_new();
    test_pool((struct json){0});
    test_pool(JSON_LITERAL("{\"cgroup\":false,\"warm_workers\":0}"));
    test_shortages(JSON_LITERAL("{\"warm_workers\":0}"));
    test_shortages(JSON_LITERAL("{\"cgroup\":false,\"warm_workers\":0}"));
    test_a_template_outlasts_a_shortage();
    test_pools_follow_demand();
    check_refused("{\"warm_seconds\":0}", "sandbox.warm_seconds");
    check_refused("[]", "sandbox");
    check_refused("{\"backend\":\"chroot\"}", "sandbox.backend");
    check_refused("{\"warm\":1}", "sandbox.warm");
    check_refused("{\"warm_workers\":-1}", "sandbox.warm_workers");
    check_refused("{\"python\":\"python3\"}", "sandbox.python");
    check_refused("{\"python\":\"/no/such/python\"}", "sandbox.python");
    check_refused("{\"python\":\"/usr/bin/ldd\"}", "sandbox.python");
    check_refused("{\"user\":\"root\"}", "sandbox.user");
    check_refused("{\"user\":\"no such user\"}", "sandbox.user");
    event_base_free(base);
    return 0;
}
