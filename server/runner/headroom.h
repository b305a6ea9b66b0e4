/* How many more runs the descriptors, processes and memory that are free would carry. */
#pragma once

#include <stdbool.h>

struct headroom;

/* `local` says that sandboxes are the server's own children, and share its limits. */
struct headroom *headroom_new(bool local);
void headroom_free(struct headroom *headroom);

/* `running` runs have their sandboxes, and have yet to get a socket. `cause` becomes a constant
 * sentence that names the scarcest resource. Reads only the kernel's own small files. */
int headroom_measure(const struct headroom *headroom, int running, const char **cause);

/* How many descriptors the process has open. */
long open_descriptors(void);
