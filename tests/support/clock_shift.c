/* Preloaded into the binary: its calendar runs ahead by the milliseconds in the file CLOCK_SHIFT.
 * Only the calendar moves, as when a machine wakes from sleep, so no timeout fires. */
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static const volatile int64_t *shift_ms;

__attribute__((constructor)) static void map_shift(void)
{
    const char *path = getenv("CLOCK_SHIFT");
    int fd = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;

    if (fd < 0)
        return;
    shift_ms = mmap(NULL, sizeof(*shift_ms), PROT_READ, MAP_SHARED, fd, 0);
    if (shift_ms == MAP_FAILED)
        abort();
    close(fd);
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int clock_gettime(clockid_t clock, struct timespec *now)
{
    int status = (int)syscall(SYS_clock_gettime, clock, now);

    if (status == 0 && clock == CLOCK_REALTIME && shift_ms) {
        int64_t ns = now->tv_sec * 1000000000 + now->tv_nsec + *shift_ms * 1000000;
        *now = (struct timespec){ns / 1000000000, ns % 1000000000};
    }
    return status;
}
