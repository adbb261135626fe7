/* What programs rely on in libibverbs and librdmacm. Lists its cases, or runs the one named. */
#include "contract.h"

static void a_full_queue_names_the_request_and_takes_it_after_one_poll(void) {
    connect_ends();
    struct ibv_sge sge = word(&client, 0);
    struct ibv_send_wr list[DEPTH + 1], *bad;
    for (int i = 0; i <= DEPTH; i++)
        list[i] = (struct ibv_send_wr){
            .next = i < DEPTH ? &list[i + 1] : NULL, .sg_list = &sge, .num_sge = 1,
            .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = {(uintptr_t)server.words, server.mr->rkey}};
    CHECK(ibv_post_send(client.id->qp, list, &bad) == ENOMEM && bad == &list[DEPTH]);
    CHECK(completion(&client).status == IBV_WC_SUCCESS);
    CHECK(!ibv_post_send(client.id->qp, bad, &bad));
}

static void a_send_waits_for_a_late_receive_which_wakes_the_channel(void) {
    connect_ends();
    client.words[0] = 42;
    CHECK(!ibv_req_notify_cq(server.cq, 0));
    post(IBV_WR_SEND, 0);
    CHECK(!readable(server.channel->fd, 200));
    receive(&server, 1);
    struct ibv_cq *cq;
    void *context;
    CHECK(!ibv_get_cq_event(server.channel, &cq, &context) && cq == server.cq && context == &server);
    CHECK(!readable(server.channel->fd, 0));
    struct ibv_wc wc = completion(&server);
    CHECK(wc.opcode == IBV_WC_RECV && wc.wr_id == 1 && wc.byte_len == 8 && server.words[1] == 42);
}

static void what_a_full_batch_leaves_behind_wakes_the_channel(void) {
    connect_ends();
    for (int i = 0; i < 3; i++)
        receive(&server, i);
    CHECK(!ibv_modify_qp(server.id->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
    CHECK(!ibv_req_notify_cq(server.cq, 0) && !readable(server.channel->fd, 0));
    struct ibv_wc batch[2];
    CHECK(ibv_poll_cq(server.cq, 2, batch) == 2 && readable(server.channel->fd, 0));
}

static void batches_are_posted_or_dropped_whole_and_read_by_field(void) {
    connect_ends();
    receive(&server, 1);
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(client.id->qp);
    char text[100] = "too long to go inline";
    for (int valid = 0; valid <= 1; valid++) {
        ibv_wr_start(qp);
        ibv_wr_atomic_fetch_add(qp, server.mr->rkey, (uintptr_t)server.words, 5);
        ibv_wr_set_sge(qp, client.mr->lkey, (uintptr_t)client.words, 8);
        ibv_wr_send_imm(qp, htonl(7));
        ibv_wr_set_inline_data(qp, text, valid ? 3 : sizeof text);
        CHECK(ibv_wr_complete(qp) == (valid ? 0 : EINVAL));
    }
    struct ibv_cq_ex *cq = server.cq_ex;
    while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}) == ENOENT)
        usleep(1000);
    CHECK(cq->status == IBV_WC_SUCCESS && cq->wr_id == 1 && ibv_wc_read_byte_len(cq) == 3);
    CHECK(ibv_wc_read_wc_flags(cq) == IBV_WC_WITH_IMM && ibv_wc_read_imm_data(cq) == htonl(7));
    CHECK(ibv_wc_read_qp_num(cq) == server.id->qp->qp_num && ibv_next_poll(cq) == ENOENT);
    ibv_end_poll(cq);
    CHECK(server.words[0] == 5 && !strcmp((char *)&server.words[1], "too"));
}

static void a_batch_that_does_not_fit_posts_nothing(void) {
    connect_ends();
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(client.id->qp);
    for (int count = DEPTH + 1; count >= DEPTH; count--) {
        ibv_wr_start(qp);
        for (int i = 0; i < count; i++) {
            ibv_wr_atomic_fetch_add(qp, server.mr->rkey, (uintptr_t)server.words, count);
            ibv_wr_set_sge(qp, client.mr->lkey, (uintptr_t)client.words, 8);
        }
        CHECK(ibv_wr_complete(qp) == (count > DEPTH ? ENOMEM : 0));
    }
    for (int i = 0; i < DEPTH; i++)
        CHECK(completion(&client).status == IBV_WC_SUCCESS);
    CHECK(server.words[0] == DEPTH * DEPTH);
}

static void the_domain_that_ids_share_cannot_be_freed(void) {
    listen_on("127.0.0.1", "0");
    CHECK(ibv_dealloc_pd(listener->pd) == EBUSY);
    call();
}

static void a_key_dies_with_its_region_and_the_target_is_told(void) {
    connect_ends();
    uint32_t rkey = server.mr->rkey;
    CHECK(!ibv_dereg_mr(server.mr));
    client.words[0] = 42;
    post(IBV_WR_RDMA_WRITE, rkey);
    struct ibv_async_event event = async_event();
    CHECK(event.event_type == IBV_EVENT_QP_ACCESS_ERR && event.element.qp == server.id->qp);
    CHECK(server.words[0] == 0);
    expect(&client, RDMA_CM_EVENT_DISCONNECTED);
}

static void a_shared_queue_warns_when_it_runs_low(void) {
    server_shares_receives = 1;
    connect_ends();
    receive(&server, 1);
    receive(&server, 2);
    struct ibv_srq_attr attr = {.srq_limit = 2};
    CHECK(!ibv_modify_srq(server.srq, &attr, IBV_SRQ_LIMIT));
    post(IBV_WR_SEND, 0);
    struct ibv_async_event event = async_event();
    CHECK(event.event_type == IBV_EVENT_SRQ_LIMIT_REACHED && event.element.srq == server.srq);
    CHECK(!ibv_query_srq(server.srq, &attr) && attr.srq_limit == 0);
    CHECK(completion(&server).wr_id == 1 && ibv_destroy_srq(server.srq) == EBUSY);
}

static void a_disconnect_flushes_receives_and_reaches_both_ends(void) {
    connect_ends();
    receive(&server, 1);
    CHECK(!rdma_disconnect(client.id));
    expect(&server, RDMA_CM_EVENT_DISCONNECTED);
    expect(&client, RDMA_CM_EVENT_DISCONNECTED);
    CHECK(completion(&server).status == IBV_WC_WR_FLUSH_ERR && !rdma_disconnect(server.id));
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    CHECK(!ibv_query_qp(server.id->qp, &attr, IBV_QP_STATE, &init) && attr.qp_state == IBV_QPS_ERR);
}

static void objects_in_use_are_busy_and_events_vanish_with_their_id(void) {
    connect_ends();
    CHECK(ibv_destroy_cq(server.cq) == EBUSY && ibv_destroy_comp_channel(server.channel) == EBUSY);
    CHECK(ibv_dealloc_pd(server.id->pd) == EBUSY);
    CHECK(!rdma_disconnect(client.id) && readable(server.events->fd, PATIENCE_MS));
    rdma_destroy_qp(server.id);
    CHECK(!ibv_destroy_cq(server.cq) && !ibv_destroy_comp_channel(server.channel));
    CHECK(!rdma_destroy_id(server.id) && !readable(server.events->fd, 0));
}

static void a_rejection_carries_its_reason(void) {
    listen_on("127.0.0.1", "0");
    call();
    CHECK(!rdma_reject(server.id, "busy", 4));
    struct rdma_cm_event *event = fetch(&client, RDMA_CM_EVENT_REJECTED);
    CHECK(event->status == -ECONNREFUSED && !strcmp(event->param.conn.private_data, "busy"));
}

static void callers_are_heard_in_the_order_of_their_calls(void) {
    enum { CALLERS = 50 };
    struct rdma_cm_id *ids[CALLERS];
    listen_on("127.0.0.1", "0");
    for (int i = 0; i < CALLERS; i++) {
        struct ibv_qp_init_attr qp = {.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
        CHECK(!rdma_create_id(server.events, &ids[i], NULL, RDMA_PS_TCP));
        CHECK(!rdma_resolve_addr(ids[i], NULL, rdma_get_local_addr(listener), PATIENCE_MS));
        expect(&server, RDMA_CM_EVENT_ADDR_RESOLVED);
        CHECK(!rdma_create_qp(ids[i], NULL, &qp));
    }
    for (int i = 0; i < CALLERS; i++)
        CHECK(!rdma_connect(ids[i], NULL));
    for (int i = 0; i < CALLERS; i++) {
        struct rdma_cm_id *caller = fetch(&server, RDMA_CM_EVENT_CONNECT_REQUEST)->id;
        CHECK(rdma_get_dst_port(caller) == rdma_get_src_port(ids[i]));
    }
}

static void a_thread_that_is_late_for_a_destroyed_channel_finds_it_idle(void) {
    struct rdma_event_channel *channel = rdma_create_event_channel();
    CHECK(channel && !fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    rdma_destroy_event_channel(channel);
    struct rdma_cm_event *event;
    CHECK(rdma_get_cm_event(channel, &event) == -1 && errno == EAGAIN);
}

static void a_port_can_be_used_again_at_once(void) {
    connect_ends();
    char port[8];
    sprintf(port, "%u", ntohs(rdma_get_src_port(listener)));
    CHECK(!rdma_destroy_id(listener));
    listen_on("127.0.0.1", port);
    call();
}

static void the_link_is_ethernet_until_qemu_would_refuse_that(void) {
    struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
    struct ibv_port_attr port;
    CHECK(!ibv_query_port(context, 1, &port) && port.link_layer == IBV_LINK_LAYER_ETHERNET);
    listen_on("::1", "0");
    CHECK(!ibv_query_port(context, 1, &port) && port.link_layer != IBV_LINK_LAYER_ETHERNET);
}

static void what_is_not_supported_says_so(void) {
    connect_ends();
    struct ibv_qp_init_attr datagrams = {.send_cq = client.cq, .recv_cq = client.cq, .qp_type = IBV_QPT_UD};
    CHECK(!ibv_create_qp(client.id->pd, &datagrams) && errno == EOPNOTSUPP);
    CHECK(!ibv_create_qp(client.id->pd, &datagrams) && errno == EOPNOTSUPP);
    CHECK(!ibv_alloc_mw(client.id->pd, IBV_MW_TYPE_1) && errno == EOPNOTSUPP);
    CHECK(!ibv_open_xrcd(client.id->verbs, &(struct ibv_xrcd_init_attr){0}) && errno == EOPNOTSUPP);
    CHECK(!ibv_create_ah(client.id->pd, &(struct ibv_ah_attr){0}) && errno == EOPNOTSUPP);
    CHECK(ibv_attach_mcast(client.id->qp, &(union ibv_gid){0}, 0) == EOPNOTSUPP);
    CHECK(!ibv_reg_mr(client.id->pd, client.words, 8, IBV_ACCESS_REMOTE_WRITE) && errno == EINVAL);
}

static void a_queue_pair_can_be_its_own_peer_on_any_usual_gid_with_inline_bytes_unasked(void) {
    listen_on("127.0.0.1", "0");
    struct ibv_context *context = listener->verbs;
    CHECK(client.cq = ibv_create_cq(context, 8, NULL, NULL, 0));
    CHECK(client.mr = ibv_reg_mr(listener->pd, client.words, sizeof client.words, IBV_ACCESS_LOCAL_WRITE));
    for (uint8_t index = 0; index < 4; index++) {
        struct ibv_qp_init_attr init = {
            .send_cq = client.cq, .recv_cq = client.cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
        struct ibv_qp *qp = ibv_create_qp(listener->pd, &init);
        CHECK(qp);
        struct ibv_qp_attr path = {.qp_state = IBV_QPS_RTR, .dest_qp_num = qp->qp_num, .ah_attr.is_global = 1};
        CHECK(!ibv_query_gid(context, 1, index, &path.ah_attr.grh.dgid));
        struct ibv_gid_entry entry;
        CHECK(!ibv_query_gid_ex(context, 1, index, &entry, 0) && entry.ndev_ifindex == if_nametoindex("lo"));
        CHECK(!ibv_modify_qp(qp, &path, IBV_QP_STATE | IBV_QP_AV | IBV_QP_DEST_QPN));
        char text[16] = {'a' + index};
        struct ibv_sge from = {(uintptr_t)text, 16, 0}, into = {(uintptr_t)client.words, 16, client.mr->lkey};
        struct ibv_recv_wr receive = {.sg_list = &into, .num_sge = 1}, *bad_receive;
        struct ibv_send_wr send = {
            .sg_list = &from, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE}, *bad;
        CHECK(!ibv_post_recv(qp, &receive, &bad_receive) && !ibv_post_send(qp, &send, &bad));
        CHECK(completion(&client).status == IBV_WC_SUCCESS && !memcmp(client.words, text, 16));
        CHECK(!ibv_destroy_qp(qp));
    }
}

static void ipv6_can_leave_its_port_to_ipv4(void) {
    for (int only = 0; only <= 1; only++) {
        struct rdma_cm_id *six, *four;
        CHECK(!rdma_create_id(NULL, &six, NULL, RDMA_PS_TCP) && !rdma_create_id(NULL, &four, NULL, RDMA_PS_TCP));
        CHECK(!rdma_set_option(six, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &only, sizeof only));
        struct sockaddr_in6 any6 = {.sin6_family = AF_INET6};
        CHECK(!rdma_bind_addr(six, (struct sockaddr *)&any6) && !rdma_listen(six, 1));
        struct sockaddr_in any4 = {.sin_family = AF_INET, .sin_port = rdma_get_src_port(six)};
        CHECK(only == (!rdma_bind_addr(four, (struct sockaddr *)&any4) && !rdma_listen(four, 1)));
    }
}

static void do_nothing(int signal) { (void)signal; }

static void unblock(int signal) {
    (void)signal;
    fcntl(server.events->fd, F_SETFL, O_NONBLOCK);
}

static void a_signal_ends_a_wait_unless_its_handler_restarts(void) {
    listen_on("127.0.0.1", "0");
    struct rdma_cm_event *event;
    struct itimerval often = {{0, 20000}, {0, 20000}};
    CHECK(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = do_nothing}, NULL));
    CHECK(!setitimer(ITIMER_REAL, &often, NULL));
    CHECK(rdma_get_cm_event(server.events, &event) == -1 && errno == EINTR);
    CHECK(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = unblock, .sa_flags = SA_RESTART}, NULL));
    CHECK(rdma_get_cm_event(server.events, &event) == -1 && errno == EAGAIN);
}

static void *wait_for_ever(void *which) {
    struct rdma_cm_event *event;
    struct ibv_async_event async;
    struct ibv_cq *cq;
    struct rdma_cm_id *id;
    switch ((uintptr_t)which) {
    case 0: rdma_get_cm_event(client.events, &event); break;
    case 1: ibv_get_cq_event(client.channel, &cq, &which); break;
    case 2: ibv_get_async_event(client.id->verbs, &async); break;
    default: rdma_get_request(listener, &id);
    }
    return NULL;
}

static void a_waiting_thread_can_be_cancelled(void) {
    connect_ends();
    CHECK(!rdma_migrate_id(listener, NULL));
    for (uintptr_t which = 0; which < 4; which++) {
        pthread_t thread;
        void *result;
        CHECK(!pthread_create(&thread, NULL, wait_for_ever, (void *)which) && !usleep(20000));
        CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
    }
}

static void send_a_word(void) {
    client.words[0] = getpid();
    receive(&server, 1);
    post(IBV_WR_SEND, 0);
    CHECK(completion(&server).status == IBV_WC_SUCCESS && server.words[1] == client.words[0]);
}

static void a_forked_child_has_a_device_of_its_own_and_leaves_the_parents_alone(void) {
    CHECK(!ibv_fork_init());
    connect_ends();
    if (!fork()) {
        connect_ends();
        send_a_word();
        exit(0);
    }
    int status;
    CHECK(wait(&status) > 0 && status == 0);
    send_a_word();
}

#define CASE(function) {#function, function}

static const struct { const char *name; void (*run)(void); } cases[] = {
    CASE(a_full_queue_names_the_request_and_takes_it_after_one_poll),
    CASE(a_send_waits_for_a_late_receive_which_wakes_the_channel),
    CASE(what_a_full_batch_leaves_behind_wakes_the_channel),
    CASE(batches_are_posted_or_dropped_whole_and_read_by_field),
    CASE(a_batch_that_does_not_fit_posts_nothing),
    CASE(the_domain_that_ids_share_cannot_be_freed),
    CASE(a_key_dies_with_its_region_and_the_target_is_told),
    CASE(a_shared_queue_warns_when_it_runs_low),
    CASE(a_disconnect_flushes_receives_and_reaches_both_ends),
    CASE(objects_in_use_are_busy_and_events_vanish_with_their_id),
    CASE(a_rejection_carries_its_reason),
    CASE(callers_are_heard_in_the_order_of_their_calls),
    CASE(a_thread_that_is_late_for_a_destroyed_channel_finds_it_idle),
    CASE(a_port_can_be_used_again_at_once),
    CASE(the_link_is_ethernet_until_qemu_would_refuse_that),
    CASE(what_is_not_supported_says_so),
    CASE(a_queue_pair_can_be_its_own_peer_on_any_usual_gid_with_inline_bytes_unasked),
    CASE(ipv6_can_leave_its_port_to_ipv4),
    CASE(a_signal_ends_a_wait_unless_its_handler_restarts),
    CASE(a_waiting_thread_can_be_cancelled),
    CASE(a_forked_child_has_a_device_of_its_own_and_leaves_the_parents_alone),
};

int main(int argc, char **argv) {
    alarm(20);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        if (argc == 1) {
            puts(cases[i].name);
        } else if (!strcmp(argv[1], cases[i].name)) {
            cases[i].run();
            return 0;
        }
    }
    return argc != 1;
}
