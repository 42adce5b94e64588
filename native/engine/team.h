// The process's one pool of threads. A call leases a team from it: its own thread, some workers, and memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "engine/buffer.h"

namespace octavo {

struct Worker;

// Asked now and then, on the calling thread, whether a long call should stop. It must not throw.
using StopCheck = bool (*)();
struct Stopped {};

class Team {
 public:
  int size() const { return size_; }

  // Runs task(index, seat) for each index below `count`; `seat` tells the team's threads apart. Each seat
  // starts on its own consecutive share, so data stays in one core's cache from step to step, and then takes
  // from the ends of the others'. Nobody waits for a worker that has yet to wake. Tasks must not throw.
  template <class Task>
  void for_each(int64_t count, const Task& task) {
    if (size_ == 1 || count == 1) {
      for (int64_t index = 0; index < count; ++index) {
        task(index, 0);
        if (index % kTasksPerCheck == kTasksPerCheck - 1) stop_if_asked();
      }
      return;
    }
    share_out(count, &task, [](const void* erased, int64_t index, int seat) {
      (*static_cast<const Task*>(erased))(index, seat);
    });
  }

  // Runs work(begin, end, seat) over ranges that cover `count` items of about `item_size` elements each.
  template <class Work>
  void for_ranges(int64_t count, int64_t item_size, const Work& work) {
    // The most is so that a call can be stopped.
    constexpr int64_t kLeastElements = 2048, kMostElements = 1 << 16, kRangesPerSeat = 8;
    const int64_t size = std::max<int64_t>(item_size, 1);
    const int64_t step = std::max<int64_t>(
        1, std::clamp(count / (kRangesPerSeat * size_), kLeastElements / size, kMostElements / size));
    for_each((count + step - 1) / step,
             [&](int64_t index, int seat) { work(index * step, std::min(count, (index + 1) * step), seat); });
  }

  // Throws Stopped if the call's check says so. Tasks that are left are then not run.
  void stop_if_asked();

  // What a seat keeps between the tasks of one step.
  struct alignas(64) Scratch {
    Buffer buffer;
    int64_t holds = -1;  // the step's own name for what the buffer was last filled with

    // True if the caller must fill the buffer with `content` now.
    bool switch_to(int64_t content) { return std::exchange(holds, content) != content; }
  };

  // Gives every seat `bytes` of scratch that holds nothing.
  void reserve_scratch(size_t bytes);
  Scratch& scratch(int seat) { return scratch_[seat]; }

  // One of the arena's slots, grown to `bytes`. A plan's intermediate values live in these.
  std::byte* slot(size_t index, size_t bytes);

 private:
  friend class Pool;
  friend class TeamLease;
  friend struct Worker;
  using Erased = void (*)(const void*, int64_t, int);

  static constexpr int64_t kTasksPerCheck = 16;

  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};  // first index in the low half, end in the high half
  };

  bool is_asked_to_stop();
  void seat_threads(int size);
  void share_out(int64_t count, const void* task, Erased run);
  void drain(int seat);
  void serve(int seat);
  void trim_memory();

  int size_ = 1;
  std::vector<Worker*> workers_;
  std::unique_ptr<Share[]> shares_;
  std::vector<Scratch> scratch_;
  std::vector<Buffer> arena_;
  StopCheck stop_check_ = nullptr;
  std::chrono::steady_clock::time_point next_check_;

  alignas(64) std::atomic<uint64_t> jobs_posted_{0};
  std::atomic<bool> dismissed_{false}, stopping_{false};
  const void* task_ = nullptr;
  Erased run_ = nullptr;
  alignas(64) std::atomic<int64_t> unfinished_{0};
};

// Holds a team of up to `threads` for a scope. All leases together keep at most max(cpus, threads) threads
// busy, so models and callers share the machine. It waits while no CPU at all is free.
class TeamLease {
 public:
  TeamLease(int threads, int cpus, StopCheck stop_check = nullptr);
  TeamLease(const TeamLease&) = delete;
  ~TeamLease();

  Team& team() const { return *team_; }

 private:
  Team* team_;
};

}  // namespace octavo
