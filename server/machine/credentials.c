/* A machine never sees a credential. It learns that a call needs one from the call's outcome. */
#include "server/machine/internal.h"

#include "base/mem.h"

#include <string.h>

bool credentials_hold_back(struct machine *machine, struct open_call *open,
                           const struct tool_outcome *reply)
{
    const struct call *call = open->call;

    /* The refusal of a resend says nothing of the first send, so that doubt goes to a person. */
    if (!*reply->credentials.text || call->resent || call->resending ||
        machine->record->stopping.text)
        return false;
    if (call->write)
        EMIT(machine, EVENT_WRITE_RESOLVED, .step = call->step->number, .call = call->number,
             .effect_id.str = call->effect_id, .outcome.str = "refused", .for_credential = true,
             .error = {reply->http_status ? "credential_rejected" : "credential_missing",
                       reply->http_status ? "the service answered HTTP 401" : "it was not sent"});
    if (!reply->renewed)
        open->lacks = reply->credentials;
    open->was_rejected = reply->http_status != 0;
    return true;
}

void credentials_wait(struct machine *machine, struct open_call *open)
{
    struct credential_names lacks = open->lacks;
    scoped_free char *message =
        xprintf(open->was_rejected ? "The service rejected the credential %s with HTTP 401."
                                   : "The call needs the credential %s, which the run lacks.",
                lacks.text);
    scoped_buf struct buf names = {0};

    if (machine->record->trial.text) {
        effects_conclude(machine, open, CALL_REJECTED, "credential_missing", message);
        return;
    }
    json_open(&names, NULL, '[');
    for (char *rest = lacks.text; rest;)
        json_put_str(&names, NULL, strsep(&rest, " "));
    json_close(&names, ']');
    decisions_wait_with(machine, open->call,
                        (struct EVENT_RUN_WAITING_fields){.reason.str = "credential",
                                                          .message.str = message,
                                                          .credentials = json_of(&names)});
}

void credentials_forget_lacks(struct machine *machine)
{
    struct open_call *open;

    TAILQ_FOREACH (open, &machine->open_calls, link)
        open->lacks = (struct credential_names){0};
}
