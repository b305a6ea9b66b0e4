#include "server/policy/identity.h"

#include "base/json/scan.h"
#include "base/mem.h"
#include "server/policy/plain_request.h"

#include <stdio.h>
#include <string.h>

/* These say whose account a request acts on, or which operation it is, as bound arguments and a
 * tool's name do. So they belong to a declared identity. */
static const char *const selecting_headers[] = {"stripe-account",
                                                "stripe-context",
                                                "openai-organization",
                                                "openai-project",
                                                "x-amz-target",
                                                "soapaction",
                                                NULL};

/* Each piece is preceded by its length, so that no two sequences of pieces read alike. */
static void add_number(struct sha256 *hash, size_t number)
{
    char text[24];

    sha256_add(hash, text, (size_t)snprintf(text, sizeof(text), "%zu:", number));
}

static void add_bytes(struct sha256 *hash, const char *bytes, size_t len)
{
    add_number(hash, len);
    sha256_add(hash, bytes, len);
}

static void add_text(struct sha256 *hash, const char *text)
{
    add_bytes(hash, text, strlen(text));
}

static void add_buf(struct sha256 *hash, const struct buf *buf)
{
    add_bytes(hash, buf_str(buf), buf->len);
}

static void end(struct sha256 *hash, char out[IDENTITY_SIZE])
{
    char whole[DIGEST_SIZE];

    sha256_end(hash, whole);
    sha256_restart(hash);
    memcpy(out, whole, IDENTITY_SIZE - 1);
    out[IDENTITY_SIZE - 1] = '\0';
}

static void add_json(struct sha256 *hash, struct json value)
{
    scoped_buf struct buf plain = {0};

    plain_json(&plain, value);
    add_buf(hash, &plain);
}

/* `plain` has no white space, so a member's name is a string that a colon follows. */
static void add_json_shape(struct sha256 *hash, const struct buf *plain)
{
    scoped_buf struct buf shape = {0};
    const char *copied = plain->data;

    for (struct json token = {0}; json_next_scalar(json_of(plain), &token);) {
        if (*token.text == '"' && token.text[token.len] != ':') {
            buf_add(&shape, copied, (size_t)(token.text + 1 - copied));
            copied = token.text + token.len - 1;
        }
    }
    buf_add(&shape, copied, (size_t)(plain->data + plain->len - copied));
    add_buf(hash, &shape);
}

static void add_item(struct sha256 *hash, const struct named_value *item)
{
    add_buf(hash, &item->name);
    add_buf(hash, &item->detail);
    add_buf(hash, &item->value);
}

static void add_list(struct sha256 *hash, const struct named_values *list)
{
    add_number(hash, list->count);
    for (size_t i = 0; i < list->count; i++)
        add_item(hash, &list->all[i]);
}

static bool reads_as_number(const struct buf *text)
{
    struct json value;
    struct error no;

    return text->len == strspn(buf_str(text), "0123456789.-") &&
           json_parse(buf_str(text), text->len, &value, &no) == 0;
}

static void add_list_shape(struct sha256 *hash, const struct named_values *list)
{
    add_number(hash, list->count);
    for (size_t i = 0; i < list->count; i++) {
        add_buf(hash, &list->all[i].name);
        add_text(hash, reads_as_number(&list->all[i].value) ? list->all[i].value.data : "");
    }
}

/* Adds those of that name, and says whether there were any. */
static bool add_named(struct sha256 *hash, const struct named_values *list, const char *name)
{
    bool found = false;

    for (size_t i = 0; i < list->count; i++) {
        if (named_value_is(&list->all[i], name)) {
            add_text(hash, "item");
            add_item(hash, &list->all[i]);
            found = true;
        }
    }
    add_text(hash, "end");
    return found;
}

/* A name that is repeated leaves it open which value the service reads. */
static struct json only_member(struct json object, const char *name)
{
    struct json found = {0};

    json_each_member (key, value, object) {
        if (json_is(key, name) && found.text)
            return (struct json){0};
        if (json_is(key, name))
            found = value;
    }
    return found;
}

/* Ends the digest with the `declared` members of `object` and fields of `request`, which may be
 * NULL. A null counts as lacking, as it tells no two writes apart. */
static void end_declared(struct sha256 *hash, struct json declared, struct json object,
                         const struct plain_request *request, char out[IDENTITY_SIZE])
{
    struct named_values names = {0};
    bool whole = json_count(declared) > 0;

    json_each (item, declared) {
        scoped_free char *name = json_strdup(item);
        named_values_add(&names, name ? name : "");
    }
    named_values_sort(&names);
    for (size_t i = 0; i < names.count; i++) {
        const char *name = buf_str(&names.all[i].name);
        struct json member = only_member(object, name);
        bool found = json_present(member);
        add_text(hash, name);
        add_json(hash, member);
        if (request) {
            found |= add_named(hash, &request->query, name);
            found |= add_named(hash, &request->fields, name);
        }
        whole &= found;
    }
    named_values_free(&names);
    end(hash, out);
    if (!whole)
        *out = '\0';
}

static void identify_tool_call(struct sha256 *hash, struct json target, struct json arguments,
                               struct json bound, struct json declared, struct identity *identity)
{
    scoped_buf struct buf plain = {0};

    plain_json(&plain, arguments);
    add_text(hash, "tool");
    add_json(hash, target);
    end(hash, identity->place);

    add_text(hash, identity->place);
    add_buf(hash, &plain);
    end(hash, identity->content);
    memcpy(identity->exact, identity->content, IDENTITY_SIZE);

    add_text(hash, "shape");
    add_text(hash, identity->place);
    add_json_shape(hash, &plain);
    end(hash, identity->shape);

    add_text(hash, "declared");
    add_text(hash, identity->place);
    add_json(hash, json_present(bound) ? bound : JSON_LITERAL("{}"));
    end_declared(hash, declared, arguments, NULL, identity->declared);
}

static void identify_request(struct sha256 *hash, const struct plain_request *request,
                             struct json declared, struct identity *identity)
{
    struct json object = request->kind == BODY_JSON ? json_of(&request->body) : (struct json){0};

    add_text(hash, "url");
    add_buf(hash, &request->address);
    end(hash, identity->place);

    add_text(hash, identity->place);
    add_text(hash, request->sent.method);
    add_list(hash, &request->query);
    add_number(hash, request->kind);
    add_buf(hash, &request->body);
    add_list(hash, &request->fields);
    end(hash, identity->content);

    add_text(hash, identity->content);
    add_list(hash, &request->headers);
    add_list(hash, &request->secrets);
    end(hash, identity->exact);

    add_text(hash, "shape");
    add_text(hash, identity->place);
    add_text(hash, request->sent.method);
    add_list_shape(hash, &request->query);
    add_number(hash, request->kind);
    if (request->kind == BODY_JSON)
        add_json_shape(hash, &request->body);
    add_list_shape(hash, &request->fields);
    end(hash, identity->shape);

    add_text(hash, "declared");
    add_text(hash, identity->place);
    add_text(hash, request->sent.method);
    add_list(hash, &request->secrets);
    for (const char *const *name = selecting_headers; *name; name++)
        add_named(hash, &request->headers, *name);
    end_declared(hash, declared, object, request, identity->declared);
}

struct identity identity_of(struct json target, struct json arguments, struct json bound,
                            struct json declared)
{
    scoped_plain_request struct plain_request request = {0};
    scoped_free char *key = identity_own_key(target, arguments);
    struct sha256 *hash = sha256_new();
    struct identity identity = {0};

    if (plain_request_read(target, arguments, &request))
        identify_request(hash, &request, declared, &identity);
    else
        identify_tool_call(hash, target, arguments, bound, declared, &identity);
    if (key) {
        add_text(hash, "key");
        add_text(hash, key);
        end(hash, identity.key);
    }
    sha256_free(hash);
    return identity;
}

void identity_add_subject(struct identity *identity, struct json subject)
{
    if (!*identity->declared || !json_present(subject))
        return;
    struct sha256 *hash = sha256_new();
    add_text(hash, identity->declared);
    add_json(hash, subject);
    end(hash, identity->declared);
    sha256_free(hash);
}

char *identity_own_key(struct json target, struct json arguments)
{
    struct json headers = json_get(arguments, "headers");
    char name[sizeof("Idempotency-Key") + 1];

    if (!exchange_is_target(target))
        return NULL;
    json_each_member (key, values, headers) {
        struct json first = json_type(values) == JSON_ARRAY ? json_at(values, 0) : values;
        if (strcasecmp(json_copy(key, name, sizeof(name)), "Idempotency-Key") == 0 && first.text)
            return json_strdup(first);
    }
    return NULL;
}
