#include "server/model/cost.h"

#include "base/json/fields.h"
#include "base/mem.h"

#define PRICE_MAX 1e6
/* Both err on the dear side, since a budget rests on them. */
#define BYTES_PER_TOKEN 3.0
#define TOKENS_PER_IMAGE 1600.0

int price_read(struct price *price, struct json config, const char *path, struct error *err)
{
    scoped_free char *at = xprintf("%s.price", path);
    struct json given = json_get(config, "price");

    if (!json_present(given))
        return 0;
    if (fields_check(given, at, FIELDS("input", "cached_input", "cache_write", "output"), err) <
            0 ||
        field_require(given, at, "input", err) < 0 || field_require(given, at, "output", err) < 0 ||
        field_double(given, at, "input", 0, PRICE_MAX, &price->input, err) < 0 ||
        field_double(given, at, "output", 0, PRICE_MAX, &price->output, err) < 0)
        return -1;
    price->known = true;
    price->cached_input = price->input;
    price->cache_write = price->input * 1.25;
    if (field_double(given, at, "cached_input", 0, PRICE_MAX, &price->cached_input, err) < 0)
        return -1;
    return field_double(given, at, "cache_write", 0, PRICE_MAX, &price->cache_write, err);
}

static double estimate_input(const struct prompt *prompt)
{
    size_t bytes = prompt->messages.len + prompt->tools.len + prompt->reply_schema.len, images = 0;

    json_each (message, prompt->messages) {
        struct json urls = json_get(message, "images");
        bytes -= urls.len;
        images += json_count(urls);
    }
    return (double)bytes / BYTES_PER_TOKEN + (double)images * TOKENS_PER_IMAGE;
}

double cost_of(const struct price *price, const struct prompt *prompt, const struct answer *answer)
{
    double cached = (double)answer->cached_tokens, written = (double)answer->cache_write_tokens;
    /* No request is empty, so a count of 0 is a server's way of not counting. */
    double input = answer->input_tokens > 0 ? (double)answer->input_tokens : estimate_input(prompt);
    double output = answer->output_tokens > 0 ? (double)answer->output_tokens
                                              : (double)answer_size(answer) / BYTES_PER_TOKEN;
    double fresh = input > cached + written ? input - cached - written : 0;

    return (fresh * price->input + cached * price->cached_input + written * price->cache_write +
            output * price->output) /
           1e6;
}
