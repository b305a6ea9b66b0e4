/* reprise serve: runs the server in the foreground. */
#include "base/mem.h"
#include "base/text.h"
#include "cli/client/own_server.h"
#include "cli/commands/commands.h"
#include "server/config.h"
#include "server/http/address.h"
#include "server/service.h"

#include <getopt.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const char help[] =
    "Usage: reprise serve [OPTION]...\n"
    "Runs the server until SIGTERM or SIGINT.\n"
    "\n"
    "  --config FILE       models, tools and limits, as JSON\n"
    "  --data DIR          default: $REPRISE_DATA, or ~/.local/share/reprise\n"
    "  --listen HOST:PORT  default: " CONFIG_DEFAULT_LISTEN "; port 0 picks a free one\n"
    "  --model NAME        the default model: a configured name, or the provider's own\n"
    "  --paused            answer requests, but start and resume no run\n"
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
    fprintf(stderr, "reprise: %s\n", buf_str(&line));
}

static int misuse(struct error *err, const char *fault, const char *word)
{
    return error_set(err, ERR_INVALID, "usage", "%s %s; see reprise serve --help", fault, word);
}

static int read_options(int argc, char **argv, struct service_options *options, bool *wants_help,
                        struct error *err)
{
    static const struct option known[] = {
        {"config", required_argument, NULL, 'c'},
        {"data", required_argument, NULL, 'd'},
        {"listen", required_argument, NULL, 'l'},
        {"model", required_argument, NULL, 'm'},
        {"paused", no_argument, NULL, 'p'},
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
        else if (option == '?')
            return misuse(err, "unknown option",
                          optopt ? (char[]){'-', (char)optopt, 0} : argv[optind - 1]);
        else if (option == ':')
            return misuse(err, "a value must follow", argv[optind - 1]);
        else if (!*optarg)
            return misuse(err, "an empty value was given for", known[index].name);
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
    struct service *service = service_open(&options, &err);
    if (!service) {
        report(&err);
        return 1;
    }
    /* Not through stdout's buffer: nobody need be reading, and that is no failure at exit. */
    dprintf(fileno(stdout), "Reprise is listening on %s\n", service_url(service));
    /* Never into a log, where others could read it. */
    if (isatty(STDERR_FILENO)) {
        scoped_free char *link = service_sign_in_link(service);
        fprintf(stderr, "Sign in to the run browser, once: %s\n", link);
    }
    service_run(service);
    service_close(service);
    return 0;
}
