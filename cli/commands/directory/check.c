/* reprise check: all that is wrong with a data directory, and mending its files. */
#include "server/archive/check.h"
#include "base/mem.h"
#include "cli/client/client.h"
#include "cli/commands/commands.h"
#include "cli/commands/directory/damage_output.h"
#include "cli/terminal.h"
#include "server/config.h"

#include <inttypes.h>

static const struct flag flags[] = {
    {"data", "DIR", "The data directory or backup to check; by default, as for serve"},
    {"mend", "BACKUP", "Replace missing and damaged files with this backup's"},
    {"accept-loss", NULL, "Let the server start though all the stored files are gone"},
    {0},
};

/* Gives the order what opens the keys, if that is at hand. */
static int aim_at_database(struct check_order *order, struct key_secrets *secrets,
                           struct error *err)
{
    if (order->accepts_loss)
        return usage_error(err, "--accept-loss is for a data directory. With REPRISE_DATABASE_URL, "
                                "servers start whichever files are gone");
    if (config_key_secrets(order->directory, secrets, err) == 0)
        order->secrets = secrets;
    else if (err->kind != ERR_NOT_FOUND)
        return -1;
    say(stdout, "Checking the database of REPRISE_DATABASE_URL.\n");
    if (!order->secrets)
        say(stdout, "REPRISE_API_KEY is not set, so seals are checked only against the public key "
                    "that the database itself records.\n");
    return 0;
}

static int check(const struct args *args, struct error *err)
{
    scoped_free char *directory = data_directory(args, err);
    scoped_damage_report struct damage_report report = {print_problem};
    scoped_key_secrets struct key_secrets secrets = {0};
    struct check_order order = {directory, args_value(args, "mend"),
                                args_value(args, "accept-loss"), config_database_url()};

    if (!directory || (order.url && aim_at_database(&order, &secrets, err) < 0))
        return -1;
    int64_t mended = check_directory(&order, &report, err);
    if (mended < 0)
        return -1;
    if (order.mend_from)
        say(stdout, "Files mended: %" PRId64 ".\n", mended);
    print_damage_summary(&report);
    return report.problems ? STATUS_FAILED : STATUS_OK;
}

const struct subcommand check_subcommand = {
    .name = "check",
    .summary = "Check a whole data directory, and mend its files from a backup",
    .syntax = {"", 0, 0},
    .syntax.about =
        "Checks the database, every run, every file and the keys at one moment, and names\n"
        "each run that is hurt. It needs no server, and one may be running.\n"
        "With REPRISE_DATABASE_URL, it checks that database instead.\n\n"
        "Exit status: 0 no damage is left, 1 some is, 2 could not be checked.",
    .syntax.groups = {flags},
    .act = check,
};
