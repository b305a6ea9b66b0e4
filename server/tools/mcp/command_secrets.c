#include "server/tools/mcp/command_secrets.h"

#include "base/mem.h"

#include <ctype.h>
#include <event2/http.h>
#include <string.h>
#include <unistd.h>

#define SHORTEST_TOKEN 20

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* The last word decides: --api-key gives a secret, but --key-file and --auth-mode do not. */
static bool names_secret(const char *name)
{
    const char *last = name + strlen(name);

    while (last > name && isalnum((unsigned char)last[-1]))
        last--;
    if (starts_with(name, "--no-"))
        return false;
    return (secrets_named_like_one(last) && secrets_named_like_one(name)) ||
           strcasecmp(last, "pat") == 0 || strcasecmp(last, "pwd") == 0 ||
           strcasecmp(last, "bearer") == 0;
}

/* Removing a setting or a file's path from every result would only damage them. */
static void add_value(struct secrets *secrets, const char *value)
{
    static const char *const settings[] = {"true", "false", "none", "basic", "bearer", "oauth"};
    const char *space = strchr(value, ' ');
    scoped_free char *decoded = evhttp_uridecode(value, 0, NULL);

    for (size_t i = 0; i < countof(settings); i++)
        if (strcasecmp(value, settings[i]) == 0)
            return;
    if (*value == '$' || (*value == '/' && access(value, F_OK) == 0))
        return;
    secrets_add(secrets, value);
    secrets_add(secrets, decoded);
    /* "Bearer TOKEN" may be echoed without its first word. */
    if (space && !strchr(space + 1, ' '))
        secrets_add(secrets, space + 1);
}

static void find_url_passwords(struct secrets *secrets, const char *word)
{
    for (const char *at = word; (at = strstr(at, "://"));) {
        at += strlen("://");
        const char *end = memrchr(at, '@', strcspn(at, "/ "));
        const char *colon = end ? memchr(at, ':', (size_t)(end - at)) : NULL;
        scoped_free char *password = colon ? xmemdup(colon + 1, (size_t)(end - colon - 1)) : NULL;
        if (password)
            add_value(secrets, password);
    }
}

static void find_in_json(struct secrets *secrets, struct json object)
{
    json_each_member (key, value, object) {
        scoped_free char *name = json_strdup(key);
        scoped_free char *text = json_strdup(value);
        if (text && names_secret(name))
            add_value(secrets, text);
        else if (text)
            command_secrets_in_word(secrets, text);
        else if (json_type(value) == JSON_OBJECT)
            find_in_json(secrets, value);
    }
}

static bool is_known_token(const char *text)
{
    static const char *const starts[] = {"sk-",  "sk_live_", "sk_test_",    "rk_live_", "ghp_",
                                         "gho_", "glpat-",   "github_pat_", "xoxb-",    "xoxp-",
                                         "hf_",  "AIza",     "eyJhbG"};

    for (size_t i = 0; i < countof(starts); i++)
        if (starts_with(text, starts[i]))
            return strlen(text) >= SHORTEST_TOKEN;
    return false;
}

/* `before` is the word before it, or "". */
static void find_in_option(struct secrets *secrets, const char *before, const char *word)
{
    size_t name_len = strcspn(word, "=: ");
    scoped_free char *name = xmemdup(word, name_len);
    const char *value = word + name_len + (word[name_len] != '\0');

    if (is_known_token(word) ||
        (*before == '-' && !strchr(before, '=') && names_secret(before) && *word != '-'))
        add_value(secrets, word);
    else if (word[name_len] != ' ' && !starts_with(value, "//") &&
             (names_secret(name) || is_known_token(value)))
        add_value(secrets, value + strspn(value, " "));
}

/* A query, a connection string or a shell's command holds several options. */
static void find_in_pieces(struct secrets *secrets, const char *word)
{
    scoped_free char *copy = xstrdup(word);
    const char *before = "";

    for (char *rest = copy, *piece; (piece = strsep(&rest, " ;&?'\""));) {
        if (!*piece)
            continue;
        find_in_option(secrets, before, piece);
        before = piece;
    }
}

void command_secrets_in_word(struct secrets *secrets, const char *word)
{
    const char *equals = strchr(word, '=');
    struct json value;

    /* Several lines are a program's source, in which `key=` is no secret. */
    if (strchr(word, '\n'))
        return;
    find_url_passwords(secrets, word);
    if (json_parse(word, strlen(word), &value, IGNORE_ERROR) == 0) {
        if (json_type(value) == JSON_OBJECT)
            find_in_json(secrets, value);
        return;
    }
    find_in_option(secrets, "", word);
    find_in_pieces(secrets, word);
    /* As in --header=NAME:VALUE. */
    if (*word == '-' && equals && equals[1] != '-')
        command_secrets_in_word(secrets, equals + 1);
}

void command_secrets_in_arguments(struct secrets *secrets, char *const *argv)
{
    for (; argv[1]; argv++) {
        if (!strchr(argv[1], '\n'))
            find_in_option(secrets, argv[0], argv[1]);
        command_secrets_in_word(secrets, argv[1]);
    }
}
