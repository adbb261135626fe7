/* Preloaded into the test hosts' libvirtd, which may lack the right to raise a memlock limit. The
 * call then seems to succeed, as the soft device needs no limit. It fails if the file below exists. */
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
        return syscall(SYS_prlimit64, pid, resource, wanted, old) == 0 || errno == EPERM ? 0 : -1;
    errno = EPERM;
    return -1;
}
