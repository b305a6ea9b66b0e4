/* Calls of `callback_url`. A URL follows from the run's seed, so that a fork or a retry is given
 * the one that a service already has, and its write is the same write. */
#include "server/machine/internal.h"

#include "base/mem.h"
#include "server/policy/callback_token.h"

#include <string.h>

static char *make_token(const struct record *record, const char *name, bool keep_equal)
{
    /* So a late answer to one turn is not taken for the next turn's. */
    scoped_free char *salt = json_strdup(json_get(record->created, "salt"));
    scoped_free char *purpose = xprintf("callback\n%s\n%d\n%s\n", salt ?: "", keep_equal, name);
    char digits[DIGEST_SIZE];

    sha256_hex2(purpose, strlen(purpose), record->seed.text, record->seed.len, digits);
    return xprintf(CALLBACK_PREFIX "%.*s", CALLBACK_DIGITS, digits);
}

void callbacks_answer(struct machine *machine, struct open_call *open)
{
    const struct record *record = machine->record;
    const char *base = machine->parts.catalog->public_url;
    scoped_free char *name = json_strdup(json_get(open->call->arguments, "name"));
    bool keep_equal = json_true(json_get(open->call->arguments, "keep_equal"));
    scoped_buf struct buf result = {0};
    char digest[DIGEST_SIZE];

    if (!base || !name) {
        effects_conclude(machine, open, CALL_DENIED, "tool_unavailable",
                         "callback_url() needs a name, and a public_url in the configuration");
        return;
    }
    scoped_free char *token = make_token(record, name, keep_equal);
    sha256_hex(token, strlen(token), digest);
    if (!record->trial.text && !map_get(&record->callbacks, digest) &&
        !EMIT(machine, EVENT_CALLBACK_OPENED, .digest.str = digest, .name.str = name,
              .keep_equal = keep_equal))
        return;
    scoped_free char *url = xprintf("%s" CALLBACK_PATH "%s", base, token);
    json_put_str(&result, NULL, url);
    effects_finish(
        machine, open,
        (struct EVENT_CALL_FINISHED_fields){.status.str = "succeeded", .result = json_of(&result)});
}
