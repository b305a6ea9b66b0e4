#include "server/egress/credentials.h"

#include "base/base64.h"
#include "base/crypto.h"
#include "base/io/endpoint.h"
#include "base/json/fields.h"
#include "base/json/scan.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/egress/masks.h"
#include "server/egress/scrubber.h"

#include <stdatomic.h>
#include <string.h>

#define MAX_GIVEN 16
#define MAX_KEPT 64
/* The item that holds the masks. No request or configuration can use this name. */
#define MASKS "(masks)"

struct credentials {
    atomic_int holders;
    struct scrubber scrubber;
    struct map pieces; /* By their masks. */
    size_t count;
    struct credential items[]; /* Those with a name first, and each part newest first. */
};

static const struct credential *find_item(const struct credentials *set, const char *name)
{
    for (size_t i = 0; set && i < set->count; i++)
        if (set->items[i].name && strcmp(set->items[i].name, name) == 0)
            return &set->items[i];
    return NULL;
}

static bool is_masks(const struct credential *item)
{
    return item->name && strcmp(item->name, MASKS) == 0;
}

static struct json masks_of(const struct credential *item)
{
    return item ? (struct json){item->value, strlen(item->value)} : (struct json){0};
}

static void add_item(struct credentials *set, const char *name, const struct credential *item)
{
    /* The sandbox may see what masks stand for, so no reply is scrubbed of it. */
    bool is_known = is_masks(item);

    json_each_member (key, piece, masks_of(name && is_masks(item) ? item : NULL)) {
        scoped_free char *mask = json_strdup(key);
        map_put(&set->pieces, mask, json_strdup(piece));
    }
    for (size_t i = 0; i < set->count; i++)
        is_known |= strcmp(set->items[i].value, item->value) == 0;
    if (!is_known && strlen(item->value) >= SCRUBBER_SHORTEST)
        scrubber_add(&set->scrubber, item->value, "[secret]");
    if (name || !is_known)
        set->items[set->count++] = (struct credential){xstrdup_or_null(name), xstrdup(item->value),
                                                       xstrdup(item->supplier ?: "")};
}

struct credentials *credentials_new(const struct credential *items, size_t count)
{
    if (!count)
        return NULL;
    struct credentials *set = xalloc(sizeof(*set) + count * sizeof(*items));

    set->holders = 1;
    for (size_t i = 0; i < count; i++)
        if (items[i].name && !find_item(set, items[i].name))
            add_item(set, items[i].name, &items[i]);
    for (size_t i = 0; i < count; i++)
        add_item(set, NULL, &items[i]);
    return set;
}

struct credentials *credentials_hold(const struct credentials *set)
{
    struct credentials *held = (struct credentials *)set;

    if (held)
        held->holders++;
    return held;
}

static void free_item(const struct credential *item)
{
    free((char *)item->name);
    free((char *)item->value);
    free((char *)item->supplier);
}

void credentials_free(struct credentials *set)
{
    if (!set || --set->holders > 0)
        return;
    for (size_t i = 0; i < set->count; i++)
        free_item(&set->items[i]);
    scrubber_free(&set->scrubber);
    map_free_with_values(&set->pieces);
    free(set);
}

void credentials_free_indirect(struct credentials **set)
{
    credentials_free(*set);
}

/* Frees the items. */
static struct credentials *take_items(struct credential *items, size_t count)
{
    struct credentials *set = credentials_new(items, count);

    for (size_t i = 0; i < count; i++)
        free_item(&items[i]);
    free(items);
    return set;
}

void credentials_strip(struct buf *rest, struct json body)
{
    scoped_buf struct buf others = {0};

    if (json_get(body, "credentials").text) {
        json_put_except(&others, NULL, body, FIELDS("credentials"));
        body = json_of(&others);
    }
    json_minify(rest, body);
}

static int check_given(struct json given, struct error *err)
{
    scoped_map struct map seen = {0};

    if (json_count(given) > MAX_GIVEN)
        return error_field(err, "invalid_field", "", "credentials", "has more than %d", MAX_GIVEN);
    json_each_member (key, item, given) {
        scoped_free char *name = json_strdup(key), *value = json_strdup(item);
        /* Not named, since it may be a token in the wrong place. */
        if (!is_credential_name(name))
            return error_field(err, "invalid_field", "", "credentials", CREDENTIAL_NAME_RULE);
        if (map_count_up(&seen, name) > 1)
            return error_field(err, "duplicate_field", "credentials", name, "is given twice");
        if (!value || !scrubber_takes(value))
            return error_field(err, "invalid_field", "credentials", name, SCRUBBER_RULE);
    }
    return 0;
}

int credentials_read(struct json body, const char *supplier, struct credentials **given,
                     struct error *err)
{
    struct credential *items = NULL;
    struct json member = {0};
    size_t count = 0;

    if (field_get(body, "", "credentials", JSON_OBJECT, &member, err) < 0 ||
        check_given(member, err) < 0)
        return -1;
    json_each_member (name, value, member)
        *array_push(items, count) =
            (struct credential){json_strdup(name), json_strdup(value), xstrdup(supplier)};
    *given = take_items(items, count);
    return 0;
}

struct credentials *credentials_join(const struct credentials *first,
                                     const struct credentials *second)
{
    if (!first || !second)
        return credentials_hold(first ?: second);
    scoped_free struct credential *items = xalloc((first->count + second->count) * sizeof(*items));

    memcpy(items, first->items, first->count * sizeof(*items));
    memcpy(items + first->count, second->items, second->count * sizeof(*items));
    return credentials_new(items, first->count + second->count);
}

struct credentials *credentials_renew(const struct credentials *given,
                                      const struct credentials *earlier)
{
    scoped_credentials struct credentials *all = credentials_join(given, earlier);

    return all && all->count > MAX_KEPT ? credentials_new(all->items, MAX_KEPT)
                                        : credentials_hold(all);
}

struct credentials *credentials_inherit(const struct credentials *source, const char *key)
{
    if (!source)
        return NULL;
    scoped_free struct credential *items =
        (struct credential *)xmemdup(source->items, source->count * sizeof(*items));

    for (size_t i = 0; i < source->count; i++)
        if (!key || strcmp(items[i].supplier, key) != 0)
            items[i] = (struct credential){NULL, is_masks(&items[i]) ? "" : items[i].value,
                                           items[i].supplier};
    return credentials_new(items, source->count);
}

bool credentials_are_anothers(const struct credentials *set, const char *key)
{
    for (size_t i = 0; set && i < set->count; i++)
        if (set->items[i].name && strcmp(set->items[i].supplier, key) != 0)
            return true;
    return false;
}

const char *credentials_value(const struct credentials *set, const char *name)
{
    const struct credential *item = find_item(set, name);

    return item && *item->value ? item->value : NULL;
}

const char *credentials_lend(const struct credentials *set, const char *name,
                             struct credential_use *use)
{
    const char *value = credentials_value(set, name);

    credential_names_add(value ? &use->sent : &use->missing, name);
    return value;
}

bool credentials_add_headers(const struct credentials *set, const struct endpoint *service,
                             struct endpoint *request, struct credential_use *use)
{
    for (size_t i = 0; i < service->credential_count; i++) {
        const struct credential_header *header = &service->credentials[i];
        const char *value = credentials_lend(set, header->credential, use);
        scoped_free char *whole = value ? xprintf("%s%s", header->prefix, value) : NULL;
        if (whole)
            endpoint_set_header(request, header->name, whole);
    }
    return !*use->missing.text;
}

void credential_use_judge(const struct credential_use *use, struct tool_outcome *outcome)
{
    if (*use->missing.text) {
        *outcome =
            (struct tool_outcome){TOOL_FAILED, .write = WRITE_REFUSED, .credentials = use->missing};
        error_set(&outcome->error, ERR_UNAUTHORIZED, "credential_missing",
                  "The run lacks the credential %s", use->missing.text);
    } else if (outcome->http_status == 401) {
        outcome->credentials = use->sent;
    }
}

void credentials_scrub(const struct credentials *set, struct buf *text)
{
    if (set)
        scrubber_apply(&set->scrubber, text);
}

void credentials_scrub_reply(const struct credentials *set, struct buf *reply)
{
    scoped_buf struct buf text = {0};
    struct buf clean = {0};
    struct json value, token = {0};
    const char *copied = buf_str(reply);

    if (!set || json_parse(copied, reply->len, &value, IGNORE_ERROR) < 0) {
        credentials_scrub(set, reply);
        return;
    }
    while (json_next_scalar(value, &token)) {
        buf_truncate(&text, 0);
        if (json_type(token) == JSON_NUMBER)
            buf_add(&text, token.text, token.len);
        json_decode(token, &text);
        if (!scrubber_apply(&set->scrubber, &text))
            continue;
        scoped_buf struct buf string = {0};
        json_put_buf(&string, NULL, &text);
        buf_add(&clean, copied, (size_t)(token.text - copied));
        buf_add(&clean, string.data, string.len);
        copied = token.text + token.len;
    }
    if (!clean.len)
        return;
    buf_add(&clean, copied, reply->len - (size_t)(copied - reply->data));
    buf_free(reply);
    *reply = clean;
}

struct json credentials_masks(const struct credentials *set)
{
    return masks_of(find_item(set, MASKS));
}

int credentials_add_masks(struct credentials **given, const struct credentials *held,
                          struct json masks, const char *supplier, struct error *err)
{
    const struct credential *earlier = find_item(held, MASKS);
    scoped_buf struct buf all = {0};
    bool has_new = false;

    if (earlier && strcmp(earlier->supplier, supplier) != 0)
        return error_set(err, ERR_FORBIDDEN, "forbidden",
                         "this sandbox has envs that the key \"%s\" gave, so only that key may "
                         "give it code",
                         earlier->supplier);
    json_open(&all, NULL, '{');
    json_put_members(&all, masks_of(earlier), NULL);
    json_each_member (key, piece, masks) {
        scoped_free char *mask = json_strdup(key);
        if (earlier && map_get(&held->pieces, mask))
            continue;
        json_put(&all, mask, piece);
        has_new = true;
    }
    json_close(&all, '}');
    if (all.len > MASKS_MAX_KIB * KIB)
        return error_set(err, ERR_TOO_LARGE, "too_large",
                         "the distinct values of a sandbox's envs may take %d KiB in all",
                         MASKS_MAX_KIB);
    if (!has_new)
        return 0;
    scoped_credentials struct credentials *others = *given;
    scoped_credentials struct credentials *added =
        credentials_new(&(struct credential){MASKS, all.data, supplier}, 1);
    *given = credentials_join(added, others);
    return 0;
}

void credentials_unmask(const struct credentials *set, struct buf *text)
{
    if (find_item(set, MASKS))
        masks_remove(&set->pieces, text);
}

void credentials_encrypt(const struct credentials *set, const char *key, const char *owner,
                         struct buf *out)
{
    scoped_buf struct buf plain = {0}, bytes = {0};

    json_open(&plain, NULL, '[');
    for (size_t i = 0; set && i < set->count; i++) {
        json_open(&plain, NULL, '{');
        json_put_str(&plain, "name", set->items[i].name);
        json_put_str(&plain, "value", set->items[i].value);
        json_put_str(&plain, "supplier", set->items[i].supplier);
        json_close(&plain, '}');
    }
    json_close(&plain, ']');
    aead_encrypt(key, owner, &plain, &bytes);
    base64_encode(out, bytes.data, bytes.len);
}

struct credentials *credentials_decrypt(const struct buf *text, const char *key, const char *owner)
{
    scoped_buf struct buf plain = {0}, bytes = {0};
    struct credential *items = NULL;
    size_t count = 0;

    if (!base64_decode(&bytes, buf_str(text), text->len) ||
        !aead_decrypt(key, owner, &bytes, &plain))
        return NULL;
    json_each (item, json_of(&plain))
        *array_push(items, count) = (struct credential){json_strdup(json_get(item, "name")),
                                                        json_strdup(json_get(item, "value")),
                                                        json_strdup(json_get(item, "supplier"))};
    return take_items(items, count);
}
