/* Picks the subcommand. */
#include "base/mem.h"
#include "base/text.h"
#include "cli/commands.h"

#include <stdio.h>
#include <string.h>

static const struct command {
    const char *name;
    int (*main)(int argc, char **argv);
    const char *summary;
} commands[] = {
    {"serve", serve_main, "Start the server"},
};

static void print_usage(FILE *out)
{
    fputs("Usage: reprise COMMAND [OPTIONS]\n\n"
          "Runs code-writing agents in a sandbox, and keeps every step.\n\nCommands:\n",
          out);
    for (size_t i = 0; i < countof(commands); i++)
        fprintf(out, "  %-8s %s\n", commands[i].name, commands[i].summary);
    fputs("\n`reprise COMMAND --help` describes one; `reprise --version` prints the version.\n",
          out);
}

static int dispatch(const char *name, int argc, char **argv)
{
    for (size_t i = 0; i < countof(commands); i++) {
        if (strcmp(name, commands[i].name) == 0)
            return commands[i].main(argc, argv);
    }
    scoped_buf struct buf shown = {0};
    text_visible(&shown, name, strlen(name));
    fprintf(stderr, "reprise: unknown command '%s'; see `reprise --help`\n", buf_str(&shown));
    return STATUS_TROUBLE;
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        print_usage(stderr);
        return STATUS_TROUBLE;
    }
    if (strcmp(argv[1], "--version") == 0) {
        puts("reprise " REPRISE_VERSION);
        return STATUS_OK;
    }
    if (strcmp(argv[1], "help") == 0 && argc > 2)
        return dispatch(argv[2], 2, (char *[]){argv[2], "--help", NULL});
    if (strcmp(argv[1], "help") == 0 || strcmp(argv[1], "--help") == 0 ||
        strcmp(argv[1], "-h") == 0) {
        print_usage(stdout);
        return STATUS_OK;
    }
    return dispatch(argv[1], argc - 1, argv + 1);
}
