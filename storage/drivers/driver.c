#include "storage/drivers/driver.h"

int database_available(const struct database_status *status, struct error *err)
{
    if (status->deposed)
        return error_set(err, ERR_UNAVAILABLE, "deposed",
                         "this server has lost its projects to others; try again");
    if (status->away)
        return error_set(err, ERR_UNAVAILABLE, "database_unavailable",
                         "the database cannot be reached; try again");
    return 0;
}
