#include "server/policy/identity.h"

#include "base/json/write.h"

#include <string.h>

static void digest(struct json target, struct json value, char out[IDENTITY_SIZE])
{
    scoped_buf struct buf canonical = {0};
    char whole[DIGEST_SIZE];
    struct error unused;

    json_canonical(&canonical, value, &unused);
    sha256_hex2(target.text, target.len, buf_str(&canonical), canonical.len, whole);
    memcpy(out, whole, IDENTITY_SIZE - 1);
}

struct identity identity_of(struct json target, struct json arguments, struct json bound,
                            struct json declared)
{
    struct identity identity = {0};

    digest(target, JSON_LITERAL("null"), identity.place);
    digest(target, arguments, identity.exact);
    digest(target, arguments, identity.content);
    digest(target, arguments, identity.shape);
    return identity;
}

char *identity_own_key(struct json target, struct json arguments)
{
    return NULL;
}

void identity_put_differences(struct buf *out, const char *key, struct json target,
                              struct json earlier, struct json now)
{
    json_put(out, key, JSON_LITERAL("{}"));
}
