// Runs a grid one block at a time, with a fiber for each thread.
//
// A warp runs as far as it can before the next one starts, and so does a lane. That is the greatest
// skew a GPU allows, so a missing barrier gives wrong values. Successive blocks take their threads
// in opposite orders, to expose a late reader as well as a late writer.
#include <cuda_runtime.h>
#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>

dim3 gridDim, blockDim, blockIdx, threadIdx;

namespace {

constexpr int kWarp = 32, kMostThreads = 1024, kDevices = 256, kFirstStream = 1000;
constexpr std::size_t kStackBytes = 1 << 16;

enum class State { ready, at_shuffle, at_barrier, done };

struct Fiber {
  ucontext_t context;
  char* stack;
  State state;
  int line;
  double sent, received;
  int gap;
};

struct Trap {};

Fiber fibers[kMostThreads];
Fiber* current;
ucontext_t scheduler;
const void* scheduler_stack;
std::size_t scheduler_bytes;
const std::function<void()>* body;
cudaError_t fault;
int device;
bool reversed;

void suspend(State state) {
  current->state = state;
  void* frames;
  __sanitizer_start_switch_fiber(&frames, scheduler_stack, scheduler_bytes);
  swapcontext(&current->context, &scheduler);
  __sanitizer_finish_switch_fiber(frames, &scheduler_stack, &scheduler_bytes);
}

// After a fault, a waiting thread unwinds when it is resumed, which leaves its fiber reusable.
void wait(State state) {
  suspend(state);
  if (fault) throw Trap{};
}

void serve() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_bytes);
  for (;;) {
    try {
      if (!fault) (*body)();
    } catch (const Trap&) {
    }
    suspend(State::done);
  }
}

void resume(int thread) {
  current = &fibers[thread];
  if (!current->stack) {
    current->stack = new char[kStackBytes];
    getcontext(&current->context);
    current->context.uc_stack = {current->stack, 0, kStackBytes};
    makecontext(&current->context, serve, 0);
    current->context.uc_stack = {};  // or the sanitizer forgets the stack's guards at each switch
  }
  threadIdx = dim3(thread % blockDim.x, thread / blockDim.x % blockDim.y,
                   thread / (blockDim.x * blockDim.y));
  void* frames;
  __sanitizer_start_switch_fiber(&frames, current->stack, kStackBytes);
  swapcontext(&scheduler, &current->context);
  __sanitizer_finish_switch_fiber(frames, nullptr, nullptr);
}

int in_turn(int index, int count) { return reversed ? count - 1 - index : index; }

int count(int first, int size, State state) {
  return std::count_if(fibers + first, fibers + first + size,
                       [&](const Fiber& fiber) { return fiber.state == state; });
}

// Returns when each lane is at a barrier or done.
void run_warp(int first, int lanes) {
  while (!fault) {
    for (int lane = 0; lane < lanes; ++lane) {
      const int thread = first + in_turn(lane, lanes);
      if (fibers[thread].state == State::ready) resume(thread);
    }
    if (fault || count(first, lanes, State::ready)) continue;
    const int shuffling = count(first, lanes, State::at_shuffle);
    if (shuffling == 0) return;
    if (shuffling != kWarp) {
      fault = shimErrorDivergence;
      return;
    }
    for (int lane = 0; lane < kWarp; ++lane) {
      Fiber& fiber = fibers[first + lane];
      fiber.received = fibers[first + (lane ^ fiber.gap) % kWarp].sent;
      fiber.state = State::ready;
    }
  }
}

void run_block(int threads) {
  const int warps = (threads + kWarp - 1) / kWarp;
  reversed = !reversed;
  while (!fault) {
    for (int thread = 0; thread < threads; ++thread) fibers[thread].state = State::ready;
    for (int warp = 0; warp < warps; ++warp) {
      const int first = in_turn(warp, warps) * kWarp;
      run_warp(first, std::min(kWarp, threads - first));
    }
    if (fault || count(0, threads, State::done) == threads) break;
    const bool together = std::all_of(fibers, fibers + threads, [](const Fiber& fiber) {
      return fiber.state == State::at_barrier && fiber.line == fibers[0].line;
    });
    if (!together) fault = shimErrorDivergence;
  }
  for (int thread = 0; thread < threads; ++thread) {
    if (fibers[thread].state != State::done) resume(thread);
  }
}

bool is_current(cudaStream_t stream) {
  return reinterpret_cast<std::intptr_t>(stream) == kFirstStream + device;
}

}  // namespace

cudaError_t shim::run(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  if (!is_current(config.stream)) return cudaErrorInvalidResourceHandle;
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  const std::uint64_t threads = std::uint64_t{blockDim.x} * blockDim.y * blockDim.z;
  if (threads == 0 || threads > kMostThreads || blockDim.z > 64 || gridDim.x - 1 >= 0x7fffffff ||
      gridDim.y - 1 >= 0xffff || gridDim.z - 1 >= 0xffff) {
    return cudaErrorInvalidConfiguration;
  }
  body = &kernel;
  fault = cudaSuccess;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z) {
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < gridDim.x && !fault; ++blockIdx.x) run_block(threads);
    }
  }
  return fault;
}

double shim::exchange(double value, int gap) {
  current->sent = value;
  current->gap = gap;
  wait(State::at_shuffle);
  return current->received;
}

void __syncthreads(int line) {
  current->line = line;
  wait(State::at_barrier);
}

void __trap() {
  fault = cudaErrorLaunchFailure;
  throw Trap{};
}

int atomicMax(int* address, int value) {
  const int old = *address;
  *address = std::max(old, value);
  wait(State::ready);
  return old;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kDevices;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= kDevices) return cudaErrorInvalidDevice;
  device = index;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int index) {
  *value = index + 1;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int byte, std::size_t size, cudaStream_t stream) {
  if (!is_current(stream)) return cudaErrorInvalidResourceHandle;
  std::memset(data, byte, size);
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t status) {
  static const char* const messages[] = {
      "no error",       "invalid configuration", "invalid device",
      "invalid stream", "the kernel trapped",    "threads diverged at a barrier or a shuffle",
  };
  return messages[status];
}
