#include "base/mem.h"
#include "server/sandbox/bubblewrap/cgroup.h"
#include "tests/unit/check.h"

static const char unified[] =
    "22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
    "30 22 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";

/* As in a container, where each mount's root is the container's own cgroup. */
static const char split[] =
    "40 36 0:35 /box /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "41 36 0:36 /box /sys/fs/cgroup/cpu,cpuacct rw master:9 - cgroup cgroup rw,cpu,cpuacct\n"
    "42 36 0:37 /box /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n";

static void check(const char *memberships, const char *mounts, const char *controller,
                  const char *want)
{
    scoped_free char *got = cgroup_locate(memberships, mounts, controller);

    CHECK_STR(got ? got : "none", want);
}

/* Whatever is done to the text, the answer is no directory or a whole one. */
static void test_damage(uint64_t seed)
{
    scoped_free char *mounts = xstrdup(split);

    for (int i = 0; i < 3; i++)
        mounts[draw(&seed, sizeof(split) - 1)] = " \n-,"[draw(&seed, 5)];
    scoped_free char *got = cgroup_locate("4:memory:/box/a\n", mounts, "memory");
    CHECK(!got || strcmp(strrchr(got, '/'), "/a") == 0);
}

int main(void)
{
    check("0::/\n", unified, "", "/sys/fs/cgroup");
    check("0::/a.slice/b:c.service\n", unified, "", "/sys/fs/cgroup/a.slice/b:c.service");
    check("0::/../outside\n", unified, "", "none");
    check("0::/\n", unified, "memory", "none");
    check("4:memory:/box\n0::/\n", split, "", "none");
    check("4:memory:/box\n", split, "memory", "/sys/fs/cgroup/memory");
    check("4:memory:/boxes\n", split, "memory", "none");
    check("3:cpuset:/box\n2:cpu,cpuacct:/box/a\n", split, "cpu", "/sys/fs/cgroup/cpu,cpuacct/a");
    check("", "", "pids", "none");
    for (uint64_t seed = 0; seed < 2000; seed++)
        test_damage(seed);
    return 0;
}
