/* Signing in with a key or a one-time link, and out again. All on the loop. */
#include "base/clock.h"
#include "base/mem.h"
#include "server/http/cluster/access.h"
#include "web/form.h"
#include "web/pages.h"

#include <ctype.h>
#include <string.h>

#define SPENT_LINK "That link has been used, or has expired. `reprise login` prints a new one."

/* Only to a page of ours: browsers take "//host" and "/\host" for another site. */
static const char *safe_destination(const char *path)
{
    if (path[0] != '/' || !islower((unsigned char)path[1]))
        return "/overview";
    for (const char *at = path; *at; at++)
        if (!isgraph((unsigned char)*at))
            return "/overview";
    return path;
}

static void send_key_form(struct page *page, int status, const char *next, const char *complaint)
{
    struct html *out = &page->body;

    page->title = "Sign in";
    html(out, "<form class=\"card narrow\" method=\"post\" action=\"/sign-in\"><h1>Sign in</h1>");
    if (complaint)
        html(out, "<p class=\"notice bad\" role=\"alert\">{}</p>", complaint);
    html(out,
         "<input type=\"hidden\" name=\"next\" value=\"{}\"><label class=\"field\"><span>API key"
         "</span><input type=\"password\" name=\"key\" autocomplete=\"current-password\" required "
         "autofocus></label><button class=\"primary\">Sign in</button><p class=\"quiet\">Or run "
         "<code>reprise login</code>, which prints a link that signs you in.</p></form>",
         safe_destination(next));
    page_send(page, status);
}

void sign_in_ask(struct page *page)
{
    if (strcmp(page->request->route->method, "GET") == 0)
        send_key_form(page, 401, request_target(page->request), NULL);
    else
        send_key_form(page, 401, "", "You are not signed in, so nothing was done.");
}

static bool is_signed_in(const struct page *page)
{
    struct caller caller;
    struct error err;

    return auth_identify_cookie(page->web->auth, request_header(page->request, "Cookie"), &caller,
                                &err) == 0;
}

/* Opening a link does not use it up, since mail and chat programs open links by themselves. */
int sign_in_page(struct request *request, void *web, struct error *err)
{
    struct page *page = page_new(web, request);
    const char *token = page_parameter(page, "token");
    const char *next = safe_destination(page_parameter(page, "next") ?: "");

    if (!token) {
        send_key_form(page, 200, next, NULL);
    } else if (!ticket_key(page->web->auth->sessions, TICKET_LINK, token, clock_unix_ms())) {
        if (is_signed_in(page))
            page_redirect(page, next);
        else
            send_key_form(page, 401, next, SPENT_LINK);
    } else {
        page->title = "Sign in";
        html(&page->body,
             "<form class=\"card narrow\" method=\"post\" action=\"/sign-in\"><h1>Sign in</h1>"
             "<p>This link signs in one browser, once.</p><input type=\"hidden\" name=\"token\" "
             "value=\"{}\"><input type=\"hidden\" name=\"next\" value=\"{}\">"
             "<button class=\"primary\" autofocus>Sign in</button></form>",
             token, next);
        page_send(page, 200);
    }
    return 0;
}

static bool is_https(const struct request *request)
{
    const char *origin = request_header(request, "Origin");

    return request->over_tls || (origin && strncmp(origin, "https:", strlen("https:")) == 0);
}

static void set_cookie(const struct page *page, const char *token, int seconds)
{
    if (!page->request->connection)
        return;
    scoped_free char *cookie = xprintf("%s=%s; Path=/; Max-Age=%d; HttpOnly; SameSite=Lax%s",
                                       sessions_cookie_name(page->web->auth->sessions), token,
                                       seconds, is_https(page->request) ? "; Secure" : "");

    request_set_header(page->request, "Set-Cookie", cookie);
}

static int identify_by_link(const struct page *page, struct caller *caller, struct error *err)
{
    const struct auth *auth = page->web->auth;
    const char *token = form_value(page, "token");
    const char *key = ticket_key(auth->sessions, TICKET_LINK, token, clock_unix_ms());

    return key ? auth_identify_digest(auth, key, caller, err) : -1;
}

static int identify_by_key(const struct page *page, struct caller *caller, struct error *err)
{
    char *header = xprintf("Bearer %s", form_value(page, "key"));

    /* A pasted key often brings white space along. */
    for (size_t len = strlen(header); isspace((unsigned char)header[len - 1]); len--)
        header[len - 1] = '\0';
    int status = auth_identify(page->web->auth, header, caller, err);
    free(header);
    return status;
}

struct sign_in {
    struct page *page;
    const char *next;
    struct caller caller;
    struct new_ticket session;
};

static void on_signed_in(void *arg, const struct error *err)
{
    scoped_free struct sign_in *sign_in = arg;

    if (err) {
        page_fail(sign_in->page, err);
        return;
    }
    set_cookie(sign_in->page, sign_in->session.token, SESSION_SECONDS);
    page_redirect(sign_in->page, sign_in->next);
}

/* `err` is that of using up a link. */
static void start_session(void *arg, const struct error *err)
{
    struct sign_in *sign_in = arg;
    struct page *page = sign_in->page;

    if (!err && caller_may(&sign_in->caller, SCOPE_READ)) {
        access_issue_ticket(page->web->auth, TICKET_SESSION, sign_in->caller.key, &sign_in->session,
                            on_signed_in, sign_in);
        return;
    }
    if (!err)
        send_key_form(page, 403, sign_in->next,
                      "Signing in needs the scope read, which this key lacks.");
    else if (err->kind == ERR_NOT_FOUND)
        send_key_form(page, 401, sign_in->next, SPENT_LINK);
    else
        page_fail(page, err);
    free(sign_in);
}

int sign_in_post(struct request *request, void *web, struct error *err)
{
    struct page *page = page_new(web, request);
    struct caller caller;

    if (page_accept_form(page, err) < 0) {
        page_free(page);
        return -1;
    }
    const char *next = safe_destination(form_value(page, "next"));
    bool by_link = !form_blank(page, "token");
    if ((by_link ? identify_by_link : identify_by_key)(page, &caller, err) < 0) {
        send_key_form(page, 401, next,
                      by_link ? SPENT_LINK : "This server does not know that key.");
        return 0;
    }
    struct sign_in *sign_in = xnew(struct sign_in, page, next, caller);
    if (by_link)
        access_end_ticket(page->web->auth, TICKET_LINK, form_value(page, "token"), start_session,
                          sign_in);
    else
        start_session(sign_in, NULL);
    return 0;
}

static void on_signed_out(void *page, const struct error *err)
{
    if (err && err->kind != ERR_NOT_FOUND) {
        page_fail(page, err);
        return;
    }
    set_cookie(page, "", 0);
    page_redirect(page, "/sign-in");
}

int sign_out_post(struct request *request, void *web, struct error *err)
{
    struct page *page = page_new(web, request);

    if (page_accept_form(page, err) < 0) {
        page_free(page);
        return -1;
    }
    access_end_ticket(page->web->auth, TICKET_SESSION, request->caller.session, on_signed_out,
                      page);
    return 0;
}
