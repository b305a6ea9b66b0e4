#include "server/service/internal.h"

#include "base/log.h"
#include "server/journal/seal.h"
#include "storage/credentials/key.h"
#include "storage/directory/admin_key.h"
#include "storage/directory/signing_key.h"
#include "storage/shared_keys.h"
#include "storage/store.h"

#include <string.h>

static int adopt_key(struct db *db, void *store, struct error *err)
{
    return admin_key_adopt(db, store_directory(store), err);
}

struct joining {
    const struct key_secrets *secrets;
    const char *credential_key;
    struct shared_keys *keys;
};

static int join_keys(struct db *db, void *arg, struct error *err)
{
    const struct joining *joining = arg;

    return shared_keys_join(db, joining->secrets, joining->credential_key, joining->keys, err);
}

int service_load_shared_keys(struct service *service, struct error *err)
{
    struct store *store = service->parts.store;
    scoped_key_secrets struct key_secrets secrets = {0};
    scoped_shared_keys struct shared_keys keys = {0};
    struct joining joining = {&secrets, service->config.credential_key, &keys};

    if (config_key_secrets(store_directory(store), &secrets, err) < 0 ||
        store_write_at_start(store, join_keys, &joining, err) < 0)
        return -1;
    if (key_secrets_weakness(&secrets))
        log_warn(NULL, "%s", key_secrets_weakness(&secrets));
    auth_init(&service->auth, secrets.admin_key);
    if (secrets.previous_admin_key)
        sha256_hex(secrets.previous_admin_key, strlen(secrets.previous_admin_key),
                   service->auth.previous_admin_digest);
    service->key = seal_key_parse(&keys.signing);
    service->credential_key =
        credential_key_open(store_directory(store), buf_str(&keys.credentials), err);
    return service->credential_key ? 0 : -1;
}

int service_load_own_keys(struct service *service, struct error *err)
{
    struct store *store = service->parts.store;
    const char *directory = store_directory(store);
    scoped_free char *key = config_admin_key(directory, err);

    if (!key && err->kind == ERR_NOT_FOUND && admin_key_create(directory, err) == 0) {
        service->new_key_path = config_admin_key_path(directory);
        key = config_admin_key(directory, err);
    }
    if (!key)
        return -1;
    auth_init(&service->auth, key);
    if (store_write_at_start(store, adopt_key, store, err) < 0)
        return -1;
    service->key = signing_key_open(directory, err);
    if (service->key)
        service->credential_key =
            credential_key_open(directory, service->config.credential_key, err);
    return service->credential_key ? 0 : -1;
}
