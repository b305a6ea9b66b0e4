#include "server/model/cost.h"

#include "base/json/fields.h"
#include "base/mem.h"

#include <sys/param.h>

#define PRICE_MAX 1e6
/* Both err on the dear side, since a budget rests on them. */
#define BYTES_PER_TOKEN 3
#define TOKENS_PER_IMAGE 1600

int price_read(struct price *price, struct json config, const char *path, struct error *err)
{
    scoped_free char *at = xprintf("%s.price", path);
    struct json given = json_get(config, "price");

    if (!json_present(given))
        return 0;
    if (fields_check(given, at,
                     FIELDS("input", "cached_input", "cache_write", "cache_write_long", "output"),
                     err) < 0 ||
        field_require(given, at, "input", err) < 0 || field_require(given, at, "output", err) < 0 ||
        field_double(given, at, "input", 0, PRICE_MAX, &price->input, err) < 0 ||
        field_double(given, at, "output", 0, PRICE_MAX, &price->output, err) < 0)
        return -1;
    price->known = true;
    price->cached_input = price->input;
    price->cache_write = price->input * 1.25;
    if (field_double(given, at, "cached_input", 0, PRICE_MAX, &price->cached_input, err) < 0 ||
        field_double(given, at, "cache_write", 0, PRICE_MAX, &price->cache_write, err) < 0)
        return -1;
    price->cache_write_long = MAX(price->input * 2, price->cache_write);
    return field_double(given, at, "cache_write_long", 0, PRICE_MAX, &price->cache_write_long, err);
}

int64_t cost_estimate_input(const struct prompt *prompt)
{
    size_t bytes = prompt->messages.len + prompt->tools.len + prompt->reply_schema.len, images = 0;

    json_each (message, prompt->messages) {
        struct json urls = json_get(message, "images");
        bytes -= urls.len;
        images += json_count(urls);
    }
    return (int64_t)(bytes / BYTES_PER_TOKEN + images * TOKENS_PER_IMAGE);
}

/* Gateways leave the tiers out, and then the request says which it was. */
static int64_t long_writes(const struct model *model, const struct answer *answer)
{
    if (answer->long_write_tokens >= 0)
        return MIN(answer->long_write_tokens, answer->cache_write_tokens);
    struct json marker = json_get(json_of(&model->parameters), "cache_control");
    return json_is(json_get(marker, "ttl"), "1h") ? answer->cache_write_tokens : 0;
}

void cost_add(struct model_spending *total, const struct model *model, int64_t input_estimate,
              const struct answer *answer)
{
    const struct price *price = &model->price;
    int64_t cached = answer->cached_tokens, written = answer->cache_write_tokens;
    int64_t for_long = long_writes(model, answer), output = answer->output_tokens;
    /* No request is empty, so a count of 0 is a server's way of not counting. */
    int64_t input = answer->input_tokens > 0 ? answer->input_tokens : input_estimate;

    if (!answer->started && answer->input_tokens <= 0)
        return;
    /* A count that came before the reply's end leaves out what was written since. */
    if (output <= 0 || !(answer->finish_reason || answer->ended))
        output = MAX(output, (int64_t)(answer_size(answer) / BYTES_PER_TOKEN));
    total->input_tokens += MAX(answer->input_tokens, 0);
    total->output_tokens += MAX(answer->output_tokens, 0);
    total->charged_tokens += input + output;
    total->cost_usd +=
        ((double)MAX(input - cached - written, 0) * price->input +
         (double)cached * price->cached_input + (double)(written - for_long) * price->cache_write +
         (double)for_long * price->cache_write_long + (double)output * price->output) /
        1e6;
}
