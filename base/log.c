#include "base/log.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/json/write.h"
#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static enum log_level lowest;

void log_set_level(enum log_level level)
{
    lowest = level;
}

static void write_line(enum log_level level, const char *run, const char *message,
                       struct json fields)
{
    static const char *const names[] = {"info", "warn", "error"};
    scoped_buf struct buf visible = {0};
    scoped_buf struct buf line = {0};

    text_visible(&visible, message, strlen(message));
    json_open(&line, NULL, '{');
    json_put_time(&line, "time", clock_unix_ms());
    json_put_str(&line, "level", names[level]);
    if (run)
        json_put_str(&line, "run", run);
    json_put_buf(&line, "message", &visible);
    json_put_members(&line, fields, NULL);
    buf_puts(&line, "}\n");
    file_write_all(STDERR_FILENO, line.data, line.len);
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
