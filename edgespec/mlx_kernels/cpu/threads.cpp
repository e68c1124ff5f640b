#include "threads.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

namespace edgespec {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kSpins = 2000;  // some tens of microseconds, after which a waiting thread offers its core to others
// Longer than Python takes between two rounds. A worker that slept would often wake on the core of the thread it helps.
constexpr auto kStayAwake = std::chrono::milliseconds(3);

int physical_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return std::thread::hardware_concurrency();
  std::set<std::string> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::string siblings = std::to_string(cpu);
    std::ifstream("/sys/devices/system/cpu/cpu" + siblings + "/topology/thread_siblings_list") >> siblings;
    cores.insert(siblings);
  }
  return cores.size();
}

// The tightest CPU quota, in cores, of this process's control group and those above it.
int quota_cores() {
  double cores = kMaxThreads;
  auto limit = [&](std::istream& quotas, std::istream& periods) {
    double quota, period;
    if (quotas >> quota && periods >> period && quota > 0) cores = std::min(cores, std::ceil(quota / period));
  };
  std::ifstream quota("/sys/fs/cgroup/cpu/cpu.cfs_quota_us"), period("/sys/fs/cgroup/cpu/cpu.cfs_period_us");
  limit(quota, period);
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (!line.starts_with("0::/")) continue;
    for (std::filesystem::path group = line.substr(3);; group = group.parent_path()) {
      std::ifstream both("/sys/fs/cgroup" + group.string() + "/cpu.max");
      limit(both, both);
      if (!group.has_relative_path()) break;
    }
  }
  return cores;
}

void relax(int spins) {
  if (spins > kSpins) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Each thread has a share of consecutive tasks, so that it reads memory in one stream. It takes them from the front,
// and then takes other threads' from the back. So a worker that is asleep or has no core delays nobody.
class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {
    try {
      for (int self = 1; self < threads; ++self) std::thread([this, self] { serve(self); }).detach();
    } catch (const std::system_error&) {
      // The threads that did start take the shares of those that did not.
    }
  }

  // False if the pool is in use.
  bool run(int count, void (*task)(const void*, int), const void* context) {
    if (busy_.exchange(true)) return false;
    task_ = task, context_ = context, unfinished_ = count;
    const int64_t threads = shares_.size();
    for (int64_t i = 0; i < threads; ++i) {
      shares_[i].range.store({int(count * i / threads), int(count * (i + 1) / threads)}, std::memory_order_release);
    }
    ++generation_;
    if (sleepers_ > 0) generation_.notify_all();
    work(0);
    for (int spins = 0; unfinished_ > 0; spins += spins <= kSpins) relax(spins);
    busy_ = false;
    return true;
  }

 private:
  struct alignas(8) Range {
    int begin, end;
  };
  struct alignas(128) Share {
    std::atomic<Range> range;
  };

  void work(size_t self) {
    int done = 0;
    for (size_t i = 0; i < shares_.size(); ++i) {
      auto& range = shares_[(self + i) % shares_.size()].range;
      for (Range left = range; left.begin < left.end; left = range) {
        Range rest = i == 0 ? Range{left.begin + 1, left.end} : Range{left.begin, left.end - 1};
        if (!range.compare_exchange_weak(left, rest)) continue;
        task_(context_, i == 0 ? left.begin : rest.end);
        ++done;
      }
    }
    if (done) unfinished_ -= done;
  }

  [[noreturn]] void serve(int self) {
    for (;;) {
      const int seen = generation_;
      work(self);
      const auto bedtime = std::chrono::steady_clock::now() + kStayAwake;
      for (int spins = 0; generation_ == seen; ++spins) {
        relax(spins);
        if (spins > kSpins && std::chrono::steady_clock::now() > bedtime) {
          ++sleepers_;
          generation_.wait(seen);
          --sleepers_;
        }
      }
    }
  }

  std::vector<Share> shares_;
  alignas(128) std::atomic<int> generation_ = 0;
  void (*task_)(const void*, int) = nullptr;
  const void* context_ = nullptr;
  alignas(128) std::atomic<int> unfinished_ = 0;
  alignas(128) std::atomic<int> sleepers_ = 0;
  std::atomic<bool> busy_ = false;
};

}  // namespace

int thread_count() {
  static const int count = [] {
    const char* setting = std::getenv("EDGESPEC_THREADS");
    const int asked = setting ? std::atoi(setting) : 0;
    return std::clamp(asked > 0 ? asked : std::min(physical_cores(), quota_cores()), 1, kMaxThreads);
  }();
  return count;
}

void run_tasks(int count, void (*task)(const void*, int), const void* context) {
  static Pool& pool = *new Pool(thread_count());  // never destroyed, since its workers outlive main
  if (count > 1 && thread_count() > 1 && pool.run(count, task, context)) return;
  for (int index = 0; index < count; ++index) task(context, index);
}

}  // namespace edgespec
