/* The service behind every tool and host. It keeps a record, and fails at any point of its work. */
#include "tests/unit/server/runner/writes.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "tests/unit/check.h"

#include <sys/param.h>

#define HANG_UP 0
#define UNREACHABLE 1

/* writes_test.c has their settings. */
const struct place places[PLACES] = {
    {"charge"},
    {"upsert", .keeps_keys_ms = 24 * HOUR_MS},
    {"reserve", .keeps_keys_ms = 60000},
    {"ship", .declared = true},
    {"enrol", .declared = true, .shared = true},
    {"notify", .own_errors = true},
    {"https://plain.example", true},
    {"https://keyed.example", true, 24 * HOUR_MS},
    {"https://busy.example", true}, /* Its 503 is declared a refusal. */
};

static void put_order(struct buf *out, const char *key, const struct world *world,
                      struct words words)
{
    scoped_free char *name = xprintf("order-%d", words.order);

    json_open(out, key, '{');
    json_put_str(out, "order", name);
    json_put_int(out, "amount", world->orders[words.order].amount);
    json_put_str(out, "note", words.note ? "kindly" : "please");
    json_close(out, '}');
}

void writes_put_request(struct buf *out, const struct world *world, struct words words,
                        const char *key)
{
    const struct place *place = world->orders[words.order].place;
    scoped_buf struct buf body = {0};

    if (!place->is_host) {
        put_order(out, "arguments", world, words);
        return;
    }
    scoped_free char *url = xprintf("%s/orders", place->target);
    put_order(&body, NULL, world, words);
    json_open(out, "arguments", '{');
    json_put_str(out, "method", "POST");
    json_put_str(out, "url", url);
    json_open(out, "headers", '{');
    json_put_str(out, "Content-Type", "application/json");
    json_put_str(out, "X-Channel", words.header ? "fallback" : "usual");
    if (key) {
        json_put_str(out, "Idempotency-Key", key);
        json_put_str(out, "X-Request-Id", key);
    }
    json_close(out, '}');
    json_put_buf(out, "body", &body);
    json_close(out, '}');
}

struct words writes_read_request(struct json arguments)
{
    scoped_free char *text = xmemdup(arguments.text, arguments.len);

    CHECK(strstr(text, "order-"));
    return (struct words){strstr(text, "order-")[strlen("order-")] - '0',
                          strstr(text, "kindly") != NULL, strstr(text, "fallback") != NULL};
}

static bool same_body(struct words one, struct words other)
{
    return one.order == other.order && one.note == other.note;
}

bool writes_took_place(const struct world *world, const char *key, struct words words)
{
    for (const struct send *send = world->sends; send < world->sends + world->send_count; send++)
        if (send->worked_at && strcmp(send->key, key) == 0 && same_body(send->words, words))
            return true;
    return false;
}

struct request {
    struct sim_item item;
    struct send *send;
    int status;
    bool to_do; /* The work has yet to be done, and will be. */
    int64_t due;
    tool_done *done;
    void *arg;
};

static void check_key(const struct world *world, const struct send *send)
{
    for (const struct send *earlier = world->sends; earlier < send; earlier++) {
        if (strcmp(earlier->effect_id, send->effect_id) == 0) {
            CHECK_STR(send->bytes, earlier->bytes);
            writes_count("resends");
            return;
        }
        if (strcmp(earlier->key, send->key) == 0 && !same_body(earlier->words, send->words)) {
            /* Two requests share a key only on a person's word. */
            CHECK(world->orders[send->words.order].approved);
            writes_count("keys that the code used twice");
        }
    }
}

static int one_of(struct world *world, int first, int second, int third)
{
    return (int[]){first, second, third}[sim_chance(&world->sim, 3)];
}

static void choose_fate(struct world *world, struct request *request, const struct place *place)
{
    bool busy = strstr(place->target, "busy") != NULL;

    request->to_do = false;
    if (writes_strikes(world, FAULT_REFUSAL, 3)) {
        request->status =
            busy ? 503 : one_of(world, 429, UNREACHABLE, one_of(world, 400, 501, 307));
    } else if (writes_strikes(world, FAULT_5XX_BEFORE, 3)) {
        request->status = one_of(world, 500, 502, busy ? 524 : 503);
    } else if (writes_strikes(world, FAULT_HANG_UP_BEFORE, 3)) {
        request->status = HANG_UP;
    } else {
        request->to_do = true;
        request->status = writes_strikes(world, FAULT_5XX_AFTER, 3)
                              ? one_of(world, 500, 502, busy ? 524 : 503)
                          : writes_strikes(world, FAULT_HANG_UP_AFTER, 3)
                              ? HANG_UP
                              : one_of(world, 200, 201, place->is_host ? 303 : 204);
    }
    if (writes_strikes(world, FAULT_SLOW_REPLY, 3))
        request->due = world->sim.now + one_of(world, 2100, 3000, 7000);
}

static void *receive(void *arg, const char *project, const struct call *call,
                     const struct credentials *credentials, tool_done *done, void *done_arg)
{
    struct world *world = arg;
    struct request *request = sim_add(&world->sim, &world->sim.calls, sizeof(*request));
    struct json own_key = json_get(json_get(call->arguments, "headers"), "Idempotency-Key");

    CHECK(world->send_count < MAX_SENDS && *call->effect_id);
    struct send *send = request->send = &world->sends[world->send_count++];
    *send =
        (struct send){writes_read_request(call->arguments),
                      own_key.text ? json_strdup(own_key) : xstrdup(call->effect_id),
                      xstrdup(call->effect_id), xmemdup(call->arguments.text, call->arguments.len)};
    request->done = done;
    request->arg = done_arg;
    CHECK(json_is(call->target, world->orders[send->words.order].place->target));
    check_key(world, send);
    choose_fate(world, request, world->orders[send->words.order].place);
    return request;
}

/* It keeps Stripe's rules for the keys that it remembers. */
static void work(struct world *world, struct request *request)
{
    struct send *send = request->send;
    struct order *order = &world->orders[send->words.order];

    request->to_do = false;
    for (const struct send *other = world->sends; other < world->sends + world->send_count;
         other++) {
        if (!other->worked_at || strcmp(other->key, send->key) != 0 ||
            world->orders[other->words.order].place != order->place ||
            world->sim.now - other->worked_at >= order->place->keeps_keys_ms)
            continue;
        if (!same_body(other->words, send->words))
            request->status = 400;
        return;
    }
    send->worked_at = world->sim.now;
    order->ever = true;
    order->note = send->words.note;
    order->header = send->words.header;
    if (++order->effects > order->intended)
        fprintf(stderr, "order %d at %s was repeated\n", send->words.order, order->place->target);
    CHECK(order->effects <= order->intended);
}

/* As server/tools/ and server/egress/ report a reply. */
static void reply(struct world *world, const struct request *request)
{
    int order = request->send->words.order, status = request->status;
    bool is_host = world->orders[order].place->is_host,
         accepted = status / 100 == 2 || status == 303;
    struct tool_outcome outcome = {TOOL_FAILED, .error.code = "failed", .write = WRITE_REFUSED};
    scoped_buf struct buf result = {0};

    buf_printf(&result, accepted ? "{\"receipt\":%d}" : "{\"status\":%d}",
               accepted ? order : status);
    if (status == HANG_UP) {
        outcome.status = TOOL_UNKNOWN;
        outcome.write = WRITE_UNKNOWN;
    } else if (status == 500 && world->orders[order].place->own_errors) {
        outcome.own_error = true;
    } else if (status != UNREACHABLE) {
        outcome.status = status == 502         ? TOOL_UNKNOWN
                         : accepted || is_host ? TOOL_SUCCEEDED
                                               : TOOL_FAILED;
        outcome.write = write_outcome_of_status(status, is_host);
        outcome.http_status = status;
        outcome.result = accepted || is_host ? json_of(&result) : (struct json){0};
    }
    CALL_BACK(&world->sim, request->done(request->arg, &outcome));
}

bool writes_serve(struct sim *sim)
{
    struct sim_item *item = sim_pick(sim, &sim->calls);

    for (uint32_t left = sim->calls.count; left; left--) {
        struct request *request = (struct request *)item;
        item = TAILQ_NEXT(item, link) ?: TAILQ_FIRST(&sim->calls.items);
        /* A slow request's work may come at its start or at its end. */
        if (request->to_do && (request->due <= sim->now || request->due % 2)) {
            work((struct world *)sim, request);
        } else if (request->due <= sim->now) {
            reply((struct world *)sim, request);
            sim_remove(request);
        } else {
            continue;
        }
        return true;
    }
    return false;
}

int64_t writes_next_reply(const struct sim *sim)
{
    int64_t first = INT64_MAX;
    const struct sim_item *item;

    TAILQ_FOREACH (item, &sim->calls.items, link)
        first = MIN(first, ((const struct request *)item)->due);
    return first;
}

static void cut_off(const struct call *call, void *arg)
{
    struct request *request = arg;
    struct sim *sim = request->item.sim;

    /* Only the end of the process does that to a write. */
    CHECK(sim->dead);
    if (request->to_do && sim_chance(sim, 2))
        work((struct world *)sim, request);
    sim_remove(request);
}

const struct runner_tools writes_tools = {receive, cut_off};
