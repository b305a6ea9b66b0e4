#include "server/model/adapt.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

/* Our own `max_tokens` gives way to a full context down to the first, and to a model's limit down
 * to the second. */
#define ROOMY_LIMIT 8192
#define SMALLEST_LIMIT 1024

static void set_parameters(struct model *model, struct json over, const char *const *dropped)
{
    scoped_buf struct buf kept = {0};

    json_put_except(&kept, NULL, json_of(&model->parameters), dropped);
    buf_free(&model->parameters);
    json_put_merged(&model->parameters, NULL, json_of(&kept), over);
}

static const char *other_limit_name(const char *name)
{
    if (strcmp(name, "max_tokens") == 0)
        return "max_completion_tokens";
    return strcmp(name, "max_completion_tokens") == 0 ? "max_tokens" : NULL;
}

bool adapt_parameter(struct model *model, const char *rejected)
{
    struct json old = json_of(&model->parameters);
    const char *renamed = model->renamed_limit ? NULL : other_limit_name(rejected);
    scoped_buf struct buf over = {0};

    if (!json_get(old, rejected).text || (renamed && model->provider == &anthropic_provider))
        return false;
    json_open(&over, NULL, '{');
    if (renamed && !json_get(old, renamed).text)
        json_put(&over, renamed, json_get(old, rejected));
    json_close(&over, '}');
    model->renamed_limit |= renamed != NULL;
    set_parameters(model, json_of(&over),
                   FIELDS(rejected, strcmp(rejected, "stream") == 0 ? "stream_options" : NULL));
    return true;
}

static void switch_api(struct model *model, const struct provider *provider, enum api_trial trial)
{
    char *url = model->endpoint.url;

    model->endpoint.url = model->other_url;
    model->other_url = url;
    model->provider = provider;
    model->api_trial = trial;
    model->renamed_limit = false;
    buf_free(&model->parameters);
    provider->configure(model, json_of(&model->config));
}

static char *adapt_api(const struct rejection *rejection)
{
    struct model *model = rejection->model;
    int status = rejection->status;

    if (model->api_trial == API_UNTRIED && rejection->answer->complaint == COMPLAINT_OTHER_API) {
        model->offered_no_reasoning = strstr(buf_str(&rejection->answer->words), "'none'");
        switch_api(model, &responses_provider, API_ON_TRIAL);
        return xstrdup("using the Responses API from now on");
    }
    /* A gateway may pass on the advice, and lack the route. */
    if (model->api_trial != API_ON_TRIAL || (status != 404 && status != 405 && status != 501))
        return NULL;
    switch_api(model, &openai_provider, API_SETTLED);
    if (!model->offered_no_reasoning)
        return xstrdup("going back to chat completions");
    set_parameters(model, JSON_LITERAL("{\"reasoning_effort\":\"none\"}"), NULL);
    return xstrdup("going back to chat completions, with reasoning off");
}

/* The largest number in the words that could be a limit below `sent`, or else half of that. */
static int64_t stated_limit(const char *words, int64_t sent)
{
    int64_t found = 0;

    for (const char *at = words; *at;) {
        int64_t number = 0;
        for (; isdigit((unsigned char)*at) || (number && *at == ','); at++)
            if (*at != ',' && number < sent)
                number = number * 10 + (*at - '0');
        if (number >= SMALLEST_LIMIT && number < sent && number > found)
            found = number;
        at += *at != '\0';
    }
    return found ? found : sent / 2;
}

static int64_t limit_of(const struct model *model)
{
    return model->limit_is_ours ? json_int(json_get(json_of(&model->parameters), "max_tokens"), 0)
                                : 0;
}

/* What the context has left, if the words hold "INPUT + LIMIT > CONTEXT"; else a guess. */
static int64_t stated_room(const char *words)
{
    const char *plus = strstr(words, " + "), *more = plus ? strstr(plus, " > ") : NULL;

    if (!more)
        return ROOMY_LIMIT;
    while (plus > words && isdigit((unsigned char)plus[-1]))
        plus--;
    return (int64_t)(int32_t)strtol(more + 3, NULL, 10) - (int32_t)strtol(plus, NULL, 10);
}

/* What is wrong with this conversation alone. */
static char *adapt_prompt(const struct rejection *rejection)
{
    struct model *model = rejection->model;
    struct prompt *prompt = rejection->prompt;
    const struct answer *answer = rejection->answer;

    if (answer->complaint == COMPLAINT_REPLY_LIMIT && answer->fault == FAULT_OVERFLOW) {
        int64_t room = stated_room(buf_str(&answer->words));
        if (prompt->max_tokens || room < ROOMY_LIMIT || room >= limit_of(model))
            return NULL;
        prompt->max_tokens = room;
        return xprintf("asking for at most %" PRId64 " tokens", room);
    }
    if (answer->complaint == COMPLAINT_STALE_ECHO && !prompt->without_echoes) {
        prompt->without_echoes = true;
        return xstrdup("asking without the earlier reasoning");
    }
    if (answer->complaint == COMPLAINT_MISSING_THINKING && !prompt->without_thinking &&
        !(model->quirks & QUIRK_BOUND_THINKING) && rejection->revision == model->revision) {
        prompt->without_thinking = true;
        return xstrdup("asking without \"thinking\"");
    }
    if (prompt->reply_schema.text && answer->blames_this_schema) {
        model->refuses_schemas |= answer->blames_schemas;
        prompt->reply_schema = (struct json){0};
        return xstrdup("asking without a schema for the reply");
    }
    return NULL;
}

static char *adapt_model(const struct rejection *rejection)
{
    struct model *model = rejection->model;
    const struct answer *answer = rejection->answer;
    char *change = adapt_api(rejection);

    if (change)
        return change;
    if (answer->complaint == COMPLAINT_STRICT_TURNS && !(model->quirks & QUIRK_STRICT_TURNS)) {
        model->quirks |= QUIRK_STRICT_TURNS;
        return xstrdup("keeping to Mistral's rules for call ids and turns");
    }
    /* Models from before the binding want their thinking back, whatever has changed. */
    if (answer->complaint == COMPLAINT_MISSING_THINKING && model->quirks & QUIRK_BOUND_THINKING) {
        model->quirks &= ~(unsigned)QUIRK_BOUND_THINKING;
        return xstrdup("sending all earlier thinking from now on");
    }
    if (answer->complaint == COMPLAINT_REPLY_LIMIT &&
        limit_of(model) >= 2 * (int64_t)SMALLEST_LIMIT) {
        int64_t limit = stated_limit(buf_str(&answer->words), limit_of(model));
        scoped_free char *over = xprintf("{\"max_tokens\":%" PRId64 "}", limit);
        set_parameters(model, (struct json){over, strlen(over)}, NULL);
        return xprintf("lowering \"max_tokens\" to %" PRId64, limit);
    }
    if (answer->complaint || (rejection->prompt->tools.text && answer->blames_tools) ||
        !answer->rejected || !adapt_parameter(model, answer->rejected))
        return NULL;
    return xprintf("no longer sending \"%s\"", answer->rejected);
}

char *adapt_request(const struct rejection *rejection)
{
    struct model *model = rejection->model;
    const struct answer *answer = rejection->answer;
    char *change = adapt_prompt(rejection);

    if (change || (answer->fault != FAULT_PERMANENT && answer->fault != FAULT_TRANSIENT))
        return change;
    /* Calls in flight together meet the same rejection, and only the first changes anything. */
    if (rejection->revision != model->revision)
        return answer->rejected || answer->fault == FAULT_PERMANENT ? xstrdup("") : NULL;
    change = adapt_model(rejection);
    model->revision += change != NULL;
    return change;
}
