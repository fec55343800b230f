/* Stand-in for libnvidia-ml.so.1, so that the real pynvml has hardware to talk to. It has two GPUs.
 * STAND_IN_NVML is "healthy", "lost", "mismatch", "unloaded", "hang" or "crash". Without that variable it
 * plays along with the stand-in driver of packages.py, and keeps the GPUs' settings in files. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LIVE "/run/stand-in-gpu/"
#define KEPT "/var/lib/stand-in-gpu/"

struct pci_info {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
};

static char version[32] = "580.65.06";

static int is(const char *mode) {
    const char *set = getenv("STAND_IN_NVML");
    return set && strcmp(set, mode) == 0;
}

static int read_word(const char *path, char *word) {
    FILE *file = fopen(path, "r");
    return file && fscanf(file, "%31s", word) == 1 && fclose(file) == 0;
}

static unsigned get(const char *name, size_t gpu, unsigned otherwise) {
    char path[80], word[32];
    snprintf(path, sizeof path, "%s.%zu", name, gpu);
    return read_word(path, word) ? (unsigned)atoi(word) : otherwise;
}

static int set(const char *name, size_t gpu, unsigned value) {
    char path[80];
    snprintf(path, sizeof path, "%s.%zu", name, gpu);
    FILE *file = fopen(path, "w");
    return file && fprintf(file, "%u\n", value) && fclose(file) == 0 ? 0 : 4;
}

int nvmlInitWithFlags(unsigned flags) {
    char installed[32];
    while (is("hang"))
        pause();
    if (is("crash"))
        raise(SIGKILL);
    if (getenv("STAND_IN_NVML"))
        return is("mismatch") ? 18 : is("unloaded") ? 9 : 0;
    if (!read_word(LIVE "version", version) || !read_word("/usr/share/stand-in-gpu/version", installed))
        return 9;
    return strcmp(version, installed) ? 18 : 0;
}

const char *nvmlErrorString(int code) { return "stand-in error"; }

int nvmlSystemGetDriverVersion(char *out, unsigned size) { return snprintf(out, size, "%s", version) < 0; }

int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 2, 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *gpu) {
    *gpu = index + 1;
    return is("lost") && index == 1 ? 15 : 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, size_t *gpu) {
    return sscanf(address, "%*x:%zx", gpu) == 1 ? 0 : 2;
}

int nvmlDeviceGetPciInfo_v3(size_t gpu, struct pci_info *info) {
    memset(info, 0, sizeof *info);
    return info->bus = gpu, 0;
}

int nvmlDeviceGetName(size_t gpu, char *name, unsigned size) { return snprintf(name, size, "Stand-in H100") < 0; }

int nvmlDeviceGetPersistenceMode(size_t gpu, unsigned *on) { return *on = get(LIVE "persistence", gpu, 0), 0; }

int nvmlDeviceSetPersistenceMode(size_t gpu, unsigned on) { return set(LIVE "persistence", gpu, on); }

int nvmlDeviceGetPowerManagementLimit(size_t gpu, unsigned *milliwatts) {
    return *milliwatts = get(LIVE "watts", gpu, 700) * 1000, 0;
}

int nvmlDeviceSetPowerManagementLimit(size_t gpu, unsigned milliwatts) {
    return set(LIVE "watts", gpu, milliwatts / 1000);
}

int nvmlDeviceGetPowerManagementLimitConstraints(size_t gpu, unsigned *least, unsigned *most) {
    return *least = 200000, *most = 700000, 0;
}

int nvmlDeviceGetEccMode(size_t gpu, unsigned *now, unsigned *next) {
    return *now = get(LIVE "ecc", gpu, 0), *next = get(KEPT "ecc", gpu, 0), 0;
}

int nvmlDeviceSetEccMode(size_t gpu, unsigned on) { return set(KEPT "ecc", gpu, on); }
