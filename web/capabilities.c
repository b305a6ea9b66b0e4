/* What code names, what a change to it adds, and what policy really grants. */
#include "web/pages.h"
#include "web/show.h"

void write_capabilities(struct html *out, struct json preview)
{
    static const char *const lists[][2] = {
        {"tools", "Tools"},
        {"hosts", "Hosts"},
        {"paths", "Paths"},
        {"imports", "Imports"},
        {"subprocesses", "Subprocesses"},
        {"dynamic", "Dynamic code"},
        {"denied", "Denied"},
    };
    struct json syntax_error = json_get(preview, "syntax_error");
    bool any = json_present(syntax_error);

    html(out, "<dl>");
    if (any) {
        html(out, "<dt>Syntax error</dt><dd>");
        show_excerpt(out, syntax_error, SHOW_BRIEF);
        html(out, "</dd>");
    }
    for (size_t i = 0; i < countof(lists); i++) {
        struct json names = json_get(preview, lists[i][0]);
        if (!json_at(names, 0).text)
            continue;
        any = true;
        html(out, "<dt>{}</dt><dd>", lists[i][1]);
        show_chips(out, names);
        html(out, "</dd>");
    }
    html(out, "</dl>");
    if (!any)
        html(out, "<p class=\"quiet\">Nothing outside the code itself.</p>");
}

void write_diff(struct html *out, struct json holder, size_t limit)
{
    struct json added = json_get(holder, "added");

    show_diff(out, "Changed from what was proposed", json_get(holder, "diff"), limit);
    if (!json_present(added))
        return;
    html(out, "<div class=\"notice warn\"><strong>The change adds capabilities.</strong>");
    write_capabilities(out, added);
    html(out, "</div>");
}

static void write_granted(struct html *out, const char *label, struct json names)
{
    html(out, "<dt>{}</dt><dd>", label);
    show_chips(out, names);
    html(out, "{}</dd>", json_count(names) ? "" : "none");
}

static void write_tools(struct html *out, struct json tools)
{
    html(out, "<dt>Tools</dt><dd>");
    json_each (tool, tools)
        html(out, "<code class=\"chip\" title=\"{}\">{} <small>{}</small></code> ",
             json_get(tool, "description"), json_get(tool, "name"), json_get(tool, "effect"));
    html(out, "{}</dd>", json_count(tools) ? "" : "none");
}

static void write_mounts(struct html *out, struct json mounts, const char *label,
                         const char *access)
{
    html(out, "<dt>{}</dt><dd>", label);
    json_each (mount, mounts)
        if (json_is(json_get(mount, "access"), access))
            html(out, "<code class=\"chip\">{}</code> ", json_get(mount, "path"));
    html(out, "</dd>");
}

void write_grants(struct html *out, struct json run)
{
    struct json grants = json_get(run, "grants"), limits = json_get(grants, "limits");

    html(out, "<dl>");
    write_tools(out, json_get(grants, "tools"));
    write_granted(out, "Hosts", json_get(grants, "hosts"));
    write_granted(out, "Secrets", json_get(grants, "secrets"));
    write_mounts(out, json_get(grants, "mounts"), "Read-only", "read");
    write_mounts(out, json_get(grants, "mounts"), "Writable", "write");
    html(out, "<dt>Approval</dt><dd>{}</dd></dl><details><summary>Limits</summary><dl>",
         json_get(limits, "approval"));
    json_each_member (name, value, limits)
        if (json_type(value) == JSON_NUMBER)
            html(out, "<dt>{}</dt><dd>{}</dd>", name, value);
    html(out, "</dl></details>");
}
