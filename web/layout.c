#include "web/form.h"
#include "web/page.h"

#include <string.h>

#define REFRESH_SECONDS 2

static struct html_value current(const struct page *page, const char *section)
{
    return MARKUP_IF(page->section && strcmp(page->section, section) == 0,
                     " aria-current=\"page\"");
}

static void write_navigation(struct html *out, const struct page *page)
{
    const struct caller *caller = &page->request->caller;

    html(out, "<nav aria-label=\"Main\"><a href=\"/overview\"{}>Overview</a>",
         current(page, "Overview"));
    html(out,
         "<a href=\"/runs\"{}>Runs</a><a href=\"/inbox\"{}>Inbox</a>"
         "<a href=\"/schedules\"{}>Schedules</a><a href=\"/findings\"{}>Findings</a>",
         current(page, "Runs"), current(page, "Inbox"), current(page, "Schedules"),
         current(page, "Findings"));
    if (page_may_write(page))
        html(out, "<a href=\"/runs/new\"{}>New run</a>", current(page, "New run"));
    html(out, "</nav><div class=\"account\"><span class=\"quiet\">{}</span>", caller->name);
    if (*caller->session) {
        html(out, "<form method=\"post\" action=\"/sign-out\">");
        form_token(out, page);
        html(out, "<button class=\"link\">Sign out</button></form>");
    }
    html(out, "</div>");
}

void layout_write(struct html *out, const struct page *page)
{
    html(out, "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">"
              "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">"
              "<link rel=\"stylesheet\" href=\"/assets/style.css\">"
              "<link rel=\"icon\" href=\"/assets/icon.svg\">");
    /* The address is given, as a browser would only scroll to one that has a fragment. */
    if (page->refreshes && !page->body.has_field && !page->fault.code)
        html(out, "<meta http-equiv=\"refresh\" content=\"{}; url={}{}\">", REFRESH_SECONDS,
             *page->address ? page->address : "/runs/", page->id);
    html(out,
         "<title>{} · Reprise</title></head>\n<body><a class=\"skip\" href=\"#main\">Skip to "
         "content</a><header class=\"top\"><a class=\"brand\" href=\"/overview\">"
         "<img src=\"/assets/icon.svg\" alt=\"\" width=\"22\" height=\"22\">Reprise</a>",
         page->title);
    if (page->request->caller.scopes)
        write_navigation(out, page);
    html(out, "</header>\n<main id=\"main\">");
    if (page->fault.code)
        html(out, "<p class=\"notice bad\" role=\"alert\">{}{}</p>",
             MARKUP_IF(page->typed.count, "<strong>Nothing was done.</strong> "),
             page->fault.message);
    html_append(out, &page->body);
    html(out, "</main></body></html>\n");
}
