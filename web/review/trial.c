/* The writes that a trial would have made, beside those that its original did. */
#include "server/views/trial.h"

#include "web/access.h"
#include "web/pages.h"
#include "web/show.h"

/* No further difference is begun on a page of this size. */
#define PAGE_BYTES (2 * MIB)

static void write_side(struct html *out, const char *heading, struct json write, const char *absent)
{
    html(out, "<div><h3>{}</h3>", heading);
    if (json_present(write)) {
        show_value(out, NULL, json_get(write, "arguments"), SHOW_BRIEF);
        html(out, "<p class=\"links\"><a href=\"/runs/{}/steps/{}\">Call {}, in step {}</a></p>",
             json_get(write, "run"), json_get(write, "step"), json_get(write, "call"),
             json_get(write, "step"));
    } else {
        html(out, "<p class=\"quiet\">{}</p>", absent);
    }
    html(out, "</div>");
}

static void write_difference(struct html *out, struct json difference)
{
    struct json differences = json_get(difference, "differences");

    html(out,
         "<section class=\"card\"><h2><code>{}</code> <span class=\"badge warn\">{}</span></h2>",
         json_get(difference, "target"), json_get(difference, "change"));
    if (json_count(differences)) {
        html(out, "<p>They differ in");
        json_each_member (name, sides, differences)
            html(out, " <code class=\"chip\">{}</code>", name);
        html(out, "</p>");
    }
    html(out, "<div class=\"pair\">");
    write_side(out, "The original", json_get(difference, "original"), "Made no such write.");
    write_side(out, "This trial", json_get(difference, "trial"), "Would not make it.");
    html(out, "</div></section>");
}

/* Returns how many writes differ. */
static int64_t write_verdict(struct page *page, struct json comparison)
{
    struct html *out = &page->body;
    struct json writes = json_get(comparison, "writes"), reads = json_get(comparison, "reads");
    int64_t differing = -json_int(json_get(writes, "same"), 0);

    json_each_member (name, count, writes)
        differing += json_int(count, 0);
    html(out, "<section class=\"card outcome {}\"><h2>{}</h2><p>Against ",
         differing ? "bad" : "good",
         differing ? "Its writes would differ" : "It would make the same writes");
    show_run_link(out, json_get(comparison, "of"));
    html(out, ": {} the same, {} changed, {} added and {} missing. None was sent.</p>",
         json_get(writes, "same"), json_get(writes, "changed"), json_get(writes, "added"),
         json_get(writes, "missing"));
    html(out, "<p class=\"quiet\">Reads: {} from the journal, {} live, {} withheld.</p></section>",
         json_get(reads, "recorded"), json_get(reads, "live"), json_get(reads, "withheld"));
    return differing;
}

int trial_page(struct page *page, struct error *err)
{
    struct html *out = &page->body;
    scoped_buf struct buf text = {0};

    if (page_load_run(page, err) < 0 ||
        access_view(page->db, &page->request->caller, view_trial,
                    (struct view_query){.run = page->id}, &text, err) < 0)
        return -1;
    struct json differences = json_get(json_of(&text), "differences");
    write_run_heading(page, "Trial");
    int64_t left = write_verdict(page, json_of(&text));
    json_each (difference, differences) {
        if (out->markup.len > PAGE_BYTES)
            break;
        write_difference(out, difference);
        left--;
    }
    if (left)
        html(out, "<p class=\"more quiet\">And {} more.</p>", left);
    return 0;
}

void write_trial_notice(struct page *page)
{
    struct html *out = &page->body;

    if (!json_present(json_get(page->run, "trial")))
        return;
    html(out, "<p class=\"notice info\">This is a trial: it sends no write, and asks nobody.");
    if (page->status >= RUN_SUCCEEDED && json_is(json_get(page->run, "kind"), "fork"))
        html(out, " <a href=\"/runs/{}/trial\">Compare its writes with the original's</a>",
             page->id);
    html(out, "</p>");
}
