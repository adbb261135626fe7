/* Cancels a thread that waits in rdma_connect for a listener that never answers. */
#include <assert.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <unistd.h>

static void *dial(void *id) {
    rdma_connect(id, NULL);
    return NULL;
}

int main(void) {
    struct rdma_addrinfo *any, peer;
    struct rdma_cm_id *listener, *caller, *called;
    struct ibv_qp_init_attr shape = {.cap = {1, 1, 1, 1, 0}};
    pthread_t thread;
    void *result;
    alarm(20);
    assert(!rdma_getaddrinfo("127.0.0.1", "0", &(struct rdma_addrinfo){.ai_flags = RAI_PASSIVE}, &any));
    assert(!rdma_create_ep(&listener, any, NULL, NULL) && !rdma_listen(listener, 1));
    peer = (struct rdma_addrinfo){
        .ai_port_space = RDMA_PS_TCP, .ai_qp_type = IBV_QPT_RC, .ai_dst_addr = rdma_get_local_addr(listener)};
    assert(!rdma_create_ep(&caller, &peer, NULL, &shape));
    assert(!pthread_create(&thread, NULL, dial, caller) && !rdma_get_request(listener, &called));
    assert(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
}
