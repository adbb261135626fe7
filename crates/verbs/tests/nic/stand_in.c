/*
 * A scripted stand-in for libibverbs with one device, standin0. It moves no data. It keeps the
 * kernel's documented rules for registration, logs every call that concerns it, and can tell
 * whether a peer's access would land.
 *
 * The script comes from stand_in_script(), as words:
 *   odp            pages on demand              iwarp          is an iWARP device
 *   pin=ERRNO      refuses to pin               hugetlb=ERRNO  refuses ON_DEMAND|HUGETLB
 *   prefetch=ERRNO refuses to prefetch          largest=BYTES  its largest region
 *   memlock=BYTES  limits pinning               down           its link is down
 *   release=ERRNO  refuses to release           mlx5           is a device of that driver
 *   rxe            has that driver's vendor
 */
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <unistd.h>

#undef ibv_query_port

enum { SLOTS = 64 };

struct region {
    struct ibv_mr mr;
    bool live;
    unsigned access;
    uint64_t iova, prefetched;
};

struct queue_pair {
    struct ibv_qp qp;
    bool live;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t gate_opened = PTHREAD_COND_INITIALIZER;
static bool gate_closed, fork_safe;
static char script[256], journal[1 << 16];
static struct region regions[SLOTS];
static struct queue_pair queue_pairs[SLOTS];
static uint32_t next_key = 1;
static struct ibv_device device = {.name = "standin0"};

static void unlock(pthread_mutex_t **held) { pthread_mutex_unlock(*held); }
#define LOCKED                                                                                     \
    __attribute__((cleanup(unlock), unused)) pthread_mutex_t *held = (pthread_mutex_lock(&lock), &lock)

static const char *word(const char *name) {
    return strstr(script, name);
}

static uint64_t setting(const char *name, uint64_t otherwise) {
    const char *found = word(name);
    return found ? strtoull(found + strlen(name), NULL, 10) : otherwise;
}

static bool in_background(void) {
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    return strcmp(name, "pf-release") == 0;
}

__attribute__((format(printf, 1, 2))) static void record(const char *format, ...) {
    char line[128];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    size_t used = strlen(journal);
    snprintf(journal + used, sizeof journal - used, "%s%s\n", line, in_background() ? " later" : "");
}

/* ---- What the test calls ---- */

void stand_in_script(const char *text) {
    LOCKED;
    snprintf(script, sizeof script, "%s", text);
    journal[0] = 0;
}

/* Copies the log out, and clears it. */
void stand_in_journal(char *into, size_t room) {
    LOCKED;
    snprintf(into, room, "%s", journal);
    journal[0] = 0;
}

/* While the gate is closed, a release takes 10 s. */
void stand_in_gate(bool closed) {
    LOCKED;
    gate_closed = closed;
    pthread_cond_broadcast(&gate_opened);
}

/* Changes a queue pair as a driver does by itself. */
void stand_in_set_state(uint32_t number, int state) {
    LOCKED;
    queue_pairs[number].qp.state = state;
}

/* Whether a peer that allows no retries could access these bytes now. */
bool stand_in_reaches(uint32_t key, uint64_t address, uint64_t length) {
    LOCKED;
    for (struct region *r = regions; r < regions + SLOTS; r++) {
        uint64_t ready = r->access & IBV_ACCESS_ON_DEMAND ? r->prefetched : r->mr.length;
        if (!r->live || r->mr.rkey != key || address < r->iova || address - r->iova + length > ready)
            continue;
        for (struct queue_pair *q = queue_pairs; q < queue_pairs + SLOTS; q++)
            if (q->live && q->qp.pd == r->mr.pd && q->qp.state >= IBV_QPS_RTR && q->qp.state < IBV_QPS_ERR)
                return true;
    }
    return false;
}

/* ---- Registration ---- */

int ibv_fork_init(void) {
    LOCKED;
    fork_safe = true;
    return 0;
}

int ibv_dofork_range(void *, size_t length) {
    LOCKED;
    if (fork_safe && length)
        record("unmark %zu", length);
    return 0;
}

struct pages {
    bool mapped, writable;
    uint64_t smallest, largest;
};

static struct pages pages_of(uint64_t start, uint64_t end) {
    struct pages found = {.writable = true, .smallest = UINT64_MAX};
    FILE *smaps = fopen("/proc/self/smaps", "re");
    if (!smaps)
        abort();
    char line[512], rights[5];
    unsigned long from, to, kib;
    bool inside = false;
    while (fgets(line, sizeof line, smaps)) {
        if (sscanf(line, "%lx-%lx %4s", &from, &to, rights) == 3) {
            if (start >= end)
                break;
            if ((inside = from <= start && start < to)) {
                start = to;
                found.writable &= rights[1] == 'w';
            }
        } else if (inside && sscanf(line, "KernelPageSize: %lu", &kib) == 1) {
            found.smallest = kib << 10 < found.smallest ? kib << 10 : found.smallest;
            found.largest = kib << 10 > found.largest ? kib << 10 : found.largest;
        }
    }
    fclose(smaps);
    found.mapped = start >= end;
    return found;
}

static int refusal_to_pin(uint64_t start, uint64_t length, unsigned access) {
    struct pages pages = pages_of(start, start + length);
    uint64_t pinned = length;
    bool marked = false;
    for (struct region *r = regions; r < regions + SLOTS; r++) {
        if (!r->live || r->access & IBV_ACCESS_ON_DEMAND)
            continue;
        pinned += r->mr.length;
        marked |= (uintptr_t)r->mr.addr <= start && start + length <= (uintptr_t)r->mr.addr + r->mr.length;
    }
    bool splits_huge_page = pages.largest > (uint64_t)getpagesize() && (start | length) % pages.largest;
    if (fork_safe && splits_huge_page && !marked)
        return EINVAL;
    if (pinned > setting("memlock=", UINT64_MAX))
        return ENOMEM;
    if (!pages.mapped || (access & IBV_ACCESS_LOCAL_WRITE && !pages.writable))
        return EFAULT;
    return setting("pin=", 0);
}

static int refusal(uint64_t start, uint64_t length, uint64_t iova, unsigned access) {
    bool remote_stores = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
    if (!length || (start ^ iova) % getpagesize() || (remote_stores && !(access & IBV_ACCESS_LOCAL_WRITE)))
        return EINVAL;
    if (!(access & IBV_ACCESS_ON_DEMAND))
        return refusal_to_pin(start, length, access);
    if (!word("odp"))
        return EOPNOTSUPP;
    /* The kernel takes the flag on trust. */
    return access & IBV_ACCESS_HUGETLB ? setting("hugetlb=", 0) : 0;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access) {
    LOCKED;
    struct region *r = regions;
    while (r->live)
        if (++r == regions + SLOTS)
            abort();
    int error = refusal((uintptr_t)addr, length, iova, access);
    const char *way = !(access & IBV_ACCESS_ON_DEMAND) ? "pin" : access & IBV_ACCESS_HUGETLB ? "odp-huge" : "odp";
    record("%s%s", way, error ? " refused" : "");
    if (error) {
        errno = error;
        return NULL;
    }
    /* Like some drivers, it cuts a region that is too long without a word. */
    uint64_t largest = setting("largest=", UINT64_MAX);
    length = length < largest ? length : largest;
    uint32_t key = next_key++;
    *r = (struct region){{pd->context, pd, addr, length, key, key, key}, true, access, iova, 0};
    return &r->mr;
}

static int refusal_to_prefetch(enum ibv_advise_mr_advice advice, uint32_t flags, const struct ibv_sge *piece) {
    struct region *r = regions;
    while (!(r->live && r->mr.lkey == piece->lkey && r->access & IBV_ACCESS_ON_DEMAND))
        if (++r == regions + SLOTS)
            return ENOENT;
    bool for_writing = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
    bool writable = r->access & IBV_ACCESS_LOCAL_WRITE;
    uint64_t offset = piece->addr - r->iova, start = (uintptr_t)r->mr.addr + offset;
    struct pages pages = pages_of(start, start + piece->length);
    if (for_writing && !writable)
        return EPERM;
    if (offset + piece->length > r->mr.length || !pages.mapped)
        return EFAULT;
    if (r->access & IBV_ACCESS_HUGETLB && pages.smallest == (uint64_t)getpagesize())
        return EINVAL;
    int error = setting("prefetch=", 0);
    if (!error && flags & IBV_ADVISE_MR_FLAG_FLUSH && for_writing == writable && offset == r->prefetched)
        r->prefetched += piece->length;
    return error;
}

static int advise_mr(struct ibv_pd *, enum ibv_advise_mr_advice advice, uint32_t flags, struct ibv_sge *list,
                     uint32_t count) {
    LOCKED;
    int error = 0;
    for (uint32_t i = 0; i < count && !error; i++)
        error = refusal_to_prefetch(advice, flags, &list[i]);
    record("prefetch%s", error ? " refused" : "");
    return error;
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    if (!(((struct region *)mr)->access & IBV_ACCESS_ON_DEMAND))
        ibv_dofork_range(mr->addr, mr->length);
    LOCKED;
    struct timespec deadline = {.tv_sec = time(NULL) + 10};
    while (gate_closed && pthread_cond_timedwait(&gate_opened, &lock, &deadline) == 0)
        ;
    int error = setting("release=", 0);
    ((struct region *)mr)->live = error;
    record("release%s", error ? " refused" : "");
    return error;
}

/* ---- The device, domains and queues ---- */

struct ibv_device **ibv_get_device_list(int *count) {
    static struct ibv_device *list[] = {&device, NULL};
    device.transport_type = word("iwarp") ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
    if (count)
        *count = 1;
    return list;
}

void ibv_free_device_list(struct ibv_device **) {}

static int query_device_ex(struct ibv_context *, const struct ibv_query_device_ex_input *,
                           struct ibv_device_attr_ex *attr, size_t size) {
    memset(attr, 0, size);
    attr->orig_attr = (struct ibv_device_attr){
        .max_mr_size = setting("largest=", UINT64_MAX), .page_size_cap = ~0xfffULL, .max_qp = SLOTS,
        .max_mr = SLOTS, .max_qp_wr = 1024, .max_sge = 4, .max_cqe = 1024, .phys_port_cnt = 1,
        .vendor_id = word("rxe") ? 0xffffff : 0x2c9};
    if (word("odp")) {
        attr->odp_caps.general_caps = IBV_ODP_SUPPORT;
        attr->odp_caps.per_transport_caps.rc_odp_caps =
            IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ |
            IBV_ODP_SUPPORT_SRQ_RECV;
    }
    return 0;
}

int ibv_query_port(struct ibv_context *, uint8_t, struct _compat_ibv_port_attr *compat) {
    struct ibv_port_attr *attr = (struct ibv_port_attr *)compat;
    attr->state = word("down") ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
    attr->link_layer = IBV_LINK_LAYER_ETHERNET;
    return 0;
}

static void *zeroed(size_t size) {
    void *object = calloc(1, size);
    if (!object)
        abort();
    return object;
}

struct ibv_context *ibv_open_device(struct ibv_device *which) {
    struct verbs_context *all = zeroed(sizeof *all);
    *all = (struct verbs_context){.advise_mr = advise_mr, .query_device_ex = query_device_ex, .sz = sizeof *all,
                                  .context = {.device = which, .abi_compat = __VERBS_ABI_IS_EXTENDED}};
    all->context.cmd_fd = eventfd(0, EFD_CLOEXEC);
    return &all->context;
}

int ibv_close_device(struct ibv_context *context) {
    LOCKED;
    record("close");
    close(context->cmd_fd);
    free(verbs_get_ctx(context));
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *pd = zeroed(sizeof *pd);
    pd->context = context;
    return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
    LOCKED;
    bool busy = false;
    for (int i = 0; i < SLOTS; i++)
        busy |= (regions[i].live && regions[i].mr.pd == pd) || (queue_pairs[i].live && queue_pairs[i].qp.pd == pd);
    record("dealloc%s", busy ? " refused" : "");
    if (!busy)
        free(pd);
    return busy ? EBUSY : 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init) {
    LOCKED;
    uint32_t n = 0;
    while (queue_pairs[n].live)
        if (++n == SLOTS)
            abort();
    queue_pairs[n] = (struct queue_pair){
        {.context = pd->context, .pd = pd, .srq = init->srq, .qp_num = n, .qp_type = init->qp_type}, true};
    record("create");
    return &queue_pairs[n].qp;
}

bool mlx5dv_is_supported(struct ibv_device *) { return word("mlx5"); }

struct ibv_qp *mlx5dv_create_qp(struct ibv_context *, struct ibv_qp_init_attr_ex *init,
                                struct mlx5dv_qp_init_attr *options) {
    struct ibv_qp *qp = ibv_create_qp(init->pd, (struct ibv_qp_init_attr *)init);
    LOCKED;
    if (options->comp_mask == MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS &&
        options->create_flags == MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE)
        record("no data in completions");
    return qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
    static const char *const names[] = {"reset", "init", "rtr", "rts", "sqd", "sqe", "error"};
    LOCKED;
    if (mask & IBV_QP_STATE)
        record("to %s", names[qp->state = attr->qp_state]);
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int, struct ibv_qp_init_attr *) {
    LOCKED;
    attr->qp_state = qp->state;
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    LOCKED;
    ((struct queue_pair *)qp)->live = false;
    return 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *) {
    struct ibv_comp_channel *channel = zeroed(sizeof *channel);
    channel->fd = eventfd(0, EFD_CLOEXEC);
    return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    close(channel->fd);
    free(channel);
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *, int, void *, struct ibv_comp_channel *, int) {
    return zeroed(sizeof(struct ibv_cq));
}

int ibv_destroy_cq(struct ibv_cq *cq) { return free(cq), 0; }

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *) {
    struct ibv_srq *srq = zeroed(sizeof *srq);
    srq->pd = pd;
    return srq;
}

int ibv_destroy_srq(struct ibv_srq *srq) { return free(srq), 0; }

/* The loader asks for these, but no test has a use for them. */
int ibv_query_device(struct ibv_context *, struct ibv_device_attr *) { abort(); }
int ibv_query_gid(struct ibv_context *, uint8_t, int, union ibv_gid *) { abort(); }
int ibv_get_async_event(struct ibv_context *, struct ibv_async_event *) { abort(); }
void ibv_ack_async_event(struct ibv_async_event *) { abort(); }
int ibv_get_cq_event(struct ibv_comp_channel *, struct ibv_cq **, void **) { abort(); }
void ibv_ack_cq_events(struct ibv_cq *, unsigned) { abort(); }
int ibv_modify_srq(struct ibv_srq *, struct ibv_srq_attr *, int) { abort(); }
