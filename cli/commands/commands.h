/* The subcommands. main.c lists them. */
#pragma once

#include "cli/args.h"

/* Scripts depend on these; docs/cli.md lists them. */
enum exit_status {
    STATUS_OK = 0,
    STATUS_FAILED = 1,  /* The run failed or diverged, or a check failed. */
    STATUS_TROUBLE = 2, /* Bad usage, a refused request, or no server to be reached or started. */
    STATUS_CANCELLED = 3,
    STATUS_WAITING = 4,
    STATUS_INCONCLUSIVE = 5,
};

struct command {
    const char *name;
    const char *summary;
    struct syntax syntax;
    /* Returns the exit status, or -1 with an error to be shown, which means STATUS_TROUBLE. */
    int (*act)(const struct args *args, struct error *err);
    /* In place of those two, for a command that reads its own arguments. argv[0] is its name. */
    int (*main)(int argc, char **argv);
};

extern const struct command cancel_command, decide_command, doctor_command, fork_command,
    list_command, replay_command, run_command, runtime_command, show_command;
extern const struct command export_command, import_command, login_command, verify_command;
extern const struct command backup_command, delete_command;

extern const struct command agent_command, eval_command, follow_up_command;
extern const struct command tool_command;
extern const struct command key_command, routes_command, seccomp_profile_command;

int serve_main(int argc, char **argv);
