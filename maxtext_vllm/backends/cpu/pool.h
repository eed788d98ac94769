// A parallel loop for tasks of tens of microseconds.
//
// A decode step makes some 250 kernel calls, and waking a sleeping thread costs as much as one
// of them. So these workers stay awake between calls, and sleep once the steps stop.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>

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

  void Start(int threads) {
    for (; threads_ < threads; ++threads_) std::thread([this] { Work(); }).detach();
  }

  int threads() const { return threads_; }

  void For(int64_t count, const std::function<void(int64_t)>& task) {
    std::unique_lock<std::mutex> owner(busy_, std::try_to_lock);
    if (count <= 1 || !owner) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    caller_cpu_ = CurrentCpu();
    task_ = &task;
    count_ = count;
    finished_ = 0;
    unclaimed_ = count;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(bed_);
      alarm_.notify_all();
    }
    Drain();
    while (finished_ < count) std::this_thread::yield();
  }

 private:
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

  // A claim pins task_ and count_: For cannot return until the claimed task has finished.
  void Drain() {
    for (int64_t left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      (*task_)(count_ - left);
      ++finished_;
      left = unclaimed_;
    }
  }

  void Work() {
    using Clock = std::chrono::steady_clock;
    for (;;) {
      LeaveCpu(caller_cpu_);
      Drain();
      const auto bedtime = Clock::now() + std::chrono::microseconds(500);
      while (unclaimed_ == 0 && Clock::now() < bedtime) std::this_thread::yield();
      if (unclaimed_ > 0) continue;
      std::unique_lock<std::mutex> lock(bed_);
      ++sleepers_;
      alarm_.wait(lock, [this] { return unclaimed_ > 0; });
      --sleepers_;
    }
  }

  int threads_ = 1;
  const std::function<void(int64_t)>* task_ = nullptr;
  int64_t count_ = 0;
  std::atomic<int64_t> unclaimed_{0}, finished_{0};
  std::atomic<int> sleepers_{0}, caller_cpu_{-1};
  std::mutex busy_, bed_;
  std::condition_variable alarm_;
};

}  // namespace maxtext
