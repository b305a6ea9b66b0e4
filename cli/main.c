/* Picks the subcommand. */
#include "base/mem.h"
#include "cli/commands/artifacts.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

#include <string.h>

static const struct subcommand serve_subcommand = {"serve", "Start the server", .main = serve_main};

static const struct subcommand *const commands[] = {
    &serve_subcommand,
    &run_subcommand,
    &list_subcommand,
    &show_subcommand,
    &cancel_subcommand,
    &replay_subcommand,
    &fork_subcommand,
    &follow_up_subcommand,
    &failures_subcommand,
    &retry_subcommand,
    &inbox_subcommand,
    &decide_subcommand,
    &signal_subcommand,
    &message_subcommand,
    &agent_subcommand,
    &schedule_subcommand,
    &eval_subcommand,
    &artifacts_subcommand,
    &download_subcommand,
    &promote_subcommand,
    &verify_subcommand,
    &export_subcommand,
    &import_subcommand,
    &runtime_subcommand,
    &login_subcommand,
    &doctor_subcommand,
    &check_subcommand,
    &backup_subcommand,
    &restore_subcommand,
    &restored_subcommand,
    &migrate_subcommand,
    &delete_subcommand,
    &tool_subcommand,
    &key_subcommand,
    &routes_subcommand,
    &rules_subcommand,
    &seccomp_profile_subcommand,
    &mcp_subcommand,
};

static void print_usage(FILE *out)
{
    fputs("Usage: reprise COMMAND [OPTIONS]\n\n"
          "Runs code-writing agents in a sandbox, and keeps every step.\n\nCommands:\n",
          out);
    for (size_t i = 0; i < countof(commands); i++)
        fprintf(out, "  %-15s %s\n", commands[i]->name, commands[i]->summary);
    fputs("\n`reprise COMMAND --help` describes one; `reprise --version` prints the version.\n"
          "REPRISE_URL and REPRISE_API_KEY choose a server other than the local one.\n",
          out);
}

static int perform(const struct subcommand *command, int argc, char **argv)
{
    scoped_args struct args args = {0};
    struct error err;
    int status = args_parse(&command->syntax, argc, argv, &args, &err);

    if (status == 0 && args.help)
        args_print_help(command->name, &command->syntax);
    else if (status == 0)
        status = command->act(&args, &err);
    if (status >= 0 && (fflush(stdout) != 0 || ferror(stdout)))
        status = error_errno(&err, "cannot write to standard output");
    if (status >= 0)
        return status;
    say(stderr, "reprise: %s\n", err.message);
    if (strcmp(err.code, "usage") == 0)
        say(stderr, "See `reprise %s --help`.\n", command->name);
    return STATUS_TROUBLE;
}

static int dispatch(int argc, char **argv)
{
    for (size_t i = 0; i < countof(commands); i++) {
        const struct subcommand *command = commands[i];
        if (strcmp(argv[0], command->name) == 0)
            return command->main ? command->main(argc, argv) : perform(command, argc, argv);
    }
    say(stderr, "reprise: unknown command '%s'\nSee `reprise --help`.\n", argv[0]);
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
    bool help = strcmp(argv[1], "help") == 0;
    if (help && argc > 2)
        return dispatch(2, (char *[]){argv[2], "--help", NULL});
    if (help || strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0) {
        print_usage(stdout);
        return STATUS_OK;
    }
    return dispatch(argc - 1, argv + 1);
}
