/* Finds the verbs as language bindings do, and a plugin beside itself by its RUNPATH. */
#include <assert.h>
#include <dlfcn.h>
#include <stdio.h>

#ifdef WRAPPER
/* Has the name of the function that it looks up, which must not lead back to it. */
void **ibv_get_device_list(int *count) {
    void *verbs = dlopen("libibverbs.so.1", RTLD_LAZY);
    void **(*list)(int *) = dlsym(verbs, "ibv_get_device_list");
    assert(list && list != ibv_get_device_list);
    return list(count);
}
#endif

int main(void) {
#ifdef WRAPPER
    return !ibv_get_device_list(NULL)[0];
#endif
    void *verbs = dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_LOCAL);
    void *manager = dlopen("librdmacm.so.1", RTLD_NOW);
    assert(verbs && manager);
    void **(*list)(int *) = dlsym(verbs, "ibv_get_device_list");
    const char *(*name)(void *) = dlsym(verbs, "ibv_get_device_name");
    const char *(*left_to_the_real_one)(int) = dlsym(verbs, "ibv_wc_status_str");
    void *(*channel)(void) = dlsym(manager, "rdma_create_event_channel");
    void **devices = list(NULL);
    assert(devices && channel());
    printf("%s %s\n", name(devices[0]), left_to_the_real_one(0));
    assert(!dlclose(manager) && !dlclose(verbs));
    assert(!dlopen("libabsent.so", RTLD_NOW) && dlerror());
    assert(dlopen("plugin.so", RTLD_NOW));
    return 0;
}
