// The process's one pool of threads, which shares the CPUs among the calls that are running.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/placement.h"
#include "engine/team.h"

namespace octavo {

// Holds a team of up to `threads` for a scope. All leases share max(cpus, threads) CPUs evenly, so a team
// gives threads up to a new call, and gets them back when that ends. A lease waits only while each CPU has an
// earlier call, not counting those with far more `work`, which is in any one unit.
class TeamLease {
 public:
  TeamLease(int threads, int cpus, StopCheck stop_check = nullptr, int64_t work = 0);
  TeamLease(const TeamLease&) = delete;
  ~TeamLease();

  Team& team() const { return *team_; }

  // Brings the team's size up to date with its share of the CPUs, and throws Stopped if it is asked to stop.
  // Only a rehearsal notes how many steps are `done`.
  void between_steps(size_t done = 0);

 private:
  friend class Pool;

  int wanted_, capacity_;
  int64_t work_;
  Team* team_ = nullptr;
  Placement::Claim core_;
  // These change under the pool's lock.
  mutable std::atomic<int> share_{0};  // threads, which are none until the lease's turn comes
  mutable int invited_ = 1;            // the team's first so many seats have their threads
};

// Tells the pool how the CPUs share cores and caches. With none, it leaves all placement to the system.
void set_topology(const std::vector<Placement::Cpu>& cpus);

}  // namespace octavo
