/* The form for a new run. */
#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/sandbox/runtime.h"
#include "web/form.h"
#include "web/pages.h"
#include "web/show.h"

#include <string.h>

/* The choice among an object's members; "default" is what the runner takes when none is made. */
static void write_names(struct page *page, const char *name, const char *label, struct json names)
{
    const char *chosen = form_value(page, name);

    html(&page->body,
         "<label class=\"field\"><span>{}</span><select name=\"{}\"><option value=\"\">default"
         "</option>",
         label, name);
    json_each_member (key, value, names)
        if (!json_is(key, "default") && !json_is(json_get(value, "status"), "unbuilt"))
            html(&page->body, "<option value=\"{}\"{}>{}</option>", key,
                 MARKUP_IF(json_is(key, chosen), " selected"), key);
    html(&page->body, "</select></label>");
}

static void write_choice(struct page *page, const char *name, const char *tone, const char *badge,
                         struct json description)
{
    html(&page->body,
         "<label class=\"choice\"><input type=\"checkbox\" name=\"tools\" value=\"{}\"{}> "
         "<span><code>{}</code> <span class=\"badge {}\">{}</span> <span class=\"quiet\">",
         name, MARKUP_IF(form_has(page, "tools", name), " checked"), name, tone, badge);
    show_excerpt(&page->body, description, 200);
    html(&page->body, "</span></span></label>");
}

/* An API may have thousands of operations, so it is one choice. */
static void write_tools(struct page *page)
{
    const struct toolset *offered = catalog_toolset(page->catalog);
    scoped_map struct map apis = {0};

    if (!json_count(offered->tools))
        return;
    html(&page->body, "<fieldset><legend>Tools</legend>");
    json_each_member (key, server, offered->servers) {
        scoped_free char *name = json_strdup(key);
        if (!json_get(server, "about").text)
            continue;
        map_put(&apis, name, page);
        write_choice(page, name, "warn", "API", json_get(server, "about"));
    }
    json_each_member (key, tool, offered->tools) {
        scoped_free char *name = json_strdup(key), *server = json_strdup(json_get(tool, "server"));
        bool writes = json_is(json_get(tool, "effect"), "write");
        if (!server || !map_get(&apis, server))
            write_choice(page, name, writes ? "warn" : "plain", writes ? "write" : "read",
                         json_get(tool, "description"));
    }
    html(&page->body, "</fieldset>");
}

static void describe_runtimes(const struct catalog *catalog, struct buf *out)
{
    scoped_tree cJSON *all = runtimes_describe(catalog->runtimes);
    cJSON *usable = cJSON_CreateObject();

    tree_each (runtime, all)
        if (catalog_has_runtime(catalog, runtime->string))
            cJSON_AddItemToObject(usable, runtime->string, cJSON_Duplicate(runtime, true));
    tree_put(out, NULL, usable);
}

int new_run_page(struct page *page, struct error *err)
{
    struct html *out = &page->body;
    scoped_buf struct buf runtimes = {0};
    bool has_model = json_count(page->catalog->models);

    page->title = page->section = "New run";
    html(out, "<div class=\"medium\"><h1>New run</h1><form class=\"card\" method=\"post\" "
              "action=\"/runs/new\">");
    form_token(out, page);
    form_once(out);
    if (has_model) {
        field_area(page,
                   (struct field){"task", "Task", "What the model is asked to do.", .rows = 4});
        html(out, "<details{}><summary>Or run your own Python, with no model</summary>",
             MARKUP_IF(!form_blank(page, "script"), " open"));
    } else {
        html(out,
             "<p class=\"quiet\">This server has no model, so it runs only your own code.</p>");
    }
    field_area(page, (struct field){"script", "Script", "final_answer(value) gives the answer.",
                                    .rows = 8, .code = true});
    html(out, "{}", MARKUP_IF(has_model, "</details>"));
    write_tools(page);
    html(out, "<div class=\"inline\">");
    describe_runtimes(page->catalog, &runtimes);
    if (has_model)
        write_names(page, "model", "Model", page->catalog->models);
    write_names(page, "runtime", "Runtime", json_of(&runtimes));
    field_select(page, (struct field){"approval", "Approval"},
                 FIELDS("", "As required", "writes", "Writes", "every_step", "Steps and writes"));
    field_line(page, (struct field){"max_steps", "Step limit"});
    html(out, "</div><details{}><summary>More settings</summary>",
         MARKUP_IF(page->fault.code, " open"));
    field_area(page, (struct field){"instructions", "Instructions", "Added to the system prompt."});
    field_area(page, (struct field){"variables", "Variables", "A JSON object of Python globals.",
                                    .code = true});
    field_area(page, (struct field){"agent", "Agent", AGENT_HINT, .code = true});
    field_area(page, (struct field){"metadata", "Metadata", "A JSON object.", .code = true});
    html(out, "<div class=\"inline\">");
    field_line(page, (struct field){"priority", "Priority", "Higher goes first."});
    field_line(page, (struct field){"start_at", "Start at", "As 2030-01-31T09:00:00Z."});
    field_line(page,
               (struct field){"concurrency_key", "Concurrency key", "One run at a time has it."});
    html(out,
         "</div></details><div class=\"actions\"><button class=\"primary\">Start run</button></div>"
         "</form></div>");
    return 0;
}

static void put_chosen_agent(const struct page *page, struct buf *agent)
{
    json_open(agent, NULL, '{');
    if (form_blank(page, "script"))
        form_put_text(page, agent, "model");
    form_put_text(page, agent, "runtime");
    form_put_text(page, agent, "instructions");
    form_put_number(page, agent, "max_steps");
    json_open(agent, "tools", '[');
    for (size_t i = 0; i < page->typed.count; i++)
        if (strcmp(page->typed.items[i].name, "tools") == 0)
            json_put_str(agent, NULL, page->typed.items[i].value);
    json_close(agent, ']');
    json_open(agent, "policy", '{');
    form_put_text(page, agent, "approval");
    json_close(agent, '}');
    json_close(agent, '}');
}

int new_run_read(struct page *page, struct error *err)
{
    struct buf *order = &page->order;
    scoped_buf struct buf chosen = {0};
    scoped_buf struct buf typed = {0};

    json_open(&typed, NULL, '{');
    json_open(order, NULL, '{');
    if (form_put_json(page, order, "variables", err) < 0 ||
        form_put_json(page, order, "metadata", err) < 0 ||
        form_put_json(page, &typed, "agent", err) < 0)
        return -1;
    json_close(&typed, '}');
    form_put_text(page, order, "task");
    form_put_number(page, order, "priority");
    form_put_text(page, order, "start_at");
    form_put_text(page, order, "concurrency_key");
    if (!form_blank(page, "script")) {
        json_open(order, "script", '[');
        json_put_str(order, NULL, form_value(page, "script"));
        json_close(order, ']');
    }
    put_chosen_agent(page, &chosen);
    json_put_merged(order, "agent", json_of(&chosen), json_get(json_of(&typed), "agent"));
    json_close(order, '}');
    return 0;
}
