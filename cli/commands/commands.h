/* The subcommands. main.c lists them. */
#pragma once

#include "cli/args.h"

/* Scripts depend on these; docs/reference/api/cli.md lists them. */
enum exit_status {
    STATUS_OK = 0,
    STATUS_FAILED = 1,  /* The run failed or diverged, or a check failed. */
    STATUS_TROUBLE = 2, /* Bad usage, a refused request, or no server to be reached or started. */
    STATUS_CANCELLED = 3,
    STATUS_WAITING = 4,
    STATUS_INCONCLUSIVE = 5,
};

struct subcommand {
    const char *name;
    const char *summary;
    struct syntax syntax;
    /* Returns the exit status, or -1 with an error to be shown, which means STATUS_TROUBLE. */
    int (*act)(const struct args *args, struct error *err);
    /* In place of those two, for a command that reads its own arguments. argv[0] is its name. */
    int (*main)(int argc, char **argv);
};

extern const struct subcommand cancel_subcommand, decide_subcommand, doctor_subcommand,
    fork_subcommand, list_subcommand, replay_subcommand, run_subcommand, runtime_subcommand,
    show_subcommand;
extern const struct subcommand export_subcommand, import_subcommand, login_subcommand,
    verify_subcommand;
extern const struct subcommand backup_subcommand, delete_subcommand, restored_subcommand;
extern const struct subcommand check_subcommand, restore_subcommand;

extern const struct subcommand agent_subcommand, eval_subcommand, follow_up_subcommand;
extern const struct subcommand failures_subcommand, inbox_subcommand, retry_subcommand,
    rules_subcommand, schedule_subcommand, tool_subcommand;
extern const struct subcommand message_subcommand, signal_subcommand;
extern const struct subcommand key_subcommand, routes_subcommand, seccomp_profile_subcommand;
extern const struct subcommand mcp_subcommand;
extern const struct subcommand migrate_subcommand;

int serve_main(int argc, char **argv);
