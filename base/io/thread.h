/* Starting a thread that works beside the event loop. */
#pragma once

#include "base/error.h"

#include <pthread.h>

/* It has every signal blocked, since signals belong to the loop's thread. */
int thread_start(pthread_t *thread, void *(*run)(void *arg), void *arg, struct error *err);
