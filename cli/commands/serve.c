/* reprise serve: runs the server in the foreground. */
#include "base/file.h"
#include "base/log.h"
#include "base/mem.h"
#include "base/text.h"
#include "cli/client/own_server.h"
#include "cli/commands/commands.h"
#include "server/config.h"
#include "server/http/address.h"
#include "server/service/membership.h"
#include "server/service/service.h"

#include <getopt.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char help[] =
    "Usage: reprise serve [OPTION]...\n"
    "Runs the server until SIGTERM or SIGINT.\n"
    "\n"
    "  --advertise URL     where servers that share a PostgreSQL reach this one; default:\n"
    "                      $" ADVERTISE_VARIABLE ", or the address that it listens on\n"
    "  --config FILE       models, tools and limits, as JSON\n"
    "  --data DIR          default: $REPRISE_DATA, or ~/.local/share/reprise\n"
    "  --listen HOST:PORT  default: " CONFIG_DEFAULT_LISTEN "; port 0 picks a free one\n"
    "  --model NAME        the default model: a configured name, or the provider's own\n"
    "  --paused            answer requests, but start and resume no run\n"
    "  --restored          the data is a copy that `reprise backup` did not make: its runs\n"
    "                      ask before they write, until `reprise restored --clear`\n"
    "  --sweep-all         move files that nothing names to the trash, however many\n"
    "  --help              show this text\n"
    "\n"
    "The administrator's key is $REPRISE_API_KEY, or else is kept in DIR/admin.key.\n";

static void report(const struct error *err)
{
    scoped_buf struct buf line = {0};

    text_visible(&line, err->message, strlen(err->message));
    for (size_t i = 0; i < line.len; i++)
        if (line.data[i] == '\n')
            line.data[i] = ' ';
    scoped_free char *text = xprintf("reprise: %s\n", buf_str(&line));
    log_text(text);
    log_flush();
}

/* Not through stdout's buffer: nobody need be reading, and that is no failure at exit. If the log
 * goes to the same place, it could fill that between the check and the write. */
static void announce(const char *url)
{
    scoped_free char *line = xprintf("Reprise is listening on %s\n", url);
    struct stat out, log;

    if (!file_writable(STDOUT_FILENO, 0) ||
        (fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &log) == 0 &&
         out.st_dev == log.st_dev && out.st_ino == log.st_ino))
        log_text(line);
    else
        file_write_all(STDOUT_FILENO, line, strlen(line));
}

static int misuse(struct error *err, const char *fault, const char *word)
{
    return error_set(err, ERR_INVALID, "usage", "%s %s; see reprise serve --help", fault, word);
}

static int read_options(int argc, char **argv, struct service_options *options, bool *wants_help,
                        struct error *err)
{
    static const struct option known[] = {
        {"advertise", required_argument, NULL, 'a'},
        {"config", required_argument, NULL, 'c'},
        {"data", required_argument, NULL, 'd'},
        {"listen", required_argument, NULL, 'l'},
        {"model", required_argument, NULL, 'm'},
        {"paused", no_argument, NULL, 'p'},
        {"restored", no_argument, NULL, 'r'},
        {"sweep-all", no_argument, NULL, 's'},
        {"help", no_argument, NULL, 'h'},
        {NULL},
    };
    struct address address;
    int index = 0;

    optind = 0;
    for (int option; (option = getopt_long(argc, argv, ":h", known, &index)) != -1;) {
        if (option == 'h')
            *wants_help = true;
        else if (option == 'p')
            options->paused = true;
        else if (option == 'r')
            options->restored = true;
        else if (option == 's')
            options->sweeps_all = true;
        else if (option == '?')
            return misuse(err, "unknown option",
                          optopt ? (char[]){'-', (char)optopt, 0} : argv[optind - 1]);
        else if (option == ':')
            return misuse(err, "a value must follow", argv[optind - 1]);
        else if (!*optarg)
            return misuse(err, "an empty value was given for", known[index].name);
        else if (option == 'a')
            options->advertised = optarg;
        else if (option == 'c')
            options->config_path = optarg;
        else if (option == 'd')
            options->data_directory = optarg;
        else if (option == 'l')
            options->listen = optarg;
        else
            options->model = optarg;
    }
    if (optind < argc)
        return misuse(err, "unexpected argument", argv[optind]);
    const char *from_environment = getenv(ADVERTISE_VARIABLE);
    if (!options->advertised && from_environment && *from_environment)
        options->advertised = from_environment;
    if (options->advertised && membership_check_url(options->advertised, err) < 0)
        return -1;
    return options->listen ? address_parse(options->listen, &address, err) : 0;
}

int serve_main(int argc, char **argv)
{
    struct service_options options = {.temporary = getenv(OWN_SERVER_VARIABLE) != NULL};
    bool wants_help = false;
    struct error err;

    if (read_options(argc, argv, &options, &wants_help, &err) < 0) {
        report(&err);
        return 2;
    }
    if (wants_help) {
        fputs(help, stdout);
        return 0;
    }
    struct service *service = log_start(&err) < 0 ? NULL : service_open(&options, &err);
    if (!service) {
        report(&err);
        return 1;
    }
    announce(service_url(service));
    /* Never into a log, where others could read it. */
    if (isatty(STDERR_FILENO)) {
        scoped_free char *link = service_sign_in_link(service);
        scoped_free char *line = xprintf("Sign in to the run browser, once: %s\n", link);
        log_text(line);
    }
    while (service && service_run(service))
        service = service_reopen(service, &err);
    if (service) {
        service_close(service);
    } else if (err.code) {
        report(&err);
        return 1;
    }
    log_flush();
    return 0;
}
