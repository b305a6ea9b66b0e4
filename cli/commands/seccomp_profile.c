#include "cli/commands/commands.h"
#include "cli/terminal.h"
#include "server/sandbox/seccomp_filter.h"

static int print_profile(const struct args *args, struct error *err)
{
    scoped_buf struct buf profile = {0};

    filter_write_pod_profile(&profile);
    say_json(stdout, json_of(&profile));
    return STATUS_OK;
}

const struct subcommand seccomp_profile_subcommand = {
    .name = "seccomp-profile",
    .summary = "Print the seccomp profile of workers' pods",
    .syntax.about = "Prints the profile that each Kubernetes node needs as\n"
                    "/var/lib/kubelet/seccomp/reprise/worker.json.",
    .act = print_profile,
};
