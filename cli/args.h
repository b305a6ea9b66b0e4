/* Command lines, parsed and described from tables. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>

/* A group of flags is an array that ends with `{0}`. */
struct flag {
    const char *name;  /* Without the dashes. */
    const char *value; /* What the help calls its value; NULL for a switch. */
    const char *help;
    bool repeatable;
    char letter; /* For a short form such as -o, or 0. */
};

struct syntax {
    const char *operands; /* As the help shows them, such as "RUN DECISION". */
    size_t min_operands;
    size_t max_operands;
    const char *about;
    const struct flag *groups[10];
};

struct given_flag {
    const char *name;
    const char *value;
};

/* Borrows argv. */
struct args {
    bool help;
    const char **operands;
    size_t operand_count;
    struct given_flag *flags;
    size_t flag_count;
};

#define scoped_args __attribute__((cleanup(args_free)))

/* Takes `--name VALUE`, `--name=VALUE` and operands in any order, and only operands after `--`.
 * Skips argv[0]. Stops at --help. Call args_free() whatever the outcome. */
int args_parse(const struct syntax *syntax, int argc, char **argv, struct args *args,
               struct error *err);
void args_free(struct args *args);
void args_print_help(const char *command, const struct syntax *syntax);

/* The value of the flag's `index`th use, or NULL. A switch that was given has the value "". */
const char *args_nth(const struct args *args, const char *name, size_t index);
const char *args_value(const struct args *args, const char *name);

/* Returns -1 with the code `usage`. */
#define usage_error(err, ...) error_set(err, ERR_INVALID, "usage", __VA_ARGS__)
