/* Finds secrets in a reply to a request that hostile code wrote, so in more spellings than
 * base/io/secrets.h knows. One pass over the text, however many secrets there are. */
#pragma once

#include "base/buf.h"

#include <stdbool.h>

/* A shorter value would turn up in ordinary text. */
#define SCRUBBER_SHORTEST 8

/* Whether a value will do for a secret or a credential, and the rule in words. */
bool scrubber_takes(const char *value);
#define SCRUBBER_RULE "expected 8 to 8192 printable ASCII characters"

/* `{0}` has no secrets. */
struct scrubber {
    struct needle *by_first_byte[256];
    bool openings[1 << 16]; /* By a hash of the first bytes, to pass over plain text quickly. */
    bool used;
};

/* `value` is then replaced by `stand_in`, in either case of letters, and with any of its bytes
 * percent-encoded or escaped as in JSON or HTML. So are its Base64 and hexadecimal forms. */
void scrubber_add(struct scrubber *scrubber, const char *value, const char *stand_in);
/* Returns whether there was one. Takes time in proportion to the text: if that holds too many near
 * misses, all the rest of it becomes "[secret]". */
bool scrubber_apply(const struct scrubber *scrubber, struct buf *text);
void scrubber_free(struct scrubber *scrubber);
