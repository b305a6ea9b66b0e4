#include "server/journal/usage.h"

#include "base/json/write.h"

/* Keeps the sums from overflowing. */
#define MAX_FIGURE ((int64_t)1 << 44)

static int64_t add_tokens(int64_t *total, int64_t tokens)
{
    if (tokens <= 0 || tokens >= MAX_FIGURE || *total >= MAX_FIGURE)
        return 0;
    *total += tokens;
    return tokens;
}

void usage_add(struct usage *total, struct json usage)
{
    int64_t counted =
        add_tokens(&total->input_tokens, json_int(json_get(usage, "input_tokens"), 0)) +
        add_tokens(&total->output_tokens, json_int(json_get(usage, "output_tokens"), 0));
    double cost = json_double(json_get(usage, "cost_usd"), -1);

    add_tokens(&total->charged_tokens, json_int(json_get(usage, "estimated_tokens"), counted));
    if (cost >= 0) {
        total->cost_usd += cost;
        total->priced = true;
    }
}

void usage_write(struct buf *out, const char *key, const struct usage *usage)
{
    json_open(out, key, '{');
    json_put_int(out, "input_tokens", usage->input_tokens);
    json_put_int(out, "output_tokens", usage->output_tokens);
    if (usage->charged_tokens != usage->input_tokens + usage->output_tokens)
        json_put_int(out, "estimated_tokens", usage->charged_tokens);
    if (usage->priced)
        json_put_double(out, "cost_usd", usage->cost_usd);
    json_close(out, '}');
}
