/* Ids such as "run_01jf3…": a prefix, then 26 base-32 digits that sort by time. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define ID_SIZE 48
/* For the name of a project or a key. */
#define NAME_SIZE 64
#define DEFAULT_PROJECT "default"

/* Each id sorts after the last that this process made. `prefix` has at most 8 bytes. */
void id_new(const char *prefix, char out[ID_SIZE]);
bool id_valid(const char *prefix, const char *id);
/* When a valid id was made, in Unix milliseconds. */
int64_t id_time(const char *id);
