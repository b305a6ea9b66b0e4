/*
 * The time until which writes may leave this process. There is none unless the gate is armed.
 *
 * A check before a send is not enough, since the process may be frozen between the two. So when
 * the time comes, a signal cuts every connection that a write has yet to leave whole. The kernel
 * delivers it before a thread that was frozen runs again.
 */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

/* How often a write that is held back asks again. */
#define GATE_RETRY_MS 50

/* Zeroed at first. */
struct gate_pass {
    LIST_ENTRY(gate_pass) link;
    int fd;
    bool is_pipe, is_inside;
};

/* Milliseconds that go on while the machine is suspended. */
int64_t write_gate_now(void);
/* Closes the gate. Call on the event loop's thread, which sends every write. */
int write_gate_arm(struct error *err);
/* On any thread, once it is armed. */
void write_gate_open_until(int64_t deadline);
bool write_gate_is_open(void);

/* Before a write's first byte goes to `fd`. False if none may. */
bool write_gate_enter(struct gate_pass *pass, int fd, bool is_pipe);
/* After its last byte, and before `fd` is closed. The pass need not have entered. */
void write_gate_leave(struct gate_pass *pass);
