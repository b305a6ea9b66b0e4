/* Variables of the environment. */
#pragma once

#include <stdlib.h>

/* NULL if it is unset or empty. */
static inline const char *env_get(const char *name)
{
    const char *value = getenv(name);

    return value && *value ? value : NULL;
}
