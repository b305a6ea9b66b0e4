#include "cli/commands/sending/send.h"

#include "base/crypto.h"
#include "base/mem.h"
#include "cli/client/follow.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

const struct flag send_flags[] = {
    {"idempotency-key", "KEY", "A second command with this key sends nothing more"},
    {"follow", NULL, "Then follow the run, as `reprise run` does"},
    {"model", "NAME", "The provider's model, for a temporary server"},
    {0},
};

int send_to_run(const struct args *args, const char *list, struct json body, struct error *err)
{
    const char *id = run_operand(args, err);
    bool follows = args_value(args, "follow") != NULL;
    scoped_client struct client *client =
        id ? client_open(args, follows ? CLIENT_RUNS_CODE : CLIENT_BRIEF, err) : NULL;
    scoped_response struct response run = {0};
    char key[DIGEST_SIZE];

    if (!client || (follows && client_get(client, &run, err, "/v1/runs/%s", id) < 0))
        return -1;
    scoped_free char *path = xprintf("/v1/runs/%s/%s", id, list);
    random_hex(key);
    client_set_idempotency_key(client, args_value(args, "idempotency-key") ?: key);
    if (follows)
        return follow_run(client, args, path, body,
                          json_int(json_get(run.json, "step_count"), 0) ?: 1, err);
    if (client_post(client, body, &run, err, "%s", path) < 0)
        return -1;
    if (args_value(args, "json"))
        say_json(stdout, run.json);
    else
        say(stdout, "Sent to %s\n", id);
    return STATUS_OK;
}
