#include "engine/team.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "engine/platform.h"
#include "engine/run_error.h"

namespace octavo {
namespace {

// Long enough to bridge the Python between two calls, short enough that an idle process uses no CPU.
constexpr auto kSpinBeforeSleep = std::chrono::microseconds(300);
// A check takes the GIL, which a busy thread can hold for 5 ms.
constexpr auto kBetweenStopChecks = std::chrono::milliseconds(200);
// An arena that one outsized call grew past this goes back to the system.
constexpr size_t kKeptArenaBytes = size_t{256} << 20;

template <class Ready>
void spin_until(const Ready& ready) {
  for (unsigned turn = 1; !ready(); ++turn) {
    platform::relax();
    if (turn % 512 == 0) std::this_thread::yield();  // the thread that we wait for may need this CPU
  }
}

}  // namespace

struct Worker {
  enum State { kIdle, kInvited, kServing };

  void invite(Team* to, int at) {
    team = to;
    seat = at;
    state = kInvited;
    if (asleep) {
      const std::lock_guard lock(mutex);
      wake.notify_one();
    }
  }

  // Returns once the worker is no longer using its team.
  void recall() {
    State invited = kInvited;
    if (!state.compare_exchange_strong(invited, kIdle)) spin_until([&] { return state == kIdle; });
  }

  [[noreturn]] void live() {
    const platform::StandardFloatMode float_mode;
    while (true) {
      const auto bedtime = std::chrono::steady_clock::now() + kSpinBeforeSleep;
      spin_until([&] { return state == kInvited || std::chrono::steady_clock::now() > bedtime; });
      if (state != kInvited) {
        std::unique_lock lock(mutex);
        asleep = true;
        wake.wait(lock, [&] { return state == kInvited; });
        asleep = false;
      }
      State invited = kInvited;
      if (state.compare_exchange_strong(invited, kServing)) {
        team->serve(seat);
        state = kIdle;
      }
    }
  }

  std::atomic<State> state{kIdle};
  std::atomic<bool> asleep{false};
  Team* team = nullptr;
  int seat = 0;
  std::mutex mutex;
  std::condition_variable wake;
};

// Never destroyed: its threads sleep on until the process ends.
class Pool {
 public:
  static Pool& get() {
    // A forked child has none of the threads, and the mutex may be held, so it starts afresh.
    static Pool* pool = (platform::after_fork([] { pool = new Pool; }), new Pool);
    return *pool;
  }

  Team* lease(int threads, int cpus) {
    const int capacity = std::max(cpus, threads);
    std::unique_lock lock(mutex_);
    const uint64_t ticket = next_ticket_++;  // first come, first served
    freed_.wait(lock, [&] { return ticket == serving_ticket_ && busy_ < capacity; });
    ++serving_ticket_;
    if (serving_ticket_ != next_ticket_) freed_.notify_all();

    const int wanted = std::min(threads, capacity - busy_);
    while (static_cast<int>(idle_workers_.size()) < wanted - 1 && hire()) {
    }
    if (idle_teams_.empty()) idle_teams_.push_back(new Team);
    Team* team = idle_teams_.back();
    team->seat_threads(std::min(wanted, static_cast<int>(idle_workers_.size()) + 1));
    idle_teams_.pop_back();
    busy_ += team->size_;
    for (int seat = 1; seat < team->size_; ++seat) {
      team->workers_.push_back(idle_workers_.back());
      idle_workers_.pop_back();
      team->workers_.back()->invite(team, seat);
    }
    return team;
  }

  void release(Team* team) {
    team->dismissed_ = true;
    for (Worker* worker : team->workers_) worker->recall();
    team->trim_memory();
    const std::lock_guard lock(mutex_);
    idle_workers_.insert(idle_workers_.end(), team->workers_.rbegin(), team->workers_.rend());
    team->workers_.clear();
    idle_teams_.push_back(team);
    busy_ -= team->size_;
    freed_.notify_all();
  }

 private:
  // False if the system allows no more threads. The team is then smaller, and its result the same.
  bool hire() {
    auto worker = std::make_unique<Worker>();
    try {
      std::thread(&Worker::live, worker.get()).detach();
    } catch (const std::system_error&) {
      return false;
    }
    idle_workers_.push_back(worker.release());
    return true;
  }

  std::mutex mutex_;
  std::condition_variable freed_;
  std::vector<Worker*> idle_workers_;
  std::vector<Team*> idle_teams_;
  int busy_ = 0;
  uint64_t next_ticket_ = 0, serving_ticket_ = 0;
};

TeamLease::TeamLease(int threads, int cpus, StopCheck stop_check) : team_(Pool::get().lease(threads, cpus)) {
  team_->stop_check_ = stop_check;
  team_->next_check_ = std::chrono::steady_clock::now() + kBetweenStopChecks;
}

TeamLease::~TeamLease() { Pool::get().release(team_); }

bool Team::is_asked_to_stop() {
  if (stop_check_ && !stopping_ && std::chrono::steady_clock::now() > next_check_) {
    stopping_ = stop_check_();
    next_check_ = std::chrono::steady_clock::now() + kBetweenStopChecks;
  }
  return stopping_;
}

void Team::stop_if_asked() {
  if (is_asked_to_stop()) throw Stopped{};
}

void Team::seat_threads(int size) {
  if (static_cast<size_t>(size) > scratch_.size()) {
    shares_ = std::make_unique<Share[]>(size);
    workers_.reserve(size);
    scratch_.resize(size);
  }
  size_ = size;
  dismissed_ = stopping_ = false;
}

void Team::reserve_scratch(size_t bytes) {
  for (int seat = 0; seat < size_; ++seat) {
    scratch_[seat].buffer.reserve(bytes);
    scratch_[seat].holds = -1;
  }
}

std::byte* Team::slot(size_t index, size_t bytes) {
  if (index >= arena_.size()) arena_.resize(index + 1);
  return arena_[index].reserve(bytes);
}

void Team::trim_memory() {
  size_t held = 0;
  for (const Buffer& buffer : arena_) held += buffer.capacity();
  if (held > kKeptArenaBytes) arena_.clear();
  for (Scratch& scratch : scratch_) {
    if (scratch.buffer.capacity() > kKeptArenaBytes) scratch.buffer.release();
  }
}

void Team::share_out(int64_t count, const void* task, Erased run) {
  if (count >> 32) throw RunError("a step has more than 2^32 tasks");
  task_ = task;
  run_ = run;
  unfinished_.store(count, std::memory_order_relaxed);
  for (int seat = 0; seat < size_; ++seat) {
    const uint64_t first = count * seat / size_, end = count * (seat + 1) / size_;
    shares_[seat].range.store(end << 32 | first, std::memory_order_release);
  }
  jobs_posted_.fetch_add(1, std::memory_order_release);
  drain(0);
  spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; });
  if (stopping_) throw Stopped{};
}

void Team::drain(int seat) {
  int64_t finished = 0;
  for (int offset = 0; offset < size_; ++offset) {
    std::atomic<uint64_t>& share = shares_[(seat + offset) % size_].range;
    uint64_t range = share.load(std::memory_order_acquire);
    while (static_cast<uint32_t>(range) < range >> 32) {
      const uint64_t rest = offset == 0 ? range + 1 : range - (uint64_t{1} << 32);
      if (!share.compare_exchange_weak(range, rest, std::memory_order_acquire)) continue;
      // Holding an unfinished task keeps the job from ending, so task_ and run_ are this job's.
      if (!stopping_) run_(task_, offset == 0 ? static_cast<uint32_t>(range) : rest >> 32, seat);
      if (++finished % kTasksPerCheck == 0 && seat == 0) is_asked_to_stop();
      range = share.load(std::memory_order_acquire);
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Team::serve(int seat) {
  while (!dismissed_) {
    const uint64_t seen = jobs_posted_.load(std::memory_order_acquire);
    drain(seat);
    spin_until([&] { return jobs_posted_.load(std::memory_order_acquire) != seen || dismissed_; });
  }
}

}  // namespace octavo
