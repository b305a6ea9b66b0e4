/* Finding the secrets that an operator has written into a program's arguments and variables. */
#pragma once

#include "base/io/secrets.h"

/* Adds those inside one word: a URL's password, NAME=VALUE and NAME: VALUE under a name like a
 * secret's, the same in JSON, and tokens of well-known forms. */
void command_secrets_in_word(struct secrets *secrets, const char *word);
/* The same for each argument, and the value after an option such as --api-key. */
void command_secrets_in_arguments(struct secrets *secrets, char *const *argv);
