#include "base/log.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "base/text.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_WAITING MIB
#define STALLED_MS 1000
#define MAX_FLUSH_MS 10000

static enum log_level lowest;
static bool has_writer;
static _Atomic int64_t unwritten_bytes, dropped_lines;

static struct {
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    struct buf lines;
} waiting = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

void log_set_level(enum log_level level)
{
    lowest = level;
}

static void format_line(struct buf *line, enum log_level level, const char *run,
                        const char *message, struct json fields)
{
    static const char *const names[] = {"info", "warn", "error"};
    scoped_buf struct buf visible = {0};

    text_visible(&visible, message, strlen(message));
    json_open(line, NULL, '{');
    json_put_time(line, "time", clock_unix_ms());
    json_put_str(line, "level", names[level]);
    if (run)
        json_put_str(line, "run", run);
    json_put_buf(line, "message", &visible);
    json_put_members(line, fields, NULL);
    buf_puts(line, "}\n");
}

/* Whoever shares the descriptor may have made it non-blocking. */
static bool write_whole(const char *text, size_t len)
{
    while (len) {
        ssize_t wrote = write(STDERR_FILENO, text, len);
        if (wrote < 0 && errno != EINTR && (errno != EAGAIN || !file_writable(STDERR_FILENO, -1)))
            return false;
        text += wrote > 0 ? wrote : 0;
        len -= wrote > 0 ? (size_t)wrote : 0;
    }
    return true;
}

/* A pipe takes PIPE_BUF bytes whole or not at all, so neither another writer nor our exit splits
 * a line of that size. */
static void write_lines(const char *at, const char *end)
{
    while (at < end) {
        const char *last = memrchr(at, '\n', end - at < PIPE_BUF ? (size_t)(end - at) : PIPE_BUF);
        size_t len = (size_t)((last ? last : strchr(at, '\n')) + 1 - at);
        bool written = write_whole(at, len);
        for (size_t i = 0; !written && i < len; i++)
            dropped_lines += at[i] == '\n';
        unwritten_bytes -= (int64_t)len;
        at += len;
    }
}

static bool report_dropped(int64_t count)
{
    scoped_free char *fields = xprintf("{\"dropped\":%" PRId64 "}", count);
    scoped_buf struct buf line = {0};

    format_line(&line, LOG_LEVEL_ERROR, NULL, "lines were dropped while the log was not being read",
                (struct json){fields, strlen(fields)});
    return write_whole(line.data, line.len);
}

static void *writer_main(void *unused)
{
    for (int64_t reported = 0;;) {
        pthread_mutex_lock(&waiting.mutex);
        while (!waiting.lines.len)
            pthread_cond_wait(&waiting.wake, &waiting.mutex);
        scoped_buf struct buf lines = waiting.lines;
        int64_t dropped = dropped_lines;
        waiting.lines = (struct buf){0};
        pthread_mutex_unlock(&waiting.mutex);
        unwritten_bytes++; /* So that log_flush() waits for the report too. */
        write_lines(lines.data, lines.data + lines.len);
        if (dropped > reported && report_dropped(dropped - reported))
            reported = dropped;
        unwritten_bytes--;
    }
    return NULL;
}

int log_start(struct error *err)
{
    struct stat status;
    sigset_t all, before;
    pthread_t thread;

    /* A file has no reader to wait for, and what it is given at once survives a crash. */
    if (fstat(STDERR_FILENO, &status) == 0 && S_ISREG(status.st_mode))
        return 0;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int cause = pthread_create(&thread, NULL, writer_main, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = cause;
    if (cause)
        return error_errno(err, "cannot start a thread");
    pthread_detach(thread);
    has_writer = true;
    return 0;
}

void log_flush(void)
{
    int64_t began = clock_monotonic_ms(), moved = began, now = began;

    for (int64_t left = unwritten_bytes;
         left && now - moved < STALLED_MS && now - began < MAX_FLUSH_MS;) {
        usleep(1000);
        now = clock_monotonic_ms();
        if (left != unwritten_bytes)
            moved = now;
        left = unwritten_bytes;
    }
}

int64_t log_dropped(void)
{
    return dropped_lines;
}

void log_text(const char *line)
{
    size_t len = strlen(line);

    if (!has_writer) {
        dropped_lines += !write_whole(line, len);
        return;
    }
    pthread_mutex_lock(&waiting.mutex);
    if (waiting.lines.len > MAX_WAITING) {
        dropped_lines++;
    } else {
        buf_add(&waiting.lines, line, len);
        unwritten_bytes += (int64_t)len;
    }
    pthread_mutex_unlock(&waiting.mutex);
    pthread_cond_signal(&waiting.wake);
}

static void write_line(enum log_level level, const char *run, const char *message,
                       struct json fields)
{
    scoped_buf struct buf line = {0};

    format_line(&line, level, run, message, fields);
    log_text(line.data);
}

void log_line(enum log_level level, const char *run, const char *format, ...)
{
    char message[2048];
    va_list args;

    if (level < lowest)
        return;
    va_start(args, format);
    vsnprintf(message, sizeof(message), format, args);
    va_end(args);
    write_line(level, run, message, (struct json){0});
}

void log_fields(enum log_level level, const char *message, struct json fields)
{
    if (level >= lowest)
        write_line(level, NULL, message, fields);
}
