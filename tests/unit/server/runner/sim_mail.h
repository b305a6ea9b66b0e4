/* The signals and messages of a simulated caller, and what must have become of them. */
#pragma once

#include "server/journal/record.h"

#define SIM_MAIL 9

/* Items count from 1. Each is sent once the one before has been acknowledged, and perhaps again. */
struct sim_mail {
    int acknowledged;
    bool refused;           /* As the run had ended. */
    int told[SIM_MAIL + 1]; /* How often the model's last request held each. */
};

struct sim_mail_counts {
    int signals, put_back, timeouts, sleeps, interrupts, messages, held_answers, unread, parkings;
};

/* Writes the item's request. Returns whether it is a message. */
bool sim_mail_write(int item, struct buf *body, char key[16]);
void sim_mail_note_request(struct sim_mail *mail, struct json request);
/* For a run that has ended. */
void sim_mail_check(const struct sim_mail *mail, const struct record *record,
                    struct sim_mail_counts *counts);
