/* docs/reference/runs/journal.md lists the events as event_table.h has them. With --write, makes it
 * so. */
#include "base/file.h"
#include "base/mem.h"
#include "server/journal/events.h"
#include "tests/unit/check.h"

#define PATH "docs/reference/runs/journal.md"
#define HEADING "| Type | When | Fields of `data` |\n|---|---|---|\n"

static void put_field(struct buf *out, const struct event_field *field)
{
    static const char *const types[] = {
        [JSON_ABSENT] = "any",    [JSON_BOOL] = "boolean", [JSON_NUMBER] = "number",
        [JSON_STRING] = "string", [JSON_ARRAY] = "array",  [JSON_OBJECT] = "object"};

    buf_printf(out, "`%s`%s (%s", field->name, field->presence == OPTIONAL ? "?" : "",
               types[field->type]);
    if (field->items)
        buf_printf(out, " of %ss", types[field->items]);
    for (int i = 0; field->choices && field->choices[i]; i++)
        buf_printf(out, "%s`%s`", i ? ", " : ": ", field->choices[i]);
    for (int i = 0; field->members && field->members[i].name; i++)
        buf_printf(out, "%s`%s`%s",
                   i                           ? ", "
                   : field->type == JSON_ARRAY ? ", each with "
                                               : " with ",
                   field->members[i].name, field->members[i].presence == OPTIONAL ? "?" : "");
    buf_printf(out, "): %s", field->meaning);
}

static void put_events(struct buf *out)
{
    for (int type = 0; event_type_names[type]; type++) {
        const struct event_definition *event = &event_definitions[type];
        buf_printf(out, "| `%s` | %s | ", event_type_names[type], event->when);
        for (const struct event_field *field = event->fields; field->name; field++) {
            put_field(out, field);
            buf_puts(out, field[1].name ? "<br>" : " ");
        }
        buf_puts(out, "|\n");
    }
}

int main(int argc, char **argv)
{
    scoped_buf struct buf found = {0};
    scoped_buf struct buf wanted = {0};
    struct error err;

    CHECK(file_read(PATH, MIB, &found, &err) == 0);
    const char *heading = strstr(found.data, HEADING);
    CHECK(heading);
    const char *end = strstr(heading, "\n\n");
    CHECK(end);
    buf_add(&wanted, found.data, (size_t)(heading - found.data) + strlen(HEADING));
    put_events(&wanted);
    buf_puts(&wanted, end + 1);
    if (argc > 1 && strcmp(argv[1], "--write") == 0) {
        FILE *file = fopen(PATH, "w");
        CHECK(file && fputs(wanted.data, file) >= 0 && fclose(file) == 0);
    } else if (strcmp(found.data, wanted.data) != 0) {
        fputs(PATH " is stale: run cmake --build build --target event_docs\n", stderr);
        return 1;
    }
    return 0;
}
