// A parallel loop for tasks of tens of microseconds.
//
// A decode step makes some 250 kernel calls, and waking a sleeping thread costs as much as one
// of them. So these workers stay awake between calls, and sleep once the steps stop.
//
// Each thread has a share of consecutive tasks, and helps with the others' when its own are done.
// A task prefetches for the next one, which gains nothing if another core runs that.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sched.h>
#endif

namespace maxtext {

class Pool {
 public:
  // Never destroyed: the workers may outlive static destructors.
  static Pool& Get() {
    static Pool* pool = new Pool;
    return *pool;
  }

  // The first call decides, and precedes any loop.
  void Start(int threads) {
    if (shares_.size() > 1 || threads <= 1) return;
    shares_ = std::vector<Share>(threads);
    for (int own = 1; own < threads; ++own) std::thread([this, own] { Work(own); }).detach();
  }

  int threads() const { return shares_.size(); }

  void For(int64_t count, const std::function<void(int64_t)>& task) {
    std::unique_lock<std::mutex> owner(busy_, std::try_to_lock);
    if (count <= 1 || !owner) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    caller_cpu_ = CurrentCpu();
    task_ = &task;
    finished_ = 0;
    int64_t first = 0;
    for (int i = 0; i < threads(); ++i) {
      const int64_t end = (count * (i + 1) + threads() - 1) / threads();
      shares_[i].end = end;
      shares_[i].unclaimed = end - first;
      first = end;
    }
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(bed_);
      alarm_.notify_all();
    }
    Drain(0);
    while (finished_ < count) std::this_thread::yield();
  }

 private:
  // The tasks [end - unclaimed, end), on a cache line of their own.
  struct alignas(128) Share {
    std::atomic<int64_t> unclaimed{0};
    int64_t end = 0;
  };

#ifdef __linux__
  static int CurrentCpu() { return sched_getcpu(); }

  // Linux wakes a thread on its waker's processor, and can take a second to move a spinning one.
  static void LeaveCpu(int cpu) {
    cpu_set_t allowed;
    if (cpu < 0 || cpu != CurrentCpu() || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    cpu_set_t others = allowed;
    CPU_CLR(cpu, &others);
    if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
  }
#else
  static int CurrentCpu() { return -1; }
  static void LeaveCpu(int) {}
#endif

  // A claim pins task_ and the shares' ends: For waits until the task is counted.
  void Drain(int own) {
    int64_t done = 0;
    for (int i = 0; i < threads(); ++i) {
      Share& share = shares_[(own + i) % threads()];
      for (int64_t left = share.unclaimed; left > 0;) {
        if (!share.unclaimed.compare_exchange_weak(left, left - 1)) continue;
        (*task_)(share.end - left);
        ++done;
        left = share.unclaimed;
      }
    }
    if (done) finished_ += done;
  }

  void Work(int own) {
    using Clock = std::chrono::steady_clock;
    const auto has_work = [&] { return shares_[own].unclaimed > 0; };
    for (;;) {
      LeaveCpu(caller_cpu_);
      Drain(own);
      const auto bedtime = Clock::now() + std::chrono::microseconds(500);
      while (!has_work() && Clock::now() < bedtime) std::this_thread::yield();
      if (has_work()) continue;
      std::unique_lock<std::mutex> lock(bed_);
      ++sleepers_;
      alarm_.wait(lock, has_work);
      --sleepers_;
    }
  }

  std::vector<Share> shares_ = std::vector<Share>(1);
  const std::function<void(int64_t)>* task_ = nullptr;
  std::atomic<int64_t> finished_{0};
  std::atomic<int> sleepers_{0}, caller_cpu_{-1};
  std::mutex busy_, bed_;
  std::condition_variable alarm_;
};

}  // namespace maxtext
