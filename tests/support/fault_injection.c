/*
 * For LD_PRELOAD. Before each operation on a file under $FAULTS_ROOT, asks faults.py, at
 * $FAULTS_SOCKET, whether it is to fail. A thread's consecutive writes to one file are one
 * operation, as are its reads between two syncs.
 */

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

/* The error, or 0; and how many more calls of the thread succeed before it. */
struct verdict {
    int cause, delay;
};

static _Atomic unsigned syncs;
static _Thread_local struct verdict pending;
/* What the thread is writing, and reading. A checkpoint does both by turns. */
static _Thread_local struct transfer {
    ino_t file;
    unsigned syncs;
} writing, reading;

static bool is_watched(const char *path)
{
    const char *root = getenv("FAULTS_ROOT");

    return root && strncmp(path, root, strlen(root)) == 0;
}

static struct verdict ask(const char *operation, const char *path)
{
    struct sockaddr_un address = {AF_UNIX};
    struct verdict verdict = {0};
    char question[PATH_MAX + 32];
    int len = snprintf(question, sizeof(question), "%s %s", operation, path);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);

    snprintf(address.sun_path, sizeof(address.sun_path), "%s", getenv("FAULTS_SOCKET"));
    if (TEMP_FAILURE_RETRY(connect(fd, (struct sockaddr *)&address, sizeof(address))) < 0 ||
        TEMP_FAILURE_RETRY(send(fd, question, (size_t)len, 0)) != len ||
        TEMP_FAILURE_RETRY(recv(fd, &verdict, sizeof(verdict), 0)) != sizeof(verdict))
        abort();
    close(fd);
    return verdict;
}

/* Sets errno if so. */
static bool is_due(void)
{
    if (!pending.cause || pending.delay-- > 0)
        return false;
    errno = pending.cause;
    pending = (struct verdict){0};
    writing = reading = (struct transfer){0};
    return true;
}

static bool fails(const char *operation, const char *path)
{
    if (!is_watched(path))
        return false;
    if (strcmp(operation, "read") != 0 && strcmp(operation, "write") != 0)
        writing = reading = (struct transfer){0};
    if (pending.cause)
        pending.delay = 0;
    else
        pending = ask(operation, path);
    return is_due();
}

static const char *path_of(int fd, char path[PATH_MAX])
{
    char link[32];

    snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
    ssize_t len = readlink(link, path, PATH_MAX - 1);
    path[len < 0 ? 0 : len] = '\0';
    return path;
}

static bool fails_at(const char *operation, int directory, const char *name)
{
    char path[PATH_MAX];

    if (*name == '/' || directory == AT_FDCWD)
        return fails(operation, name);
    size_t len = strlen(path_of(directory, path));
    snprintf(path + len, sizeof(path) - len, "/%s", name);
    return fails(operation, path);
}

static bool fails_on(const char *operation, int fd)
{
    char path[PATH_MAX];

    return fails(operation, path_of(fd, path));
}

static bool transfer_fails(struct transfer *last, int fd)
{
    bool reads = last == &reading;
    char path[PATH_MAX];
    struct stat status;

    if (fstat(fd, &status) < 0 || !S_ISREG(status.st_mode))
        return false;
    const struct transfer now = {status.st_ino, reads ? syncs : 0};
    if (last->file == now.file && last->syncs == now.syncs)
        return is_due();
    if (!is_watched(path_of(fd, path)))
        return false;
    *last = now;
    return fails(reads ? "read" : "write", path);
}

static bool sync_fails(int fd)
{
    syncs++;
    return fails_on("sync", fd);
}

/* NOLINTBEGIN(bugprone-macro-parentheses, readability-inconsistent-declaration-parameter-name) */
#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define WRAP(type, name, parameters, arguments, failing, failure) \
    type name parameters                                          \
    {                                                             \
        static __typeof__(&name) _Atomic real;                    \
                                                                  \
        if (!real)                                                \
            real = REAL(name);                                    \
        return failing ? failure : real arguments;                \
    }
#define WRAP_OPEN(name, directory, ...)                                       \
    int name(__VA_ARGS__, int flags, ...)                                     \
    {                                                                         \
        bool creates = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE; \
        va_list rest;                                                         \
                                                                              \
        va_start(rest, flags);                                                \
        mode_t mode = creates ? va_arg(rest, mode_t) : 0;                     \
        va_end(rest);                                                         \
        if (fails_at(creates ? "create" : "open", directory, path))           \
            return -1;                                                        \
        return REAL(openat)(directory, path, flags, mode);                    \
    }

/* clang-format off */
WRAP_OPEN(open, AT_FDCWD, const char *path)
WRAP_OPEN(open64, AT_FDCWD, const char *path)
WRAP_OPEN(openat, at, int at, const char *path)
WRAP(DIR *, opendir, (const char *path), (path), fails("open", path), NULL)
WRAP(int, mkostemp, (char *path, int flags), (path, flags), fails("create", path), -1)
WRAP(char *, mkdtemp, (char *path), (path), fails("create", path), NULL)
WRAP(int, mkdir, (const char *path, mode_t mode), (path, mode),
     access(path, F_OK) < 0 && fails("create", path), -1)
WRAP(int, link, (const char *from, const char *to), (from, to), fails("create", to), -1)
WRAP(int, linkat, (int a, const char *from, int b, const char *to, int flags),
     (a, from, b, to, flags), fails_at("create", b, to), -1)
WRAP(int, rename, (const char *from, const char *to), (from, to), fails("rename", to), -1)
WRAP(int, renameat, (int a, const char *from, int b, const char *to), (a, from, b, to),
     fails_at("rename", b, to), -1)
WRAP(int, renameat2, (int a, const char *from, int b, const char *to, unsigned flags),
     (a, from, b, to, flags), fails_at("rename", b, to), -1)
WRAP(int, unlink, (const char *path), (path), fails("remove", path), -1)
WRAP(int, unlinkat, (int at, const char *path, int flags), (at, path, flags),
     fails_at("remove", at, path), -1)
WRAP(int, rmdir, (const char *path), (path), fails("remove", path), -1)
WRAP(int, utimensat, (int at, const char *path, const struct timespec times[2], int flags),
     (at, path, times, flags), fails_at("touch", at, path), -1)
WRAP(int, ftruncate, (int fd, off_t size), (fd, size), fails_on("truncate", fd), -1)
WRAP(int, ftruncate64, (int fd, off64_t size), (fd, size), fails_on("truncate", fd), -1)
WRAP(int, fallocate, (int fd, int mode, off_t at, off_t len), (fd, mode, at, len),
     fails_on("allocate", fd), -1)
WRAP(int, posix_fallocate, (int fd, off_t at, off_t len), (fd, at, len),
     fails_on("allocate", fd), errno)
WRAP(int, fsync, (int fd), (fd), sync_fails(fd), -1)
WRAP(int, fdatasync, (int fd), (fd), sync_fails(fd), -1)
WRAP(ssize_t, read, (int fd, void *to, size_t len), (fd, to, len), transfer_fails(&reading, fd), -1)
WRAP(ssize_t, pread, (int fd, void *to, size_t len, off_t at), (fd, to, len, at),
     transfer_fails(&reading, fd), -1)
WRAP(ssize_t, pread64, (int fd, void *to, size_t len, off64_t at), (fd, to, len, at),
     transfer_fails(&reading, fd), -1)
WRAP(ssize_t, write, (int fd, const void *from, size_t len), (fd, from, len),
     transfer_fails(&writing, fd), -1)
WRAP(ssize_t, pwrite, (int fd, const void *from, size_t len, off_t at), (fd, from, len, at),
     transfer_fails(&writing, fd), -1)
WRAP(ssize_t, pwrite64, (int fd, const void *from, size_t len, off64_t at), (fd, from, len, at),
     transfer_fails(&writing, fd), -1)
WRAP(ssize_t, sendfile, (int to, int from, off_t *at, size_t len), (to, from, at, len),
     transfer_fails(&writing, to), -1)
/* clang-format on */
/* NOLINTEND(bugprone-macro-parentheses, readability-inconsistent-declaration-parameter-name) */

/* What _FORTIFY_SOURCE makes of a read() into an array. */
ssize_t fortified_read(int fd, void *to, size_t len, size_t room) __asm__("__read_chk");
ssize_t fortified_read(int fd, void *to, size_t len, size_t room)
{
    if (len > room)
        abort();
    return read(fd, to, len);
}
