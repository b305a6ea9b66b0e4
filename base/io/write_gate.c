#include "base/io/write_gate.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#ifndef sigev_notify_thread_id
#define sigev_notify_thread_id _sigev_un._tid
#endif

static _Atomic int64_t open_until = INT64_MAX;
static bool is_armed;
static timer_t timer;
static int nowhere = -1;
static LIST_HEAD(, gate_pass) passes; /* Changed only while the signal is blocked. */

int64_t write_gate_now(void)
{
    struct timespec now;

    clock_gettime(CLOCK_BOOTTIME, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

bool write_gate_is_open(void)
{
    return write_gate_now() < open_until;
}

static void cut_connections(int number)
{
    const struct gate_pass *pass;
    int saved = errno;

    if (write_gate_is_open())
        return;
    LIST_FOREACH (pass, &passes, link) {
        if (pass->is_pipe)
            dup3(nowhere, pass->fd, O_CLOEXEC);
        else
            shutdown(pass->fd, SHUT_RDWR);
    }
    errno = saved;
}

int write_gate_arm(struct error *err)
{
    const struct sigaction action = {.sa_handler = cut_connections, .sa_flags = SA_RESTART};
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGRTMIN};

    open_until = 0;
    if (is_armed)
        return 0;
    event.sigev_notify_thread_id = gettid();
    nowhere = open("/dev/null", O_WRONLY | O_CLOEXEC);
    is_armed = nowhere >= 0 && sigaction(SIGRTMIN, &action, NULL) == 0 &&
               timer_create(CLOCK_BOOTTIME, &event, &timer) == 0;
    return is_armed ? 0 : error_errno(err, "cannot make a timer for the lease");
}

void write_gate_open_until(int64_t deadline)
{
    /* A time of 0 would stop the timer. */
    const struct itimerspec at = {.it_value = {deadline / 1000, deadline % 1000 * 1000000 + 1}};

    open_until = deadline;
    timer_settime(timer, TIMER_ABSTIME, &at, NULL);
}

static void mask_signal(int how)
{
    sigset_t set;

    sigemptyset(&set);
    sigaddset(&set, SIGRTMIN);
    pthread_sigmask(how, &set, NULL);
}

bool write_gate_enter(struct gate_pass *pass, int fd, bool is_pipe)
{
    if (!is_armed)
        return true;
    mask_signal(SIG_BLOCK);
    bool is_open = write_gate_is_open();
    if (is_open && !pass->is_inside) {
        *pass = (struct gate_pass){.fd = fd, .is_pipe = is_pipe, .is_inside = true};
        LIST_INSERT_HEAD(&passes, pass, link);
    }
    mask_signal(SIG_UNBLOCK);
    return is_open;
}

void write_gate_leave(struct gate_pass *pass)
{
    if (!pass->is_inside)
        return;
    mask_signal(SIG_BLOCK);
    LIST_REMOVE(pass, link);
    pass->is_inside = false;
    mask_signal(SIG_UNBLOCK);
}
