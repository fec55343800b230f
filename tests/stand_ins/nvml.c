/* Stand-in for libnvidia-ml.so.1, so that the real pynvml has hardware to talk to.
 * STAND_IN_NVML is "healthy", "lost", "mismatch", "unloaded", "hang" or "crash". It has two GPUs. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct pci_info {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
};

static int is(const char *mode) { return strcmp(getenv("STAND_IN_NVML"), mode) == 0; }

int nvmlInitWithFlags(unsigned flags) {
    while (is("hang"))
        pause();
    if (is("crash"))
        raise(SIGKILL);
    return is("mismatch") ? 18 : is("unloaded") ? 9 : 0;
}

const char *nvmlErrorString(int code) { return "stand-in error"; }

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    snprintf(version, size, "580.65.06");
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 2;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    *handle = (void *)(size_t)(index + 1);
    return is("lost") && index == 1 ? 15 : 0;
}

int nvmlDeviceGetPciInfo_v3(void *handle, struct pci_info *info) {
    memset(info, 0, sizeof *info);
    info->bus = (unsigned)(size_t)handle;
    return 0;
}

int nvmlDeviceGetName(void *handle, char *name, unsigned size) {
    snprintf(name, size, "Stand-in H100");
    return 0;
}
