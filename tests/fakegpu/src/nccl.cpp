// Stands in for libnccl.so.2. A call returns at once, and holds its stream until the peers come.
#include <glob.h>
#include <unistd.h>

#include <cstring>
#include <random>
#include <thread>

#include "comm.h"

using namespace fakegpu;

namespace {

struct UniqueId {
  char text[128];
};
struct Config {
  size_t size;
  unsigned magic, version;
  int blocking;
};

thread_local int group_depth = 0;
thread_local std::vector<Call> grouped;
char last_warning[512];

template <class... Values>
void warn(const char* format, Values... values) {
  snprintf(last_warning, sizeof last_warning, format, values...);
  if (setting("NCCL_DEBUG").empty()) return;
  std::string path = setting("NCCL_DEBUG_FILE");
  char host[64] = "";
  gethostname(host, sizeof host - 1);
  if (size_t at = path.find("%h"); at != path.npos) path.replace(at, 2, host, strcspn(host, "."));
  if (size_t at = path.find("%p"); at != path.npos) path.replace(at, 2, std::to_string(getpid()));
  FILE* file = path.empty() ? nullptr : fopen(path.c_str(), "a");
  fprintf(file ? file : stdout, "\n%s:%d:%d [%d] fake.cc:1 NCCL WARN %s\n", host, getpid(), gettid(), current_device(), last_warning);
  file ? fclose(file) : fflush(stdout);
}

// That of the wheel which was installed with torch.
int version() {
  if (!setting("FAKEGPU_NCCL_VERSION").empty()) return stoi(setting("FAKEGPU_NCCL_VERSION"));
  int major = 2, minor = 32, patch = 3;
  glob_t found{};
  if (!glob((torch_folder() + "/../nvidia_nccl_*.dist-info").c_str(), 0, nullptr, &found))
    sscanf(strrchr(found.gl_pathv[0], '/'), "%*[^-]-%d.%d.%d", &major, &minor, &patch);
  globfree(&found);
  return major * 10000 + minor * 100 + patch;
}

// Runs `work` now, or for a non-blocking communicator on a thread.
int in_its_mode(Comm* comm, std::function<int()> work) {
  if (comm->blocking) return comm->state = work();
  comm->state = kInProgress;
  std::thread([=] { current_device() = comm->device, comm->state = work(); }).detach();
  return kInProgress;
}

int launch_calls(Comm* comm, const std::vector<Call>& calls) {
  if (!connect_for(*comm, calls)) return kInternalError;
  if (has_failed()) return warn("%s", sticky_error() == 214 ? "Cuda failure 214 'uncorrectable ECC error encountered'" : "Cuda failure 700 'an illegal memory access was encountered'"), kCudaError;
  for (std::vector<Call> rest = calls; !rest.empty();) {
    Stream* stream = rest[0].stream;
    auto others = std::stable_partition(rest.begin(), rest.end(), [&](Call& c) { return c.stream == stream; });
    Stream::Point done = stream->enqueue([comm, own = std::vector<Call>(rest.begin(), others), before = comm->latest()] {
      before.wait();
      run_kernel(*comm, own);
    });
    rest.erase(rest.begin(), others);
    Lock lock(comm->mutex);
    comm->last = done;
  }
  return kOk;
}

int launch_group() {
  int result = kOk;
  for (std::vector<Call> rest = std::exchange(grouped, {}); !rest.empty();) {
    Comm* comm = rest[0].comm;
    auto others = std::stable_partition(rest.begin(), rest.end(), [&](Call& c) { return c.comm == comm; });
    std::vector<Call> calls(rest.begin(), others);
    rest.erase(rest.begin(), others);
    // A lone rank's collective is a plain copy, and NCCL starts no thread for it.
    bool is_now = comm->blocking || comm->size == 1;
    result = is_now ? launch_calls(comm, calls) : in_its_mode(comm, [=] { return launch_calls(comm, calls); });
    if (result != kOk && result != kInProgress) break;
  }
  return result;
}

int check(Comm* comm, int root, int op) {
  if (!comm || root < 0 || root >= comm->size || op > kAverage) return warn("%s", "invalid communicator, rank or reduction"), kInvalidArgument;
  if (comm->state != kOk || comm->is_aborted()) return warn("%s", "the communicator is not ready, or is gone"), kInvalidArgument;
  return kOk;
}

void add(Kind kind, const void* from, void* to, size_t count, int type, int op, int root, Comm* comm, void* stream) {
  int device = std::exchange(current_device(), comm->device);
  grouped.push_back({kind, from, to, count, type, op, root, comm, Stream::of(stream)});
  current_device() = device;
}

int issue(Kind kind, const void* from, void* to, size_t count, int type, int op, int root, Comm* comm, void* stream) {
  if (int error = check(comm, root, op)) return error;
  if (count || kind >= kSend) add(kind, from, to, count, type, op, root, comm, stream);
  return group_depth ? kOk : launch_group();
}

// All-to-all, gather and scatter are sends and receives, and connect and wait as those do.
enum Pattern { kAllToAll, kGather, kScatter };
int issue(Pattern pattern, const void* from, void* to, size_t count, int type, int root, Comm* comm, void* stream) {
  if (int error = check(comm, root, 0)) return error;
  auto flows = [&](int source, int target) { return pattern == kAllToAll || root == (pattern == kGather ? target : source); };
  for (int peer = 0; count && peer < comm->size; peer++) {
    size_t offset = peer * count * size_of(type);
    if (flows(comm->rank, peer)) add(kSend, (const char*)from + offset * (pattern != kGather), nullptr, count, type, 0, peer, comm, stream);
    if (flows(peer, comm->rank)) add(kRecv, nullptr, (char*)to + offset * (pattern != kScatter), count, type, 0, peer, comm, stream);
  }
  return group_depth ? kOk : launch_group();
}

// Since 2.30 at the latest every rank refuses, in other words, and a switch allows it.
int refuse_shared_gpu(Comm* comm, const std::vector<std::string>& places) {
  if (version() >= 23000) {
    if (setting("NCCL_MULTI_RANK_GPU_ENABLE") == "1" || std::set(places.begin(), places.end()).size() == places.size()) return kOk;
    return warn("%s", "Multiple Ranks are using the same GPU/Partition. Set NCCL_MULTI_RANK_GPU_ENABLE=1 to enable this configuration."), kInvalidUsage;
  }
  for (int peer = 0; peer < comm->size; peer++)
    if (peer != comm->rank && places[peer] == places[comm->rank])
      return warn("Duplicate GPU detected : rank %d and rank %d both on CUDA device %x000", comm->rank, peer, visible_devices().at(comm->device) + 1), kInvalidUsage;
  return kOk;
}

int join(Comm* comm) {
  if (!comm->connect()) return kSystemError;
  std::string host = setting("NCCL_HOSTID", setting("SAFEDIST_HOST").c_str()) + "/";
  std::vector<std::string> places;
  for (int peer = 0; peer < comm->size; peer++) comm->send(peer, kHello, host + std::to_string(visible_devices().at(comm->device)));
  for (int peer = 0; peer < comm->size; peer++) {
    auto place = comm->take(peer, kHello);
    if (!place) return kSystemError;
    comm->is_local.push_back(place->rfind(host, 0) == 0);
    places.push_back(*place);
  }
  if (int error = refuse_shared_gpu(comm, places)) return error;
  comm->connects_late = version() >= 22200 && setting("NCCL_RUNTIME_CONNECT") != "0";
  return comm->connects_late || connect_ring(*comm) ? kOk : kInternalError;
}

// The progress threads of GIN and RMA, which spin whether or not a call is under way.
bool start_progress_threads() {
  if (setting("FAKEGPU_PROGRESS_THREADS") != "1") return false;
  for (const char* name : {"NCCL GIN Progre", "NCCL RMA Proxy "}) {
    std::thread thread([] {
      while (true) std::this_thread::yield();
    });
    if (setting("NCCL_SET_THREAD_NAME") == "1") pthread_setname_np(thread.native_handle(), name);
    thread.detach();
  }
  return true;
}

Comm* new_comm(std::string id, int rank, int size, bool blocking) {
  open_context(current_device());
  [[maybe_unused]] static bool has_progress_threads = start_progress_threads();
  Comm* comm = new Comm(id, rank, size);  // never freed: threads may still look at it
  std::string forced = setting("NCCL_COMM_BLOCKING");
  comm->blocking = forced == "0" || forced == "1" ? forced == "1" : blocking;
  return comm;
}

int create(Comm** result, std::string id, int rank, int size, bool blocking) {
  Comm* comm = *result = new_comm(id, rank, size, blocking);
  return in_its_mode(comm, [=] { return join(comm); });
}

bool blocks(Config* config) { return !config || config->blocking != 0; }

// Waits for every rank of the parent, with a colour or without. `result` is set only at the end.
int split(Comm* parent, int color, int key, Comm** result, bool blocking) {
  std::vector<std::pair<int, int>> members;
  for (int peer = 0; peer < parent->size; peer++) parent->send(peer, kSplit, std::to_string(color) + " " + std::to_string(key));
  for (int peer = 0, its_color, its_key; peer < parent->size; peer++) {
    auto choice = parent->take(peer, kSplit);
    if (!choice) return kSystemError;
    if (sscanf(choice->c_str(), "%d %d", &its_color, &its_key) == 2 && its_color == color) members.emplace_back(its_key, peer);
  }
  std::string id = parent->id + "." + std::to_string(++parent->splits) + "." + std::to_string(color);
  if (color < 0) return kOk;
  int rank = std::count_if(members.begin(), members.end(), [&](auto it) { return it < std::pair(key, parent->rank); });
  Comm* child = parent->child = new_comm(std::to_string(std::hash<std::string>()(id)), rank, members.size(), blocking);
  child->device = parent->device;
  child->state = join(child);
  parent->child = nullptr;
  __atomic_store_n(result, child, __ATOMIC_RELEASE);
  return child->state;
}

// Waits for this rank's own kernels, and then lets go of its peers.
int finalize(Comm* comm) {
  comm->latest().wait();
  for (int peer : comm->linked) comm->send(peer, kBye, "");
  return kOk;
}

// A peer on this host that has mapped this rank's buffers keeps its proxy thread alive, until that
// peer finalizes, aborts or dies.
void await_linked_peers(Comm* comm) {
  for (int peer : comm->linked)
    if (comm->is_local[peer] && peer != comm->rank) comm->await_farewell(peer);
}

// Its kernels give up, but only when their stream gets to them. Until then peers notice nothing.
void abort_comm(Comm* comm) {
  comm->abort();
  if (Comm* child = comm->child) child->abort();
  comm->latest().wait();
  comm->close();
}

}  // namespace

#define DOES(signature, ...) \
  API int signature {        \
    CALLED();                \
    __VA_ARGS__;             \
    return kOk;              \
  }

// These three reach no device, and are not counted.
API int ncclGetVersion(int* result) { return *result = version(), kOk; }
API const char* ncclGetLastError(Comm*) { return last_warning; }
API const char* ncclGetErrorString(int result) {
  const char* texts[] = {"no error", "unhandled cuda error", "unhandled system error", "internal error",
                         "invalid argument", "invalid usage", "remote process exited or there was a network error",
                         "NCCL operation in progress"};
  return result >= 0 && result <= kInProgress ? texts[result] : "unknown result code";
}

DOES(ncclGetUniqueId(UniqueId* id), *id = {}; snprintf(id->text, sizeof id->text, "%d-%x", getpid(), std::random_device()()))
DOES(ncclCommInitRank(Comm** comm, int size, UniqueId id, int rank), return create(comm, id.text, rank, size, true))
DOES(ncclCommInitRankConfig(Comm** comm, int size, UniqueId id, int rank, Config* config), return create(comm, id.text, rank, size, blocks(config)))
DOES(ncclCommInitRankScalable(Comm** comm, int size, int rank, int, UniqueId* ids, Config* config), return create(comm, ids->text, rank, size, blocks(config)))

API int ncclCommSplit(Comm* parent, int color, int key, Comm** result, Config* config) {
  CALLED();
  if (int error = check(parent, 0, 0)) return error;
  *result = nullptr;
  bool blocking = config ? blocks(config) : parent->blocking;
  int code = in_its_mode(parent, [=] { return split(parent, color, key, result, blocking); });
  return code == kInProgress ? kOk : code;  // only the parent's state tells that it goes on
}

DOES(ncclCommCount(Comm* comm, int* count), *count = comm->size)
DOES(ncclCommUserRank(Comm* comm, int* rank), *rank = comm->rank)
DOES(ncclCommCuDevice(Comm* comm, int* device), *device = comm->device)
DOES(ncclCommRegister(Comm*, void* buffer, size_t, void** handle), *handle = buffer)
DOES(ncclCommDeregister(Comm*, void*))

// Over NVLink or shared memory nothing tells of a dead peer. Over the network, this does.
API int ncclCommGetAsyncError(Comm* comm, int* error) {
  CALLED();
  static bool is_told = setting("FAKEGPU_DEAD_PEER") == "error";
  static std::atomic<bool> has_warned{false};
  *error = is_told && comm->missed_peer >= 0 && comm->state == kOk ? kRemoteError : int(comm->state);
  if (*error == kRemoteError && !has_warned.exchange(true))
    warn("socketProgress: Connection closed by remote peer localhost<%d>", 40000 + comm->missed_peer);
  return kOk;
}

DOES(ncclCommFinalize(Comm* comm), return in_its_mode(comm, [=] { return finalize(comm); }))
// These block on a non-blocking communicator too.
DOES(ncclCommDestroy(Comm* comm), if (comm) finalize(comm), await_linked_peers(comm), comm->close())
DOES(ncclCommAbort(Comm* comm), if (comm) abort_comm(comm))
DOES(ncclCommRevoke(Comm* comm), abort_comm(comm))

DOES(ncclGroupStart(), group_depth++)
DOES(ncclGroupEnd(), return !group_depth ? kInvalidUsage : --group_depth ? kOk : launch_group())

using From = const void*;
using To = void*;
DOES(ncclAllReduce(From a, To b, size_t n, int type, int op, Comm* c, void* s), return issue(kAllReduce, a, b, n, type, op, 0, c, s))
DOES(ncclReduceScatter(From a, To b, size_t n, int type, int op, Comm* c, void* s), return issue(kReduceScatter, a, b, n, type, op, 0, c, s))
DOES(ncclReduce(From a, To b, size_t n, int type, int op, int root, Comm* c, void* s), return issue(kReduce, a, b, n, type, op, root, c, s))
DOES(ncclBroadcast(From a, To b, size_t n, int type, int root, Comm* c, void* s), return issue(kBroadcast, a, b, n, type, 0, root, c, s))
DOES(ncclBcast(To b, size_t n, int type, int root, Comm* c, void* s), return issue(kBroadcast, b, b, n, type, 0, root, c, s))
DOES(ncclGather(From a, To b, size_t n, int type, int root, Comm* c, void* s), return issue(kGather, a, b, n, type, root, c, s))
DOES(ncclScatter(From a, To b, size_t n, int type, int root, Comm* c, void* s), return issue(kScatter, a, b, n, type, root, c, s))
DOES(ncclAllGather(From a, To b, size_t n, int type, Comm* c, void* s), return issue(kAllGather, a, b, n, type, 0, 0, c, s))
DOES(ncclAlltoAll(From a, To b, size_t n, int type, Comm* c, void* s), return issue(kAllToAll, a, b, n, type, 0, c, s))
DOES(ncclSend(From a, size_t n, int type, int peer, Comm* c, void* s), return issue(kSend, a, nullptr, n, type, 0, peer, c, s))
DOES(ncclRecv(To b, size_t n, int type, int peer, Comm* c, void* s), return issue(kRecv, nullptr, b, n, type, 0, peer, c, s))

// The same calls with one more argument, which is ignored.
#define WITH_CONFIG(name) API int name##Config() __attribute__((alias(#name)));
WITH_CONFIG(ncclAllReduce) WITH_CONFIG(ncclReduceScatter) WITH_CONFIG(ncclReduce) WITH_CONFIG(ncclBroadcast)
WITH_CONFIG(ncclGather) WITH_CONFIG(ncclAllGather) WITH_CONFIG(ncclAlltoAll)

// torch links against these, and they refuse.
#define LACKS(name) DOES(name(), warn("the pretend NCCL has no %s", #name); return kInvalidUsage)
LACKS(ncclCommGetUniqueId) LACKS(ncclCommGrow) LACKS(ncclCommInitAll) LACKS(ncclCommMemStats)
LACKS(ncclCommResume) LACKS(ncclCommShrink) LACKS(ncclCommSuspend) LACKS(ncclCommQueryProperties)
LACKS(ncclCommWindowDeregister) LACKS(ncclCommWindowRegister) LACKS(ncclDevCommCreate)
LACKS(ncclDevCommDestroy) LACKS(ncclGetLsaMultimemDevicePointer) LACKS(ncclGetMultimemDeviceLeInfo)
LACKS(ncclGetPeerDeviceLeInfo) LACKS(ncclGetPeerDevicePointer) LACKS(ncclGroupSimulateEnd)
LACKS(ncclMemAlloc) LACKS(ncclMemFree) LACKS(ncclPutSignal) LACKS(ncclRedOpCreatePreMulSum)
LACKS(ncclRedOpDestroy) LACKS(ncclSetEncryption) LACKS(ncclSignal) LACKS(ncclWaitSignal)
LACKS(ncclWinGetUserPtr) LACKS(ncclTeamWorld) LACKS(ncclTeamLsa) LACKS(ncclGetLsaDevicePointer)
