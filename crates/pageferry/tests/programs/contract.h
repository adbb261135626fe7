/* Two connected ends in one process, for the cases of contract.c. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(fact) \
    ((fact) ? (void)0 : (fprintf(stderr, "line %d: %s (errno %d)\n", __LINE__, #fact, errno), _exit(1)))

enum { DEPTH = 4, PATIENCE_MS = 10000 };

struct end {
    struct rdma_event_channel *events;
    struct rdma_cm_id *id;
    struct ibv_comp_channel *channel;
    struct ibv_cq_ex *cq_ex;
    struct ibv_cq *cq;
    struct ibv_srq *srq;
    struct ibv_mr *mr;
    uint64_t words[8];
};

static struct end client, server;
static struct rdma_cm_id *listener;
static int server_shares_receives;

static int readable(int fd, int timeout_ms) {
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms) == 1;
}

static struct rdma_cm_event *fetch(struct end *end, enum rdma_cm_event_type kind) {
    struct rdma_cm_event *event;
    CHECK(readable(end->events->fd, PATIENCE_MS) && !rdma_get_cm_event(end->events, &event));
    CHECK(event->event == kind);
    return event;
}

static void expect(struct end *end, enum rdma_cm_event_type kind) {
    CHECK(!rdma_ack_cm_event(fetch(end, kind)));
}

static void equip(struct end *end, int shares_receives) {
    struct rdma_cm_id *id = end->id;
    CHECK(end->channel = ibv_create_comp_channel(id->verbs));
    struct ibv_cq_init_attr_ex cq = {
        .cqe = 64, .channel = end->channel, .cq_context = end, .wc_flags = IBV_WC_STANDARD_FLAGS};
    CHECK(end->cq_ex = ibv_create_cq_ex(id->verbs, &cq));
    end->cq = ibv_cq_ex_to_cq(end->cq_ex);
    struct ibv_srq_init_attr srq = {.attr = {.max_wr = DEPTH, .max_sge = 1}};
    CHECK(!shares_receives || (end->srq = ibv_create_srq(id->pd, &srq)));
    struct ibv_qp_init_attr_ex qp = {
        .send_cq = end->cq, .recv_cq = end->cq, .srq = end->srq, .cap = {DEPTH, DEPTH, 2, 2, 16},
        .qp_type = IBV_QPT_RC, .sq_sig_all = 1, .comp_mask = IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .send_ops_flags = IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD};
    CHECK(!rdma_create_qp_ex(id, &qp));
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
    CHECK(end->mr = ibv_reg_mr(id->pd, end->words, sizeof end->words, access));
}

static void listen_on(const char *host, const char *port) {
    struct rdma_addrinfo *found;
    CHECK(server.events = rdma_create_event_channel());
    CHECK(!rdma_create_id(server.events, &listener, &server, RDMA_PS_TCP));
    CHECK(!rdma_getaddrinfo(host, port, NULL, &found));
    CHECK(!rdma_bind_addr(listener, found->ai_dst_addr) && !rdma_listen(listener, 1));
    rdma_freeaddrinfo(found);
}

/* Calls the listener, and leaves the request unanswered in server.id. */
static void call(void) {
    CHECK(client.events = rdma_create_event_channel());
    CHECK(!rdma_create_id(client.events, &client.id, NULL, RDMA_PS_TCP));
    CHECK(!rdma_resolve_addr(client.id, NULL, rdma_get_local_addr(listener), PATIENCE_MS));
    expect(&client, RDMA_CM_EVENT_ADDR_RESOLVED);
    CHECK(!rdma_resolve_route(client.id, PATIENCE_MS));
    expect(&client, RDMA_CM_EVENT_ROUTE_RESOLVED);
    equip(&client, 0);
    CHECK(!rdma_connect(client.id, NULL));

    struct rdma_cm_event *request = fetch(&server, RDMA_CM_EVENT_CONNECT_REQUEST);
    server.id = request->id;
    CHECK(request->listen_id == listener && server.id->context == &server);
    /* QEMU reads this much, whatever the caller sent. */
    CHECK(!request->param.conn.private_data_len && !*(uint64_t *)request->param.conn.private_data);
    CHECK(!rdma_ack_cm_event(request));
}

static void connect_ends(void) {
    listen_on("127.0.0.1", "0");
    call();
    equip(&server, server_shares_receives);
    CHECK(!rdma_accept(server.id, NULL));
    expect(&server, RDMA_CM_EVENT_ESTABLISHED);
    expect(&client, RDMA_CM_EVENT_ESTABLISHED);
}

static struct ibv_sge word(struct end *end, int index) {
    return (struct ibv_sge){(uintptr_t)&end->words[index], 8, end->mr->lkey};
}

static void receive(struct end *end, int index) {
    struct ibv_sge sge = word(end, index);
    struct ibv_recv_wr wr = {.wr_id = index, .sg_list = &sge, .num_sge = 1}, *bad;
    CHECK(!(end->srq ? ibv_post_srq_recv(end->srq, &wr, &bad) : ibv_post_recv(end->id->qp, &wr, &bad)));
}

/* Posts the client's first word; a Write aims at the server's. */
static void post(enum ibv_wr_opcode opcode, uint32_t rkey) {
    struct ibv_sge sge = word(&client, 0);
    struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = opcode,
                             .wr.rdma = {(uintptr_t)server.words, rkey}}, *bad;
    CHECK(!ibv_post_send(client.id->qp, &wr, &bad));
}

static struct ibv_wc completion(struct end *end) {
    struct ibv_wc wc;
    for (int waited_ms = 0; ibv_poll_cq(end->cq, 1, &wc) != 1; waited_ms++)
        CHECK(waited_ms < PATIENCE_MS && !usleep(1000));
    return wc;
}

static struct ibv_async_event async_event(void) {
    struct ibv_async_event event;
    CHECK(readable(server.id->verbs->async_fd, PATIENCE_MS));
    CHECK(!ibv_get_async_event(server.id->verbs, &event));
    ibv_ack_async_event(&event);
    return event;
}
