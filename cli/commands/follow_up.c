#include "base/mem.h"
#include "cli/client/attach.h"
#include "cli/client/follow.h"
#include "cli/client/input.h"
#include "cli/commands/commands.h"

static int follow_up(const struct args *args, struct error *err)
{
    const char *id = run_operand(args, err);
    scoped_response struct response earlier = {0};
    scoped_buf struct buf body = {0};

    json_open(&body, NULL, '{');
    if (!id || put_task(&body, args->operands[1], args, err) < 0 ||
        put_variables(&body, args, err) < 0 || put_credentials(&body, args, err) < 0 ||
        put_queueing(&body, args, err) < 0)
        return -1;
    scoped_client struct client *client = follow_open_client(args, err);
    if (!client || put_agent(&body, args, client_model(client), err) < 0 ||
        client_get(client, &earlier, err, "/v1/runs/%s", id) < 0 ||
        put_inputs(&body, client, args, err) < 0)
        return -1;
    json_close(&body, '}');
    scoped_free char *path = xprintf("/v1/runs/%s/follow_up", id);
    return follow_run(client, args, path, json_of(&body),
                      json_int(json_get(earlier.json, "step_count"), 0) + 1, err);
}

const struct subcommand follow_up_subcommand = {
    .name = "follow-up",
    .summary = "Give a new task to a run that has ended",
    .syntax = {"RUN TASK", 2, 2},
    .syntax.about =
        "Starts a run that has the earlier one's conversation and variables, and follows\n"
        "it as `reprise run` does.",
    .syntax.groups = {task_flags, attach_flags, credential_flags, queue_flags, base_agent_flags,
                      agent_flags, policy_flags, client_flags},
    .act = follow_up,
};
