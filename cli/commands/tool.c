/* reprise tool import: saves a Python tool from the Hugging Face Hub. It never runs the source. */
#include "base/crypto.h"
#include "base/file.h"
#include "base/io/http_client.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"
#include "server/tools/mcp/shapes.h"
#include "server/tools/tools.h"

#include <ctype.h>
#include <curl/curl.h>
#include <string.h>
#include <unistd.h>

#define DEFAULT_HUB "https://huggingface.co"
#define COMMIT_LENGTH 40
#define MAX_REDIRECTS 5
#define TIMEOUT_MS 60000

static const struct flag flags[] = {
    {"revision", "COMMIT", "A commit, or a branch or tag to pin to its commit (default: main)"},
    {"name", "NAME", "What agents call the tool (default: from the Space's name)"},
    {"output", "FILE", "Where to save the source (default: NAME.py)", .letter = 'o'},
    {0},
};

struct fetch {
    struct buf *body;
    size_t limit;
    char *location;
};

static bool on_data(void *arg, struct http_transfer *transfer, const char *bytes, size_t len)
{
    struct fetch *fetch = arg;

    buf_add(fetch->body, bytes, len);
    return fetch->body->len <= fetch->limit;
}

static void on_done(void *arg, struct http_transfer *transfer, const struct error *err)
{
    struct fetch *fetch = arg;
    const char *location = http_response_header(transfer, "Location");

    fetch->location = location && http_status(transfer) / 100 == 3 ? xstrdup(location) : NULL;
}

/* Returns the status. */
static int get_once(const char *url, const char *token, struct fetch *fetch, struct error *err)
{
    scoped_free char *header = token && *token ? xprintf("Authorization: Bearer %s", token) : NULL;
    struct http_outgoing request = {"GET", url, (const char *const[]){header, NULL},
                                    .timeout_ms = TIMEOUT_MS};

    buf_free(fetch->body);
    return http_perform(&request, &(struct http_handlers){on_data, on_done}, fetch, err);
}

static char *resolve(const char *base, const char *reference)
{
    CURLU *url = curl_url();
    bool valid = curl_url_set(url, CURLUPART_URL, base, 0) == CURLUE_OK &&
                 curl_url_set(url, CURLUPART_URL, reference, 0) == CURLUE_OK;
    char *resolved = valid ? url_part(url, CURLUPART_URL, 0) : xstrdup("");

    curl_url_cleanup(url);
    return resolved;
}

/* The token goes to the Hub alone, not to where the Hub redirects. */
static int get(const char *first, size_t limit, struct buf *body, struct error *err)
{
    scoped_free char *hub = resolve(first, "/");
    scoped_free char *url = xstrdup(first);

    for (int hops = 0; hops <= MAX_REDIRECTS; hops++) {
        struct fetch fetch = {.body = body, .limit = limit};
        scoped_free char *origin = resolve(url, "/");
        int status =
            get_once(url, strcmp(origin, hub) == 0 ? getenv("HF_TOKEN") : NULL, &fetch, err);
        scoped_free char *location = fetch.location;
        if (body->len > limit)
            return error_set(err, ERR_TOO_LARGE, "too_large", "%s is larger than %zu KiB", first,
                             limit / KIB);
        if (status < 0)
            return error_set(err, ERR_UNAVAILABLE, "unreachable", "cannot fetch %s: %s", first,
                             err->message);
        if (status == 200)
            return 0;
        if (!location)
            return error_set(err, ERR_NOT_FOUND, "refused",
                             "%s answered HTTP %d; check the Space and the revision, and set "
                             "HF_TOKEN for a private one",
                             first, status);
        char *next = resolve(url, location);
        free(url);
        url = next;
    }
    return error_set(err, ERR_UNAVAILABLE, "refused", "%s redirects too often", first);
}

static bool is_commit(const char *text)
{
    return text && strlen(text) == COMMIT_LENGTH &&
           strspn(text, "0123456789abcdef") == COMMIT_LENGTH;
}

static bool is_space(const char *text)
{
    const char *slash = strchr(text, '/');

    for (const char *at = text; *at; at++)
        if (!isalnum((unsigned char)*at) && !strchr("-_.", *at) && at != slash)
            return false;
    return slash && isalnum((unsigned char)*text) && slash[1] && slash[1] != '.';
}

static char *find_commit(const char *hub, const char *space, const char *revision,
                         struct error *err)
{
    scoped_buf struct buf body = {0};
    struct json info = {0};

    if (is_commit(revision))
        return xstrdup(revision);
    scoped_free char *escaped = url_escape(revision);
    scoped_free char *url = xprintf("%s/api/spaces/%s/revision/%s", hub, space, escaped);
    if (get(url, 16 * MIB, &body, err) < 0)
        return NULL;
    json_parse(buf_str(&body), body.len, &info, err);
    scoped_free char *commit = json_strdup(json_get(info, "sha"));
    if (is_commit(commit))
        return xstrdup(commit);
    error_set(err, ERR_UNAVAILABLE, "refused", "%s did not name a commit", url);
    return NULL;
}

static int save(const char *path, const struct buf *source, struct error *err)
{
    scoped_buf struct buf present = {0};

    if (access(path, F_OK) != 0)
        return file_publish(path, buf_str(source), source->len, err);
    if (file_read(path, TOOL_MAX_SOURCE, &present, err) == 0 && present.len == source->len &&
        memcmp(buf_str(&present), buf_str(source), source->len) == 0)
        return 0;
    return error_set(err, ERR_CONFLICT, "conflict",
                     "%s exists and differs; remove it, or choose another with --output", path);
}

static void print_entry(const char *name, const char *path, const struct buf *source)
{
    scoped_free char *absolute = realpath(path, NULL);
    scoped_buf struct buf entry = {0};
    char digest[DIGEST_SIZE];

    sha256_hex(buf_str(source), source->len, digest);
    json_open(&entry, NULL, '{');
    json_open(&entry, name, '{');
    json_put_str(&entry, "type", "python");
    json_put_str(&entry, "file", absolute ? absolute : path);
    json_put_str(&entry, "sha256", digest);
    json_close(&entry, '}');
    json_close(&entry, '}');
    say_json(stdout, json_of(&entry));
}

static int import(const struct args *args, struct error *err)
{
    const char *space = args->operands[1], *revision = args_value(args, "revision");
    const char *chosen = args_value(args, "name"), *output = args_value(args, "output");
    const char *endpoint = getenv("HF_ENDPOINT");
    scoped_free char *hub = xstrdup(endpoint && *endpoint ? endpoint : DEFAULT_HUB);
    scoped_buf struct buf source = {0};

    if (strcmp(args->operands[0], "import") != 0)
        return usage_error(err, "expected `import`, not '%s'", args->operands[0]);
    if (!is_space(space))
        return usage_error(err, "expected a Space as OWNER/NAME, not '%s'", space);
    scoped_free char *name = mcp_python_name("", chosen ? chosen : strchr(space, '/') + 1);
    if (chosen && strcmp(chosen, name) != 0)
        return usage_error(err, "--name must be a Python name, such as %s", name);
    if (hub[strlen(hub) - 1] == '/')
        hub[strlen(hub) - 1] = '\0';
    scoped_free char *commit = find_commit(hub, space, revision ? revision : "main", err);
    if (!commit)
        return -1;
    scoped_free char *url = xprintf("%s/spaces/%s/resolve/%s/tool.py", hub, space, commit);
    scoped_free char *path = output ? xstrdup(output) : xprintf("%s.py", name);
    if (get(url, TOOL_MAX_SOURCE, &source, err) < 0 || save(path, &source, err) < 0)
        return -1;
    say(stderr, "Saved %s at commit %s as %s. Read it, then add this to \"tools\":\n", space,
        commit, path);
    print_entry(name, path, &source);
    return STATUS_OK;
}

const struct subcommand tool_subcommand = {
    .name = "tool",
    .summary = "Import a Python tool from the Hugging Face Hub",
    .syntax = {"import SPACE", 2, 2},
    .syntax.about = "Saves the tool.py of a Space at one commit, and prints its entry for the\n"
                    "configuration. HF_ENDPOINT names another Hub, and HF_TOKEN signs in.",
    .syntax.groups = {flags},
    .act = import,
};
