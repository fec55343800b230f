/* Stand-in for libnvidia-ml.so.1, so that the real pynvml has hardware to talk to. It has two GPUs.
 * Files in LIVE set their number and what they are doing.
 * STAND_IN_NVML is "healthy", "lost", "mismatch", "unloaded", "hang", "crash", "geforce", or one of the
 * faults of the second GPU that are named below. Without that variable it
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

int nvmlDeviceGetCount_v2(unsigned *count) { return *count = get(LIVE "count", 0, 2), 0; }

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

int nvmlDeviceGetName(size_t gpu, char *name, unsigned size) {
    return snprintf(name, size, is("geforce") ? "Stand-in GeForce" : "Stand-in H100 SXM") < 0;
}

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

/* Health. A GeForce card answers "not supported" for what only a data centre's has. */
#define SICK(mode) (is(mode) && gpu == 2)
#define LARGE_CARDS_ONLY (is("geforce") ? 3 : 0)

struct field {
    unsigned id, scope;
    long long timestamp, latency;
    unsigned type, status;
    unsigned long long value;
};

struct process {
    unsigned pid;
    unsigned long long memory;
    unsigned gpu_instance, compute_instance;
};

struct fabric {
    char cluster[16];
    unsigned status, clique;
    unsigned char state;
};

int nvmlDeviceGetFieldValues(size_t gpu, int count, struct field *field) {
    field->status = LARGE_CARDS_ONLY;
    field->value = field->id == 230 ? SICK("recovery") : SICK("hot-memory") ? 99 : 50;
    return 0;
}

int nvmlDeviceGetTotalEccErrors(size_t gpu, unsigned is_uncorrected, unsigned counter, unsigned long long *count) {
    while (SICK("hang-later"))
        pause();
    *count = is_uncorrected ? SICK("ecc") : 12;
    return SICK("no-permission") ? 4 : SICK("needs-reset") ? 16 : LARGE_CARDS_ONLY;
}

int nvmlDeviceGetRemappedRows(size_t gpu, unsigned *corrected, unsigned *rows, unsigned *pending, unsigned *failed) {
    return *corrected = 0, *rows = 1, *pending = SICK("remap"), *failed = SICK("remap-failed"), LARGE_CARDS_ONLY;
}

int nvmlDeviceGetRetiredPagesPendingStatus(size_t gpu, unsigned *pending) { return 3; }

int nvmlDeviceGetCurrentClocksEventReasons(size_t gpu, unsigned long long *reasons) {
    return *reasons = SICK("brake") ? 0x88 : get(LIVE "reasons", gpu, 0x4 /* the power cap */), 0;
}

int nvmlDeviceGetTemperature(size_t gpu, unsigned sensor, unsigned *now) {
    return *now = SICK("hot") ? 90 : get(LIVE "celsius", gpu, 60), 0;
}

int nvmlDeviceGetTemperatureThreshold(size_t gpu, unsigned kind, unsigned *limit) {
    return *limit = (unsigned[]){92, 89, 95, 87}[kind], 0;
}

int nvmlDeviceGetCurrPcieLinkWidth(size_t gpu, unsigned *lanes) {
    return *lanes = SICK("narrow") || SICK("idle") || SICK("geforce") ? 8 : 16, 0;
}

int nvmlDeviceGetMaxPcieLinkWidth(size_t gpu, unsigned *lanes) { return *lanes = 16, 0; }

int nvmlDeviceGetPcieReplayCounter(size_t gpu, unsigned *count) { return *count = SICK("replays") ? 5000 : 9, 0; }

int nvmlDeviceGetPerformanceState(size_t gpu, unsigned *state) { return *state = SICK("idle") ? 8 : 0, 0; }

int nvmlDeviceGetNvLinkState(size_t gpu, unsigned link, unsigned *is_up) {
    *is_up = !(is("mig") || (SICK("nvlink") && link == 3));
    return link >= 18 ? 2 : LARGE_CARDS_ONLY;
}

int nvmlDeviceGetGpuFabricInfo(size_t gpu, struct fabric *fabric) {
    fabric->state = is("geforce") ? 0 : SICK("fabric") ? 2 : 3;
    return LARGE_CARDS_ONLY;
}

int nvmlDeviceGetGpuFabricInfoV(size_t gpu, unsigned *fabric) {
    fabric[7] = 3, fabric[8] = 1 << 4; /* its state and its health */
    return SICK("route") ? 0 : 25; /* the others' driver is too old */
}

int nvmlDeviceGetUtilizationRates(size_t gpu, unsigned *rates) { return rates[0] = rates[1] = get(LIVE "load", gpu, 0), 0; }

int nvmlDeviceGetPowerUsage(size_t gpu, unsigned *milliwatts) {
    return *milliwatts = get(LIVE "power", gpu, 70) * 1000, 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(size_t gpu, unsigned *count, struct process *process) {
    unsigned pid = SICK("leftover") ? 4242 : get(LIVE "pid", gpu, 0);
    *count = pid != 0;
    if (*count && process)
        *process = (struct process){pid, (unsigned long long)get(LIVE "mebibytes", gpu, 0) << 20};
    return *count && !process ? 7 /* ask again with room */ : 0;
}

int nvmlDeviceGetMemoryInfo(size_t gpu, unsigned long long *sizes) {
    sizes[2] = (unsigned long long)get(LIVE "mebibytes", gpu, 0) << 20; /* after the total and the free */
    return *sizes = (is("geforce") ? 24ULL : 80ULL) << 30, 0;
}

int nvmlDeviceGetBAR1MemoryInfo(size_t gpu, unsigned long long *sizes) {
    return *sizes = SICK("small-bar") || is("geforce") ? 1ULL << 28 : 1ULL << 37, 0;
}

int nvmlDeviceGetMigMode(size_t gpu, unsigned *now, unsigned *next) {
    return *now = *next = is("mig"), LARGE_CARDS_ONLY;
}

int nvmlDeviceGetVbiosVersion(size_t gpu, char *out, unsigned size) { return snprintf(out, size, "96.00") < 0; }

int nvmlDeviceGetCudaComputeCapability(size_t gpu, int *major, int *minor) { return *major = 9, *minor = 0; }
