/*
 * Sits between the tuner and the soft device's library, and makes that behave like a NIC under
 * librdmacm: it pins within the memlock limit, and its releases can be slow. It logs to stderr.
 *
 * While a file called "hold" is in the working directory, a release takes a minute.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#define NEXT(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

static atomic_long regions;

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access) {
    struct rlimit limit;
    getrlimit(RLIMIT_MEMLOCK, &limit);
    if (getenv("ENFORCE_MEMLOCK") && !(access & IBV_ACCESS_ON_DEMAND) && length > limit.rlim_cur) {
        errno = ENOMEM;
        return NULL;
    }
    const char *way = !(access & IBV_ACCESS_ON_DEMAND) ? "pin" : access & IBV_ACCESS_HUGETLB ? "odp-huge" : "odp";
    fprintf(stderr, "device: %s %zu\n", way, length);
    regions++;
    return NEXT(ibv_reg_mr_iova2)(pd, addr, length, iova, access);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    for (int waited_ms = 0; waited_ms < 60000 && access("hold", F_OK) == 0; waited_ms += 10)
        usleep(10000);
    int result = NEXT(ibv_dereg_mr)(mr);
    if (--regions == 0)
        fputs("device: all released\n", stderr);
    return result;
}

/* The soft device ignores the settings for "receiver not ready", so they are only logged. */

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *terms) {
    fprintf(stderr, "device: the peer retries %d times\n", terms ? terms->rnr_retry_count : 7);
    return NEXT(rdma_connect)(id, terms);
}

int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *terms) {
    fprintf(stderr, "device: the peer retries %d times\n", terms ? terms->rnr_retry_count : 7);
    return NEXT(rdma_accept)(id, terms);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
    if (mask != IBV_QP_MIN_RNR_TIMER)
        return NEXT(ibv_modify_qp)(qp, attr, mask);
    fprintf(stderr, "device: the pause has code %d\n", attr->min_rnr_timer);
    return 0;
}

/* The real librdmacm makes these calls through libibverbs, where the tuner sees them. */

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *init) {
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT};
    int result = NEXT(rdma_create_qp)(id, pd, init);
    if (result)
        return result;
    ibv_modify_qp(id->qp, &attr, IBV_QP_MIN_RNR_TIMER);
    return ibv_modify_qp(id->qp, &attr, IBV_QP_STATE);
}

int rdma_disconnect(struct rdma_cm_id *id) {
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_ERR};
    int result = NEXT(rdma_disconnect)(id);
    ibv_modify_qp(id->qp, &attr, IBV_QP_STATE);
    return result;
}

void rdma_destroy_qp(struct rdma_cm_id *id) {
    ibv_destroy_qp(id->qp);
    id->qp = NULL;
    fputs("device: queue pair destroyed\n", stderr);
}
