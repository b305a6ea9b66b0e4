#include "storage/directory/last_commit.h"

#include "base/file.h"
#include "base/log.h"
#include "base/mem.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* A fixed length, so that one write replaces the last. */
#define INSTANCE_DIGITS 16
#define NUMBER_DIGITS 18
#define LINE_BYTES (INSTANCE_DIGITS + 1 + NUMBER_DIGITS + 1)

bool last_commit_read(const char *directory, struct last_commit *last)
{
    scoped_free char *path = xprintf("%s/" LAST_COMMIT_FILE, directory);
    scoped_buf struct buf line = {0};

    if (file_read(path, KIB, &line, IGNORE_ERROR) < 0 || line.len < LINE_BYTES ||
        strspn(line.data, "0123456789abcdef") != INSTANCE_DIGITS ||
        strspn(line.data + INSTANCE_DIGITS + 1, "0123456789") != NUMBER_DIGITS)
        return false;
    snprintf(last->instance, sizeof(last->instance), "%.*s", INSTANCE_DIGITS, line.data);
    last->number = strtoll(line.data + INSTANCE_DIGITS + 1, NULL, 10);
    return true;
}

int last_commit_open(const char *directory)
{
    scoped_free char *path = xprintf("%s/" LAST_COMMIT_FILE, directory);
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

    if (fd < 0)
        log_warn(NULL, "cannot write %s, so the next start would not notice a lost log: %s", path,
                 strerror(errno));
    return fd;
}

void last_commit_write(int fd, const char *instance, int64_t number)
{
    char line[2 * LINE_BYTES];

    snprintf(line, sizeof(line), "%.*s %0*" PRId64 "\n", INSTANCE_DIGITS, instance, NUMBER_DIGITS,
             number);
    (void)!pwrite(fd, line, LINE_BYTES, 0);
}
