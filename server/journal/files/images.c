#include "server/journal/files/images.h"

#include "base/mem.h"

#include <string.h>

#define BASE64 "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/="

bool image_is_valid(struct json value)
{
    /* Each goes on into the Base64 of the format's first bytes. */
    static const char *const starts[] = {
        "data:image/png;base64,iVBORw", "data:image/jpeg;base64,/9j/",
        "data:image/gif;base64,R0lGOD", "data:image/webp;base64,UklGR"};
    scoped_free char *url = json_strdup(value);

    for (size_t i = 0; url && i < countof(starts); i++) {
        size_t len = strlen(starts[i]);
        if (strncmp(url, starts[i], len) == 0)
            return !url[len + strspn(url + len, BASE64)];
    }
    return false;
}

int images_check(struct json images, struct error *err)
{
    int count = 0;

    if (json_present(images) &&
        (json_type(images) != JSON_ARRAY || json_count(images) > MAX_IMAGES))
        return error_field(err, "invalid_field", "", "images", "expected an array of at most %d",
                           MAX_IMAGES);
    json_each (image, images) {
        count++;
        if (!image_is_valid(image))
            return error_field(
                err, "invalid_field", "", "images",
                "image %d is not a PNG, JPEG, GIF or WebP of the type that it names, "
                "written as data:image/png;base64,...",
                count);
    }
    return 0;
}
