#include "server/policy/rules/request_fields.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/policy/plain_request.h"

#include <fnmatch.h>
#include <string.h>

static const char *path_of(const char *url)
{
    const char *scheme_end = strstr(url, "://");

    return scheme_end ? strchrnul(scheme_end + strlen("://"), '/') : "";
}

static void decode_path(struct buf *out, const char *at)
{
    for (const char *end = at + strlen(at); at < end;) {
        int byte = percent_byte(at, end);
        buf_putc(out, byte < 0 ? *at : (char)byte);
        at += byte < 0 ? 1 : 3;
    }
    if (out->len && out->data[out->len - 1] == '/')
        buf_truncate(out, out->len - 1);
}

static bool is_odd(const struct buf *path)
{
    const char *text = buf_str(path);

    return strlen(text) != path->len || strpbrk(text, "\\;%") || strstr(text, "//") ||
           strstr(text, "/./") || strstr(text, "/../") ||
           (path->len && strchr("/. \t", text[path->len - 1]));
}

/* A form has only text, so what spells a number is taken for one. */
static void put_value(struct buf *out, const struct buf *text)
{
    struct json number;

    if (text->len == strspn(buf_str(text), "0123456789.-") &&
        json_parse(buf_str(text), text->len, &number, IGNORE_ERROR) == 0)
        json_put(out, NULL, number);
    else
        json_put_buf(out, NULL, text);
}

/* The list is sorted. The values of "name[]" become the array "name". */
static void put_list(struct buf *out, const struct named_values *list)
{
    for (size_t i = 0; i < list->count;) {
        const struct buf *name = &list->all[i].name;
        bool is_array = name->len > 2 && strcmp(name->data + name->len - 2, "[]") == 0;
        scoped_buf struct buf key = {0};
        json_put_text(&key, NULL, buf_str(name), name->len - (is_array ? 2 : 0));
        json_put_key(out, json_of(&key));
        if (is_array)
            json_open(out, NULL, '[');
        do
            put_value(out, &list->all[i++].value);
        while (is_array && i < list->count && named_value_is(&list->all[i], name->data));
        if (is_array)
            json_close(out, ']');
    }
}

static bool has_encoding(const struct exchange *sent)
{
    for (size_t i = 0; i < sent->header_count; i++)
        if (strcasecmp(sent->headers[i].name, "Content-Encoding") == 0)
            return true;
    return false;
}

bool request_fields_read(struct json target, struct json arguments, struct request_fields *request)
{
    scoped_plain_request struct plain_request plain = {0};
    scoped_buf struct buf canonical = {0};

    if (!plain_request_read(target, arguments, &plain))
        return false;
    struct json body = plain.kind == BODY_JSON ? json_of(&plain.body) : (struct json){0};
    request->to = plain.sent.to;
    memcpy(request->method, plain.sent.method, sizeof(request->method));
    decode_path(&request->path, path_of(plain.sent.address));
    request->odd_path = is_odd(&request->path);
    json_open(&request->fields, NULL, '{');
    put_list(&request->fields, &plain.query);
    put_list(&request->fields, &plain.fields);
    if (json_type(body) == JSON_OBJECT)
        json_put_members(&request->fields, body, NULL);
    json_close(&request->fields, '}');
    if ((plain.body.len && json_type(body) != JSON_OBJECT) || has_encoding(&plain.sent))
        request->doubt = "the request's body is not a plain JSON object or form";
    else if (strlen(plain.sent.query) > 1 && !plain.query.count)
        request->doubt = "the request's query cannot be read";
    else if (json_canonical(&canonical, json_of(&request->fields), IGNORE_ERROR) < 0)
        request->doubt = "the request repeats the name of a field";
    return true;
}

void request_fields_free(struct request_fields *request)
{
    buf_free(&request->path);
    buf_free(&request->fields);
}

bool request_path_matches(const struct request_fields *request, const char *pattern)
{
    scoped_buf struct buf decoded = {0}, glob = {0};

    decode_path(&decoded, pattern);
    for (const char *at = buf_str(&decoded); *at; at++) {
        const char *name_end = *at == '{' ? strchr(at, '}') : NULL;
        if (strchr("?[\\", *at))
            buf_putc(&glob, '\\');
        buf_putc(&glob, name_end ? '*' : *at);
        at = name_end ? name_end : at;
    }
    return request->odd_path || fnmatch(buf_str(&glob), buf_str(&request->path), FNM_CASEFOLD) == 0;
}

static bool reads(const char *method)
{
    return strcmp(method, "GET") == 0 || strcmp(method, "HEAD") == 0;
}

/* Any write counts for another, as many services let a field override the method. */
bool request_goes_to(const struct request_fields *request, struct json address)
{
    scoped_free char *url = json_strdup(json_get(address, "url"));
    const char *authority = url ? strstr(url, "://") : NULL;
    char method[METHOD_SIZE];
    struct host_port to;

    if (!authority)
        return false;
    url[strcspn(url, "?")] = '\0';
    authority += strlen("://");
    if (!host_port_parse(authority, strcspn(authority, "/"), &to))
        return false;
    if (!to.port)
        to.port = strncasecmp(url, "https:", strlen("https:")) == 0 ? 443 : 80;
    return to.port == request->to.port && strcmp(to.host, request->to.host) == 0 &&
           reads(json_copy(json_get(address, "method"), method, sizeof(method))) ==
               reads(request->method) &&
           request_path_matches(request, path_of(url));
}
