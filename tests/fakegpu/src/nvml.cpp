// Stands in for NVML, which does not obey CUDA_VISIBLE_DEVICES. Its calls open no context, and are not counted.
//
// All processes of a host must see a GPU's faults, so they lie in a file, one to a line: "GPU KIND VALUE".
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <set>

#include "device.h"

using namespace fakegpu;

namespace {

enum { kOk = 0, kInvalidArgument = 2, kNotSupported = 3, kNotFound = 6, kTimeout = 10, kGpuIsLost = 15 };
constexpr unsigned long long kXidEvent = 0x8;
constexpr unsigned kRecoveryAction = 230;
constexpr int kParts = 100;  // the handles of MIG instances begin here

struct Fault {
  int gpu;
  std::string kind;
  unsigned long long value;
};

struct EventSet {
  size_t next;  // it gets no fault from before it was made
  std::set<int> gpus;
};

struct EventData {
  void* device;
  unsigned long long type, data;
  unsigned gpu_instance, compute_instance;
};

struct FieldValue {
  unsigned id, scope;
  long long time, latency;
  unsigned type, result;
  unsigned long long value;
};

int gpu_with_number(int number) { return setting("FAKEGPU_NVML_ORDER") == "reversed" ? physical_device_count() - 1 - number : number; }
std::string fault_file() { return setting("FAKEGPU_FAULTS"); }
void* handle_of(intptr_t gpu) { return reinterpret_cast<void*>(gpu + 1); }
int gpu_of(void* handle) { return reinterpret_cast<intptr_t>(handle) - 1; }

std::vector<Fault> faults() {
  std::vector<Fault> found;
  std::ifstream file(fault_file());
  for (Fault fault; file >> fault.gpu >> fault.kind >> fault.value;) found.push_back(fault);
  return found;
}

unsigned long long total(void* handle, const char* kind) {
  unsigned long long sum = 0;
  for (const Fault& fault : faults())
    if (fault.gpu == gpu_of(handle) && fault.kind == kind) sum += fault.value;
  return sum;
}

int state_of(void* handle) {
  while (total(handle, "hang")) sleep(1);
  return total(handle, "lost") ? kGpuIsLost : kOk;
}

}  // namespace

#define ANSWERS(signature, ...) \
  API int signature { return __VA_ARGS__; }
ANSWERS(nvmlInit(), kOk)
ANSWERS(nvmlInit_v2(), kOk)
ANSWERS(nvmlInitWithFlags(), kOk)
ANSWERS(nvmlShutdown(), kOk)
ANSWERS(nvmlDeviceGetCount_v2(int* count), *count = physical_device_count(), kOk)
ANSWERS(nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device), *device = handle_of(0), kOk)
ANSWERS(nvmlSystemGetCudaDriverVersion_v2(int* version), *version = 13020, kOk)
ANSWERS(nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count), *count = 0)
ANSWERS(nvmlDeviceGetGpuFabricInfoV(), kNotSupported)
ANSWERS(nvmlDeviceGetNvLinkRemoteDeviceType(), kNotSupported)
ANSWERS(nvmlDeviceGetNvLinkRemotePciInfo_v2(), kNotSupported)

ANSWERS(nvmlDeviceGetHandleByIndex_v2(int number, void** device), number < physical_device_count() ? state_of(*device = handle_of(gpu_with_number(number))) : kInvalidArgument)
ANSWERS(nvmlDeviceGetUUID(void* device, char* uuid, unsigned size), snprintf(uuid, size, "GPU-fa4e000%d-0000-0000-0000-000000000000", gpu_of(device)), state_of(device))
ANSWERS(nvmlDeviceGetDeviceHandleFromMigDeviceHandle(void* part, void** device), gpu_of(part) < kParts ? kInvalidArgument : (*device = handle_of(gpu_of(part) - kParts), kOk))
ANSWERS(nvmlDeviceGetTotalEccErrors(void* device, int is_uncorrected, int, unsigned long long* count), *count = is_uncorrected ? total(device, "ecc") : 0, state_of(device))
ANSWERS(nvmlDeviceGetRemappedRows(void* device, unsigned*, unsigned*, unsigned*, unsigned* failed), *failed = total(device, "remap"), state_of(device))
ANSWERS(nvmlDeviceGetUtilizationRates(void* device, unsigned* percent), percent[0] = percent[1] = total(device, "utilization"), state_of(device))
ANSWERS(nvmlDeviceGetCurrentClocksThrottleReasons(void* device, unsigned long long* reasons), *reasons = total(device, "throttle"), state_of(device))

API int nvmlDeviceGetHandleByUUID(const char* uuid, void** device) {
  int gpu;
  if (sscanf(uuid, "GPU-fa4e000%d", &gpu) == 1) return *device = handle_of(gpu), kOk;
  if (sscanf(uuid, "MIG-fa4e010%d", &gpu) == 1) return *device = handle_of(kParts + gpu), kOk;
  return kNotFound;
}

API int nvmlDeviceGetFieldValues(void* device, int count, FieldValue* fields) {
  for (FieldValue* field = fields; field < fields + count; field++) {
    field->result = field->id == kRecoveryAction ? kOk : kNotSupported;
    field->value = total(device, "recovery");
  }
  return state_of(device);
}

ANSWERS(nvmlEventSetCreate(EventSet** events), *events = new EventSet{faults().size(), {}}, kOk)
ANSWERS(nvmlEventSetFree(EventSet* events), delete events, kOk)

API int nvmlDeviceRegisterEvents(void* device, unsigned long long types, EventSet* events) {
  if (types & kXidEvent) events->gpus.insert(gpu_of(device));
  return state_of(device);
}

API int nvmlEventSetWait_v2(EventSet* events, EventData* event, unsigned milliseconds) {
  for (std::vector<Fault> all = faults(); events->next < all.size();) {
    const Fault& fault = all[events->next++];
    if (fault.kind != "xid" || !events->gpus.count(fault.gpu)) continue;
    *event = {handle_of(fault.gpu), kXidEvent, fault.value, ~0u, ~0u};
    return kOk;
  }
  usleep(1000 * milliseconds);
  return kTimeout;
}

// For python/fakegpu.py.
API void fakegpu_add_fault(const char* kind, unsigned value) {
  std::ofstream(fault_file(), std::ios::app) << visible_devices()[current_device()] << ' ' << kind << ' ' << value << std::endl;
}
