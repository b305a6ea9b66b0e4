#include "cli/client/own_server.h"

#include "base/file.h"
#include "base/mem.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define ANNOUNCEMENT "Reprise is listening on "
#define LOG_TAIL (4 * KIB)

struct own_server {
    pid_t pid; /* 0 before it starts and once it is reaped. */
    int turn;
    int log;
    char *turn_path;
    char *url;
};

static char *turn_path(const char *data_directory)
{
    return xprintf("%s/temporary.url", data_directory);
}

char *own_server_of_another(const char *data_directory)
{
    scoped_free char *path = turn_path(data_directory);
    scoped_buf struct buf url = {0};

    return file_read(path, KIB, &url, IGNORE_ERROR) == 0 && url.len ? buf_take(&url) : NULL;
}

/* In place, since the lock belongs to the file. */
static int write_address(const struct own_server *server, const char *url, struct error *err)
{
    scoped_fd int fd = open(server->turn_path, O_WRONLY | O_TRUNC | O_CLOEXEC);

    if (fd < 0 || file_write_all(fd, url, strlen(url)) < 0)
        return error_errno(err, "cannot write %s", server->turn_path);
    return 0;
}

static int take_turn(struct own_server *server, const char *data_directory, struct error *err)
{
    if (file_make_directory(data_directory, err) < 0)
        return -1;
    server->turn = open(server->turn_path, O_RDONLY | O_CREAT | O_CLOEXEC, 0600);
    if (server->turn < 0)
        return error_errno(err, "cannot open %s", server->turn_path);
    if (flock(server->turn, LOCK_EX | LOCK_NB) == 0)
        return write_address(server, "", err);
    if (errno != EWOULDBLOCK)
        return error_errno(err, "cannot lock %s", server->turn_path);
    return error_set(err, ERR_CONFLICT, "data_borrowed", "another reprise command is using %s",
                     data_directory);
}

/* In a session of its own, so that Ctrl-C reaches only the command. It has the lock as its input,
 * so that the turn of a command that was killed lasts until its server has stopped. */
static _Noreturn void become_server(const struct own_server *server, pid_t parent, int output,
                                    const char *const *argv)
{
    if (prctl(PR_SET_PDEATHSIG, SIGTERM) == 0 && getppid() == parent && setsid() >= 0 &&
        dup2(server->turn, STDIN_FILENO) >= 0 && dup2(output, STDOUT_FILENO) >= 0 &&
        dup2(server->log, STDERR_FILENO) >= 0 && setenv(OWN_SERVER_VARIABLE, "1", 1) == 0)
        execv("/proc/self/exe", (char *const *)argv);
    perror("cannot start this program again");
    _exit(STATUS_TROUBLE);
}

/* Returns whether it ended well. */
static bool reap(struct own_server *server)
{
    int status = 0;

    kill(server->pid, SIGTERM);
    TEMP_FAILURE_RETRY(waitpid(server->pid, &status, 0));
    server->pid = 0;
    return status == 0;
}

static char *read_log(const struct own_server *server, size_t most)
{
    off_t size = lseek(server->log, 0, SEEK_END);
    char *tail = xalloc(most + 1);
    ssize_t len = pread(server->log, tail, most, size > (off_t)most ? size - (off_t)most : 0);

    if (len > 0 && tail[len - 1] == '\n')
        tail[len - 1] = '\0';
    return tail;
}

static int await_address(struct own_server *server, int output, struct error *err)
{
    scoped_buf struct buf line = {0};
    char byte = 0;

    while (TEMP_FAILURE_RETRY(read(output, &byte, 1)) == 1 && byte != '\n')
        buf_putc(&line, byte);
    if (strncmp(buf_str(&line), ANNOUNCEMENT, strlen(ANNOUNCEMENT)) != 0) {
        reap(server);
        scoped_free char *log = read_log(server, sizeof(err->message) - 64);
        return error_set(err, ERR_UNAVAILABLE, "cannot_start", "cannot start a server:\n%s", log);
    }
    server->url = xstrdup(line.data + strlen(ANNOUNCEMENT));
    return write_address(server, server->url, err);
}

static int spawn(struct own_server *server, const char *const *argv, struct error *err)
{
    pid_t parent = getpid();
    int ends[2];

    server->log = memfd_create("server log", MFD_CLOEXEC);
    if (server->log < 0 || pipe2(ends, O_CLOEXEC) < 0)
        return error_errno(err, "cannot start a server");
    scoped_fd int output = ends[0];
    pid_t pid = fork();
    if (pid == 0)
        become_server(server, parent, ends[1], argv);
    if (pid < 0)
        error_errno(err, "cannot start a server");
    close(ends[1]);
    if (pid < 0)
        return -1;
    server->pid = pid;
    return await_address(server, output, err);
}

struct own_server *own_server_start(const char *data_directory, const char *config,
                                    const char *model, bool paused, struct error *err)
{
    const char *argv[12] = {program_invocation_name, "serve",  "--listen",
                            "127.0.0.1:0",           "--data", data_directory};
    const char **more = argv + 6;
    struct own_server *server = xalloc(sizeof(*server));

    if (paused)
        *more++ = "--paused";
    if (config) {
        *more++ = "--config";
        *more++ = config;
    }
    if (model) {
        *more++ = "--model";
        *more = model;
    }
    *server = (struct own_server){.turn = -1, .log = -1, .turn_path = turn_path(data_directory)};
    if (take_turn(server, data_directory, err) < 0 || spawn(server, argv, err) < 0) {
        own_server_stop(server);
        return NULL;
    }
    return server;
}

const char *own_server_url(const struct own_server *server)
{
    return server->url;
}

void own_server_stop(struct own_server *server)
{
    if (!server)
        return;
    if (server->url)
        write_address(server, "", IGNORE_ERROR);
    if (server->pid && !reap(server)) {
        scoped_free char *log = read_log(server, LOG_TAIL);
        say(stderr, "reprise: the temporary server ended badly:\n%s\n", log);
    }
    close_indirect(&server->turn);
    close_indirect(&server->log);
    free(server->turn_path);
    free(server->url);
    free(server);
}
