/* The routes of docs/operations/access.md. */
#include "api/handlers.h"

#include "api/reply.h"
#include "base/clock.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/log.h"
#include "server/http/admission.h"
#include "server/request/projects.h"
#include "server/views/page.h"
#include "storage/store.h"
#include "storage/tables/keys.h"

#include <stdio.h>
#include <string.h>

#define PREFIX "rpk_"

struct change {
    struct api *api;
    struct request *request;
    struct key_row row;
    char secret[sizeof(PREFIX) + DIGEST_SIZE]; /* Of a new key. */
};

static void put_key(struct buf *out, const struct key_row *row, const char *secret)
{
    json_open(out, NULL, '{');
    json_put_str(out, "name", row->name);
    json_put_str(out, "project", row->project);
    json_open(out, "scopes", '[');
    for (unsigned bit = 0; key_scope_names[bit]; bit++)
        if (row->scopes & 1U << bit)
            json_put_str(out, NULL, key_scope_names[bit]);
    json_close(out, ']');
    json_put_str(out, "author", row->author);
    json_put_time(out, "created_at", row->at);
    json_put_str(out, "revoked_by", row->revoked_at ? row->revoked_by : NULL);
    json_put_time(out, "revoked_at", row->revoked_at);
    if (secret)
        json_put_str(out, "key", secret);
    json_close(out, '}');
}

static int store_change(struct db *db, void *arg, struct error *err)
{
    struct change *change = arg;

    return *change->secret ? keys_add(db, &change->row, err) : keys_revoke(db, &change->row, err);
}

static void on_changed(void *arg, const struct error *err)
{
    scoped_free struct change *change = arg;
    bool is_new = *change->secret;
    struct buf body = {0};

    if (err) {
        request_fail(change->request, err);
        return;
    }
    auth_note_key(change->api->auth, &change->row);
    log_info(NULL, "%s %s the key %s of the project %s", change->request->caller.name,
             is_new ? "made" : "revoked", change->row.name, change->row.project);
    put_key(&body, &change->row, is_new ? change->secret : NULL);
    /* First, so that a key that revokes itself hears that it has. */
    request_reply_json(change->request, is_new ? 201 : 200, &body);
    if (!is_new)
        admission_revoke(change->api->auth->admission, change->row.digest);
}

static int start_change(struct change *given)
{
    struct change *change = xalloc(sizeof(*change));

    *change = *given;
    memcpy(change->row.project, change->request->caller.project, NAME_SIZE);
    /* Revoking cannot wait for room on the disk. */
    (*change->secret ? store_write : store_write_urgent)(change->api->store, store_change,
                                                         on_changed, change);
    return 0;
}

static int read_scopes(struct json body, unsigned *scopes, struct error *err)
{
    struct json names = {0};

    if (field_require(body, "", "scopes", err) < 0 ||
        field_get(body, "", "scopes", JSON_ARRAY, &names, err) < 0)
        return -1;
    json_each (name, names) {
        int bit = choice_index(name, key_scope_names);
        *scopes = bit < 0 ? 0 : *scopes | 1U << (unsigned)bit;
        if (bit < 0)
            break;
    }
    return *scopes ? 0
                   : error_field(err, "invalid_field", "", "scopes",
                                 "expected one or more of: read, run, review, admin, metrics");
}

static int read_name(struct json body, char out[NAME_SIZE], struct error *err)
{
    scoped_free char *name = NULL;

    if (field_require(body, "", "name", err) < 0 || field_str(body, "", "name", &name, err) < 0)
        return -1;
    if (!is_plain_name(name))
        return error_field(err, "invalid_field", "", "name", PLAIN_NAME_RULE);
    /* A run is the author of its sub-agent's cancellation. */
    if (strcmp(name, ADMIN_NAME) == 0 || id_valid("run", name))
        return error_field(err, "invalid_field", "", "name", "%s is reserved", name);
    snprintf(out, NAME_SIZE, "%s", name);
    return 0;
}

int keys_create(struct request *request, void *context, struct error *err)
{
    struct change change = {context, request, .row.at = clock_unix_ms()};
    scoped_free char *project = NULL;
    char random[DIGEST_SIZE];
    struct json body;

    if (request_json(request, &body, err) < 0 ||
        fields_check(body, "", FIELDS("name", "project", "scopes"), err) < 0 ||
        read_name(body, change.row.name, err) < 0 ||
        read_scopes(body, &change.row.scopes, err) < 0 ||
        field_str(body, "", "project", &project, err) < 0 ||
        auth_enter_project(change.api->auth, &request->caller, project, err) < 0)
        return -1;
    if (change.row.scopes & SCOPE_METRICS && !caller_may(&request->caller, SCOPE_SERVER))
        return error_set(err, ERR_FORBIDDEN, "forbidden",
                         "metrics span projects, so only the server's administrator grants them");
    random_hex(random);
    snprintf(change.secret, sizeof(change.secret), PREFIX "%s", random);
    sha256_hex(change.secret, strlen(change.secret), change.row.digest);
    memcpy(change.row.author, request->caller.name, NAME_SIZE);
    return start_change(&change);
}

int keys_delete(struct request *request, void *context, struct error *err)
{
    struct change change = {context, request, .row.revoked_at = clock_unix_ms()};

    snprintf(change.row.name, NAME_SIZE, "%s", query_get(&request->segments, "name"));
    if (!is_plain_name(change.row.name))
        return error_set(err, ERR_NOT_FOUND, "not_found", "no key has such a name");
    memcpy(change.row.revoked_by, request->caller.name, NAME_SIZE);
    return start_change(&change);
}

static int list_key(void *arg, const struct key_row *row)
{
    struct list_page *page = arg;

    if (!page_takes(page, PAGE_BYTES))
        return 1;
    snprintf(page->last, sizeof(page->last), "%.*s", ID_SIZE - 1, row->name);
    put_key(page->out, row, NULL);
    return 0;
}

static int view_keys(struct db *db, const struct view_query *query, struct buf *out,
                     struct error *err)
{
    struct list_page page = page_begin(out, query, 100);

    return keys_list(db, query->project, query->cursor, list_key, &page, err) < 0 ? -1
                                                                                  : page_end(&page);
}

int keys_index(struct request *request, void *api, struct error *err)
{
    return list_reply(api, request, view_keys, err);
}
