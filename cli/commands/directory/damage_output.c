#include "cli/commands/directory/damage_output.h"

#include "cli/terminal.h"

#include <inttypes.h>

void print_problem(const char *run, const char *problem)
{
    if (run)
        say(stderr, "%s: HURT: %s\n", run, problem);
    else
        say(stderr, "DAMAGE: %s\n", problem);
}

void print_damage_summary(const struct damage_report *report)
{
    say(stdout, "Runs: %" PRId64 ", files: %" PRId64 ". ", report->runs, report->files);
    if (report->problems)
        say(stdout, "Problems: %" PRId64 ", runs hurt: %" PRId64 ".\n", report->problems,
            report->hurt_runs);
    else
        say(stdout, "No damage was found.\n");
    if (report->too_new)
        say(stdout,
            "Runs that a newer Reprise wrote, of which only hashes and seals were checked: %" PRId64
            ".\n",
            report->too_new);
    if (report->absent_spares)
        say(stdout, "Missing files that no run needs, such as checkpoints: %" PRId64 ".\n",
            report->absent_spares);
}
