/* Turns what the runner does into webhook messages, metrics and traces. */
#pragma once

#include "server/runner/runner.h"

/* All borrowed. */
struct notifiers {
    struct webhooks *webhooks;
    struct traces *traces;
    struct store *store;
};

/* Borrows `notifiers`. */
struct runner_observer notify_observer(struct notifiers *notifiers);
