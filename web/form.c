#include "web/form.h"

#include "base/json/write.h"
#include "base/mem.h"

#include <string.h>

#define MAX_FIELDS 2048
#define MAX_ROWS 30

static void drop_carriage_returns(char *text)
{
    char *kept = text;

    for (; *text; text++)
        if (text[0] != '\r' || text[1] != '\n')
            *kept++ = *text;
    *kept = '\0';
}

int form_parse(struct query *fields, const char *text, size_t len, struct error *err)
{
    scoped_free char *copy = xmemdup(text, len);
    char *rest = NULL;

    if (strlen(copy) != len)
        return error_set(err, ERR_INVALID, "invalid_request", "The form is not percent-encoded.");
    for (char *plus = copy; (plus = strchr(plus, '+'));)
        *plus = ' ';
    for (char *value = strtok_r(copy, "&", &rest); value; value = strtok_r(NULL, "&", &rest)) {
        const char *name = strsep(&value, "=");
        if (fields->count == MAX_FIELDS)
            return error_set(err, ERR_TOO_LARGE, "too_large", "The form has over %d fields.",
                             MAX_FIELDS);
        if (query_add(fields, name, value ? value : "", value ? strlen(value) : 0, err) < 0)
            return -1;
        drop_carriage_returns(fields->items[fields->count - 1].value);
    }
    return 0;
}

const char *form_value(const struct page *page, const char *name)
{
    const char *value = query_get(&page->typed, name);

    return value ? value : "";
}

bool form_has(const struct page *page, const char *name, const char *value)
{
    for (size_t i = 0; i < page->typed.count; i++)
        if (strcmp(page->typed.items[i].name, name) == 0 &&
            strcmp(page->typed.items[i].value, value) == 0)
            return true;
    return false;
}

bool form_blank(const struct page *page, const char *name)
{
    const char *value = form_value(page, name);

    return !value[strspn(value, " \t\r\n")];
}

void form_put_text(const struct page *page, struct buf *out, const char *name)
{
    if (!form_blank(page, name))
        json_put_str(out, name, form_value(page, name));
}

void form_put_number(const struct page *page, struct buf *out, const char *name)
{
    const char *text = form_value(page, name);
    struct json value;

    if (json_parse(text, strlen(text), &value, IGNORE_ERROR) == 0 &&
        json_type(value) == JSON_NUMBER)
        json_put(out, name, value);
    else
        form_put_text(page, out, name);
}

int form_put_json(const struct page *page, struct buf *out, const char *name, struct error *err)
{
    const char *text = form_value(page, name);
    struct json value;
    struct error why;

    if (form_blank(page, name))
        return 0;
    if (json_parse(text, strlen(text), &value, &why) < 0)
        return error_field(err, why.code, NULL, name, "%s", why.message);
    json_put(out, name, value);
    return 0;
}

void form_token(struct html *out, const struct page *page)
{
    html(out, "<input type=\"hidden\" name=\"csrf\" value=\"{}\">", page->form_token);
}

void form_once(struct html *out)
{
    char once[DIGEST_SIZE];

    random_hex(once);
    html(out, "<input type=\"hidden\" name=\"once\" value=\"{}\">", once);
}

void form_original(struct html *out, const char *name, struct json text)
{
    scoped_free char *returned = json_strdup(text);
    char digest[DIGEST_SIZE];

    /* A browser turns every kind of line end into CRLF. */
    drop_carriage_returns(returned);
    for (char *at = returned; (at = strchr(at, '\r'));)
        *at = '\n';
    sha256_hex(returned, strlen(returned), digest);
    html(out, "<input type=\"hidden\" name=\"{}_was\" value=\"{}\">", name, digest);
}

bool form_edited(const struct page *page, const char *name)
{
    scoped_free char *original = xprintf("%s_was", name);
    const char *value = query_get(&page->typed, name);
    char digest[DIGEST_SIZE];

    if (!value)
        return false;
    sha256_hex(value, strlen(value), digest);
    return !form_has(page, original, digest);
}

/* Opens the field's label, and gives what the field holds. The caller frees it. */
static char *field_open(struct page *page, const struct field *field)
{
    const char *typed = field->fresh ? NULL : query_get(&page->typed, field->name);

    html(&page->body, "<label class=\"field\"><span>{}</span>", field->label);
    if (typed)
        return xstrdup(typed);
    if (json_type(field->initial) == JSON_STRING)
        return json_strdup(field->initial);
    return json_present(field->initial) ? xmemdup(field->initial.text, field->initial.len)
                                        : xstrdup("");
}

static void field_close(struct page *page, const struct field *field)
{
    if (field->hint)
        html(&page->body, "<small>{}</small>", field->hint);
    html(&page->body, "</label>");
}

static struct html_value at_fault(const struct page *page, const struct field *field)
{
    const char *path = page->fault.code ? page->fault.field : "";
    const char *last = strrchr(path, '.');
    size_t first = strcspn(path, ".");

    return MARKUP_IF((first == strlen(field->name) && strncmp(path, field->name, first) == 0) ||
                         (last && strcmp(last + 1, field->name) == 0),
                     " aria-invalid=\"true\"");
}

void field_line(struct page *page, struct field field)
{
    scoped_free char *value = field_open(page, &field);

    html(&page->body, "<input name=\"{}\" value=\"{}\" autocomplete=\"off\"{}>", field.name, value,
         at_fault(page, &field));
    field_close(page, &field);
}

void field_area(struct page *page, struct field field)
{
    scoped_free char *value = field_open(page, &field);
    int rows = 2;

    for (const char *at = value; rows < MAX_ROWS && (at = strchr(at, '\n')); at++)
        rows++;
    html(&page->body, "<textarea name=\"{}\" rows=\"{}\"{}{}>{}</textarea>", field.name,
         rows > field.rows ? rows : field.rows,
         MARKUP_IF(field.code, " class=\"code\" spellcheck=\"false\" autocapitalize=\"off\" "
                               "autocorrect=\"off\""),
         at_fault(page, &field), value);
    field_close(page, &field);
}

void field_options(struct html *out, const char *const *choices, const char *chosen)
{
    for (; choices[0]; choices += 2)
        html(out, "<option value=\"{}\"{}>{}</option>", choices[0],
             MARKUP_IF(chosen && strcmp(chosen, choices[0]) == 0, " selected"), choices[1]);
}

void field_select(struct page *page, struct field field, const char *const *choices)
{
    scoped_free char *value = field_open(page, &field);

    html(&page->body, "<select name=\"{}\"{}>", field.name, at_fault(page, &field));
    field_options(&page->body, choices, value);
    html(&page->body, "</select>");
    field_close(page, &field);
}
