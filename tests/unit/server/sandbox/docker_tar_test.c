/* A build's context, as tar(1) unpacks it. */
#include "base/mem.h"
#include "server/sandbox/docker/tar.h"
#include "tests/unit/check.h"

#include <unistd.h>

static void shell(const char *script)
{
    CHECK(system(script) == 0); /* NOLINT(cert-env33-c) */
}

static void save(const char *packages, const char *path)
{
    struct error err = {0};
    struct tar *tar = tar_open("FROM scratch\n", packages, &err);
    FILE *file = fopen(path, "w");
    char piece[1000];

    CHECK(tar && file);
    for (ssize_t got; (got = tar_read(tar, piece, sizeof(piece))) > 0;)
        fwrite(piece, 1, (size_t)got, file);
    CHECK(fclose(file) == 0);
    tar_close(tar, &err);
    CHECK_STR(err.message, "");
}

int main(void)
{
    char directory[] = "/tmp/reprise-tar-XXXXXX", piece[32 * KIB];
    struct error err;

    CHECK(mkdtemp(directory) && chdir(directory) == 0);
    shell("set -e; umask 077; long=$(printf %0200d 0); mkdir -p in/$long/empty out; cd in;"
          "head -c 300001 /dev/urandom >$long/é; touch -d @1000000000 old; echo x >run;"
          "chmod u+x run; ln run hard; ln -s $long/é link; ln -s /etc outside;"
          "echo x >sparse; truncate -s 1M sparse; echo y >>sparse; truncate -s 2M sparse");
    save("in", "packages.tar");
    shell("set -e; tar -xpf packages.tar -C out; cd out; diff -r --no-dereference ../in packages;"
          "test \"$(cat Dockerfile)\" = 'FROM scratch'; cd packages;"
          "test \"$(stat -c '%a %Y' old) $(stat -c %a run) $(stat -c %a .)\" = '644 1000000000 755 "
          "755'");
    save(NULL, "alone.tar");
    shell("test \"$(tar -tf alone.tar)\" = Dockerfile");

    struct tar *abandoned = tar_open("", "in", &err);
    CHECK(tar_read(abandoned, piece, sizeof(piece)) == sizeof(piece));
    CHECK(tar_close(abandoned, &err) == 0);
    struct tar *broken = tar_open("", "absent", &err);
    CHECK(tar_read(broken, piece, sizeof(piece)) < 0);
    CHECK(tar_close(broken, &err) < 0 && strstr(err.message, "cannot archive absent"));
    shell("rm -r in out packages.tar alone.tar");
    CHECK(rmdir(directory) == 0);
    return 0;
}
