#include "engine/pool.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "engine/platform.h"
#include "engine/rehearsal.h"
#include "engine/worker.h"

namespace octavo {
namespace {

// A call does not wait for one with over this many times its work. At worst the two share a CPU.
constexpr int64_t kFarMoreWork = 4;

}  // namespace

// Never destroyed: its threads sleep on until the process ends.
class Pool {
 public:
  static Pool& get() {
    // A forked child has none of the threads, and the mutex may be held, so it starts afresh.
    static Pool* pool = (platform::after_fork([] { pool = new Pool(pool->placement_); }), new Pool(nullptr));
    return *pool;
  }

  void set_topology(const std::vector<Placement::Cpu>& cpus) {
    const std::lock_guard lock(mutex_);
    placement_ = cpus.empty() ? nullptr : &placements_.emplace_back(cpus);
  }

  void begin(TeamLease& lease) {
    std::unique_lock lock(mutex_);
    leases_.push_back(&lease);
    share_cpus();
    turn_came_.wait(lock, [&] { return lease.share_ > 0; });
    if (idle_teams_.empty()) {
      idle_teams_.reserve(teams_.size() + 1);
      idle_teams_.push_back(&teams_.emplace_back());
    }
    Team& team = *(lease.team_ = idle_teams_.back());
    idle_teams_.pop_back();
    team.make_seats(lease.wanted_);
    team.placement_ = placement_;
    team.home_cpu_ = team.placement_ ? platform::current_cpu() : -1;
    lease.core_ = Placement::Claim(team.placement_, team.home_cpu_);
    grow(lease);
  }

  // Only between steps.
  void resize(TeamLease& lease) {
    std::unique_lock lock(mutex_);
    let_go(lease, lock);
    grow(lease);
  }

  void end(TeamLease& lease) {
    if (lease.team_) lease.team_->trim_memory();
    lease.core_ = Placement::Claim();
    std::unique_lock lock(mutex_);
    leases_.erase(std::remove(leases_.begin(), leases_.end(), &lease), leases_.end());
    if (lease.team_) {
      while (lease.invited_ > 1) lease.team_->workers_[--lease.invited_ - 1]->dismiss(true);
      let_go(lease, lock);
      idle_teams_.push_back(lease.team_);
    }
    share_cpus();
  }

 private:
  explicit Pool(Placement* inherited) {
    if (inherited) set_topology(inherited->cpus());
  }

  // Decides which leases run, and with how many threads. Workers leave, or come back to their seats, at once.
  void share_cpus() {
    int capacity = 0, running = 0;
    for (const TeamLease* lease : leases_) capacity = std::max(capacity, lease->capacity_);
    for (TeamLease* lease : leases_) {
      if (lease->share_ == 0 && has_its_turn(*lease, capacity)) {
        lease->share_ = 1;
        turn_came_.notify_all();
      }
      running += lease->share_ > 0;
    }
    // The highest level at which shares of min(wanted, level) fit. What is left goes to the earliest calls.
    int level = 1, spare = capacity - running;
    while (spare > 0) {
      const auto wants_more = [&](const TeamLease* lease) { return lease->share_ && lease->wanted_ > level; };
      const int takers = static_cast<int>(std::count_if(leases_.begin(), leases_.end(), wants_more));
      if (takers == 0 || takers > spare) break;
      spare -= takers, ++level;
    }
    for (TeamLease* lease : leases_) {
      if (lease->share_ == 0) continue;
      const int share = lease->wanted_ > level && spare-- > 0 ? level + 1 : std::min(level, lease->wanted_);
      if (share != lease->share_) lease->share_ = share;
      if (lease->team_) direct_workers(*lease);
    }
  }

  // Only earlier leases count, so none waits for ever.
  bool has_its_turn(const TeamLease& lease, int capacity) const {
    int ahead = 0;
    for (auto earlier = leases_.begin(); *earlier != &lease && ahead < capacity; ++earlier)
      ahead += (*earlier)->work_ / kFarMoreWork <= lease.work_;
    return ahead < capacity;
  }

  static void direct_workers(TeamLease& lease) {
    const std::vector<Worker*>& workers = lease.team_->workers_;
    const int seats = std::min<int>(lease.share_, static_cast<int>(workers.size()) + 1);
    while (lease.invited_ > seats) workers[--lease.invited_ - 1]->dismiss(false);
    while (lease.invited_ < seats) workers[lease.invited_++ - 1]->invite();
  }

  // Takes the dismissed workers, and their seats, out of the team. The lock is off while they leave.
  void let_go(TeamLease& lease, std::unique_lock<std::mutex>& lock) {
    Team& team = *lease.team_;
    while (static_cast<int>(team.workers_.size()) >= lease.invited_) {
      Worker* worker = team.workers_.back();
      team.workers_.pop_back();
      if (!worker->has_left()) {
        lock.unlock();
        spin_until([&] { return worker->has_left(); });
        lock.lock();
      }
      idle_workers_.push_back(worker);
    }
    team.set_size(static_cast<int>(team.workers_.size()) + 1);
  }

  void grow(TeamLease& lease) {
    Team& team = *lease.team_;
    for (int seat = static_cast<int>(team.workers_.size()) + 1; seat < lease.share_; ++seat) {
      if (idle_workers_.empty() && !hire()) {
        lease.share_ = lease.wanted_ = seat;
        break;
      }
      team.workers_.push_back(idle_workers_.back());
      idle_workers_.pop_back();
      team.workers_.back()->assign(&team, seat);
    }
    team.set_size(static_cast<int>(team.workers_.size()) + 1);
    direct_workers(lease);
  }

  // False if the system allows no more threads. The team is then smaller, and its result the same.
  bool hire() {
    try {
      idle_workers_.reserve(hired_ + 1);
      auto worker = std::make_unique<Worker>();
      std::thread(&Worker::live, worker.get()).detach();
      idle_workers_.push_back(worker.release());
    } catch (const std::exception&) {
      return false;
    }
    ++hired_;
    return true;
  }

  std::mutex mutex_;
  std::condition_variable turn_came_;
  std::vector<TeamLease*> leases_;  // in order of arrival
  // These two have room for all that there are, so ending a lease cannot fail.
  std::vector<Worker*> idle_workers_;
  std::vector<Team*> idle_teams_;
  size_t hired_ = 0;
  std::deque<Team> teams_;
  std::deque<Placement> placements_;  // running calls may use old ones
  std::atomic<Placement*> placement_{nullptr};
};

TeamLease::TeamLease(int threads, int cpus, StopCheck stop_check, int64_t work)
    : wanted_(Rehearsal::current ? 1 : threads), capacity_(std::max(cpus, threads)), work_(work) {
  try {
    Pool::get().begin(*this);
    team_->start(stop_check);
    if (Rehearsal::current) team_->rehearse_for(threads, *Rehearsal::current);
  } catch (...) {
    Pool::get().end(*this);
    throw;
  }
}

TeamLease::~TeamLease() { Pool::get().end(*this); }

void TeamLease::between_steps(size_t done) {
  if (team_->rehearsal_) {
    team_->rehearsal_->end_step(done, team_->size());
  } else if (share_.load(std::memory_order_relaxed) != team_->size()) {
    Pool::get().resize(*this);
  }
  team_->stop_if_asked();
}

void set_topology(const std::vector<Placement::Cpu>& cpus) { Pool::get().set_topology(cpus); }

}  // namespace octavo
