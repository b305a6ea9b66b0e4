/* Busy projects leave a thread for another. Their jobs cannot end until its job has run. */
#include "base/io/offload.h"
#include "tests/unit/check.h"

#include <event2/event.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

static int gate, completed;

static int wait_for_gate(void *arg, struct error *err)
{
    CHECK(poll(&(struct pollfd){.fd = gate, .events = POLLIN}, 1, 60000) == 1);
    return 0;
}

static int nothing(void *arg, struct error *err)
{
    return 0;
}

static void count(void *arg, const struct error *err)
{
    CHECK(!err);
    completed++;
}

static void open_gate(void *arg, const struct error *err)
{
    CHECK(!err && completed == 0);
    CHECK(eventfd_write(gate, 1) == 0);
}

int main(void)
{
    struct event_base *base = event_base_new();
    struct error err;
    struct offload *pool = offload_new(base, 4, &err);

    gate = eventfd(0, 0);
    CHECK(pool && gate >= 0);
    for (int i = 0; i < 100; i++)
        offload_run(pool, i < 50 ? "first" : "second", wait_for_gate, count, NULL);
    /* The threads have time to take all that they may. The outcome does not depend on it. */
    usleep(20000);
    offload_run(pool, "third", nothing, open_gate, NULL);
    CHECK(offload_drain(pool) && completed == 100);
    CHECK(!offload_drain(pool));
    offload_free(pool);
    close(gate);
    event_base_free(base);
    return 0;
}
