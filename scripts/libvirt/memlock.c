/* Preloaded into the test hosts' libvirtd, which may lack the right to raise a memlock limit. It
 * stands in for the kernel's answer: yes, unless the file below exists. No limit changes, and the
 * soft device needs none. */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

int prlimit64(pid_t pid, enum __rlimit_resource resource, const struct rlimit64 *wanted, struct rlimit64 *old)
{
    if (resource != RLIMIT_MEMLOCK || !wanted)
        return syscall(SYS_prlimit64, pid, resource, wanted, old);
    if (access("/run/refuse-memlock", F_OK) != 0)
        return 0;
    errno = EPERM;
    return -1;
}
