/*
 * The subcommands. Each takes the arguments from its own name on (argv[0] is "serve"), answers
 * --help itself, and returns the process's exit status.
 */
#pragma once

/* Scripts depend on these; docs/cli.md lists them. */
enum exit_status {
    STATUS_OK = 0,
    STATUS_FAILED = 1,  /* The run failed or diverged, or the server refused to act. */
    STATUS_TROUBLE = 2, /* Bad usage, or no server could be reached or started. */
    STATUS_CANCELLED = 3,
    STATUS_WAITING = 4,
    STATUS_INCONCLUSIVE = 5,
};

int serve_main(int argc, char **argv);
