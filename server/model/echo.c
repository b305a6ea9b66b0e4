#include "server/model/echo.h"

#include "base/json/write.h"

#include <string.h>

static const char *id_of(const struct model *model)
{
    return model->id ? model->id : "";
}

static void digest_more(struct echo_walk *walk, struct json value)
{
    char before[DIGEST_SIZE];

    memcpy(before, walk->digest, sizeof(before));
    sha256_hex2(before, sizeof(before), value.text ? value.text : "", value.len, walk->digest);
}

struct echo_walk echo_walk_begin(const struct model *model, const struct prompt *prompt)
{
    struct echo_walk walk = {model};
    size_t count = 0;

    /* Echoes that the provider has once refused are not offered again. */
    json_each (message, prompt->messages) {
        if (json_true(json_get(json_get(message, "echo"), "afresh")))
            walk.first = count;
        count++;
    }
    if (prompt->without_echoes)
        walk.first = count;
    digest_more(&walk, prompt->tools);
    return walk;
}

struct json echo_walk_next(struct echo_walk *walk, struct json message)
{
    const struct model *model = walk->model;
    struct json echo = json_get(message, "echo");
    struct json author = json_get(echo, "model"), prefix = json_get(echo, "prefix");
    bool bound = model->quirks & QUIRK_BOUND_THINKING;
    /* Many vendors share an API, and none takes another's signatures. */
    bool valid = walk->at++ >= walk->first &&
                 json_is(json_get(echo, "provider"), model->provider->name) &&
                 (!author.text || json_is(author, id_of(model))) &&
                 (!bound || !prefix.text || json_is(prefix, walk->digest));

    if (bound)
        json_each_member (key, value, message)
            if (valid || !json_is(key, "echo"))
                digest_more(walk, value);
    return valid ? echo : (struct json){0};
}

void echo_write(const struct model *model, const struct provider *provider,
                const struct prompt *prompt, const struct answer *answer, struct buf *echo)
{
    json_open(echo, NULL, '{');
    if (!provider->write_echo(answer, echo) && !prompt->without_echoes) {
        buf_free(echo);
        return;
    }
    json_put_str(echo, "provider", provider->name);
    json_put_str(echo, "model", id_of(model));
    if (prompt->without_echoes)
        json_put_bool(echo, "afresh", true);
    if (model->quirks & QUIRK_BOUND_THINKING) {
        struct echo_walk walk = echo_walk_begin(model, prompt);
        json_each (message, prompt->messages)
            echo_walk_next(&walk, message);
        json_put_str(echo, "prefix", walk.digest);
    }
    json_close(echo, '}');
}
