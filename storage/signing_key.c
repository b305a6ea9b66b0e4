#include "storage/signing_key.h"

#include "base/file.h"
#include "base/mem.h"

struct seal_key *signing_key_open(const char *directory, struct error *err)
{
    scoped_free char *path = xprintf("%s/signing.key", directory);
    scoped_buf struct buf pem = {0};

    if (file_read(path, 16 * KIB, &pem, err) < 0 &&
        (err->kind != ERR_NOT_FOUND || seal_key_generate(&pem, err) < 0 ||
         file_publish(path, pem.data, pem.len, err) < 0))
        return NULL;
    struct seal_key *key = seal_key_parse(&pem);
    if (!key)
        error_set(err, ERR_INTERNAL, "system_error",
                  "%s is not an Ed25519 private key in PEM; restore it from a backup", path);
    return key;
}
