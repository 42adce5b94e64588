// What a call leases from the pool: its own thread, some workers, and memory. It shares out a step's tasks.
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

class Placement;
class Rehearsal;
class Worker;

// Asked now and then, on the calling thread, whether a long call should stop. It must not throw.
using StopCheck = bool (*)();
struct Stopped {};

class Team {
 public:
  // It changes only between steps, though a seat's thread may be lent to another call at any time.
  int size() const { return size_.load(std::memory_order_relaxed); }

  // Runs task(index, seat) for each index below `count`; `seat` tells the team's threads apart. Each seat
  // starts on its own consecutive share, so data stays in one core's cache from step to step, and then takes
  // from the ends of the others'. Nobody waits for a worker that has yet to wake. Tasks must not throw, nor
  // wait for each other: one may be left until the caller has finished its own.
  template <class Task>
  void for_each(int64_t count, const Task& task) {
    if (size() == 1 || count == 1) {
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
    const int64_t elements = std::max<int64_t>(item_size, 1);
    const int64_t step = std::max<int64_t>(
        1,
        std::clamp(count / (kRangesPerSeat * size()), kLeastElements / elements, kMostElements / elements));
    for_each((count + step - 1) / step,
             [&](int64_t index, int seat) { work(index * step, std::min(count, (index + 1) * step), seat); });
  }

  // Throws Stopped if the call's check says so. Tasks that are left are then not run.
  void stop_if_asked();
  // For a long task on a worker, which may then end early. Only the calling thread may ask the check itself.
  bool is_stopping() const { return stopping_; }

  // What a seat keeps between the tasks of one step.
  struct alignas(128) Scratch {
    Buffer buffer;
    int64_t holds = -1;        // the step's own name for what the buffer was last filled with
    uint64_t reservation = 0;  // the last one under which it was used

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
  friend class Worker;
  using Erased = void (*)(const void*, int64_t, int);

  static constexpr int64_t kTasksPerCheck = 16;

  struct Reservation {
    uint64_t number = 0;
    size_t bytes = 0;
  };
  // All that passes between the caller and one worker in a round of tasks, so no two workers contend unless
  // one steals. Each direction has its own pair of cache lines, since CPUs fetch them in pairs.
  struct alignas(128) Seat {
    std::atomic<uint64_t> range{0};  // its share: the first index in the low half, the end in the high
    std::atomic<const void*> task{nullptr};
    Erased run = nullptr;
    Reservation reservation;
    alignas(128) std::atomic<uint64_t> finished{0};  // all the tasks that its worker has ever run
  };

  void make_seats(int count);
  void set_size(int count);
  void start(StopCheck stop_check);
  void renew_scratch(int seat, const Reservation& reservation);
  void trim_memory();
  bool is_asked_to_stop();

  void share_out(int64_t count, const void* task, Erased run);
  // Runs tasks from `owner`'s share at `seat`, and counts them. The calling thread is no `worker`.
  int64_t drain(int owner, int seat, const Worker* worker);
  void serve(int seat, const Worker& worker);

  void rehearse_for(int seats, Rehearsal& rehearsal);
  void rehearse(int64_t count, int dealt, const void* task, Erased run);

  // Workers read these, which seldom change.
  std::atomic<int> size_{1};
  std::atomic<bool> stopping_{false};
  std::unique_ptr<Seat[]> seats_;
  std::vector<Scratch> scratch_ = std::vector<Scratch>(1);  // a new team is its caller alone
  Placement* placement_ = nullptr;
  int home_cpu_ = -1;

  // Workers read none of these.
  alignas(128) uint64_t owed_ = 0;  // what the workers' `finished` add up to once the round is over
  uint64_t tasks_since_check_ = 0;
  Reservation reservation_;
  int roomy_seats_ = 0;  // the first so many have `roomy_bytes_` of scratch
  size_t roomy_bytes_ = 0;
  std::vector<Worker*> workers_;  // from seat 1 on
  std::vector<Buffer> arena_;
  StopCheck stop_check_ = nullptr;
  std::chrono::steady_clock::time_point next_check_;
  Rehearsal* rehearsal_ = nullptr;
};

}  // namespace octavo
