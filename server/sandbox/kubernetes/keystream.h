/*
 * A node writes all of a container's output to its logs, where a run's data must not be readable.
 * So the init process sends it XORed with a keystream: block N is SHAKE128 of a key and N. The key
 * is the pod's alone, and goes in through the input, which is not logged. This is no defence
 * against the node or the API server. No I/O.
 */
#pragma once

#include "base/crypto.h"

#include <stdint.h>

#define KEYSTREAM_BLOCK 8192

/* Starts as `{0}` with a key. */
struct keystream {
    char key[DIGEST_SIZE];
    uint64_t position;
    unsigned char block[KEYSTREAM_BLOCK];
};

/* XORs the stream's next `len` bytes into `bytes`. */
void keystream_apply(struct keystream *stream, char *bytes, size_t len);
