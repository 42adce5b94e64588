// The pool's sharing of threads among calls, and their placement on made-up machines. A failure may be a
// hang.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <thread>

#include "engine/platform.h"
#include "engine/pool.h"

namespace octavo {
namespace {

void check(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "FAILED: %s\n", what);
  std::_Exit(1);
}

// Deals rounds of tasks until every seat has run one. Any one round may miss a seat whose task was stolen.
void meet(Team& team) {
  using Clock = std::chrono::steady_clock;
  std::vector<std::atomic<bool>> has_run(team.size());
  const auto all_have = [&] { return std::find(has_run.begin(), has_run.end(), false) == has_run.end(); };
  for (const auto deadline = Clock::now() + std::chrono::minutes(1); !all_have();) {
    check(Clock::now() < deadline, "every seat has a thread");
    const auto end_of_round = Clock::now() + std::chrono::milliseconds(50);
    team.for_each(team.size(), [&](int64_t, int seat) {
      has_run[seat] = true;
      while (!all_have() && Clock::now() < end_of_round) std::this_thread::yield();
    });
  }
}

int size_at_next_step(TeamLease& lease) {
  lease.between_steps();
  meet(lease.team());
  return lease.team().size();
}

void calls_share_the_cpus_evenly() {
  TeamLease first(8, 8);
  check(size_at_next_step(first) == 8, "a lone call has every CPU");
  {
    TeamLease small(2, 8);
    check(size_at_next_step(small) == 2 && size_at_next_step(first) == 6, "a small call takes what it asks");
    TeamLease large(8, 8);
    check(size_at_next_step(large) == 3 && size_at_next_step(first) == 3, "large calls split the rest");
  }
  check(size_at_next_step(first) == 8, "a call gets its threads back");
}

void a_thread_is_lent_and_returned_within_a_step() {
  TeamLease lease(2, 2);
  meet(lease.team());
  {
    const TeamLease other(2, 2);
    check(other.team().size() == 1, "the second call has one of two CPUs");
    lease.team().for_each(200, [](int64_t, int seat) {
      check(seat == 0, "a lent thread takes no task");
      std::this_thread::yield();
    });
  }
  meet(lease.team());
}

void a_call_waits_for_its_like_and_not_for_a_far_larger_one() {
  std::atomic<bool> has_ended{false};
  std::thread alike;
  {
    const TeamLease running(1, 1, nullptr, 1000);
    alike = std::thread([&] {
      const TeamLease waiting(1, 1, nullptr, 900);
      check(has_ended, "one CPU runs one of two like calls");
    });
    for (int turn = 0; turn < 1000; ++turn) {
      const TeamLease small(1, 1, nullptr, 10);
      std::this_thread::yield();
    }
    has_ended = true;
  }
  alike.join();
}

void every_task_runs_once_while_calls_come_and_go() {
  const auto call_often = [](uint64_t state) {
    const auto below = [&](int end) {
      state = state * 6364136223846793005u + 1442695040888963407u;
      return static_cast<int>((state >> 33) % end);
    };
    for (int call = 0; call < 150; ++call) {
      const int threads = 1 + below(6);
      TeamLease lease(threads, 6, nullptr, 1 << below(8));
      Team& team = lease.team();
      for (int step = below(12); step > 0; --step) {
        std::vector<int> runs(below(40)), by_seat(team.size());
        const size_t bytes = 1 + below(20000);
        team.reserve_scratch(bytes);
        team.for_each(runs.size(), [&](int64_t index, int seat) {
          Team::Scratch& scratch = team.scratch(seat);
          check(scratch.switch_to(0) == (by_seat.at(seat)++ == 0),
                "scratch holds nothing when a step begins");
          scratch.buffer.data()[bytes - 1] = std::byte{1};
          if (++runs[index] && index % 7 == 0) std::this_thread::yield();
        });
        check(runs == std::vector<int>(runs.size(), 1), "every task runs once");
        lease.between_steps();
      }
    }
  };
  std::vector<std::thread> callers;
  for (int seed = 0; seed < 4; ++seed) callers.emplace_back(call_often, seed);
  for (std::thread& caller : callers) caller.join();
}

// Two nodes of two caches of four cores. CPUs 16 to 31 are the siblings of 0 to 15.
struct MadeUpMachine {
  static std::vector<Placement::Cpu> cpus() {
    std::vector<Placement::Cpu> all;
    for (int cpu = 0; cpu < 32; ++cpu) all.push_back({cpu, cpu % 16, cpu % 16 / 4 * 4, cpu % 16 / 8 * 8});
    return all;
  }

  MadeUpMachine() { std::iota(allowed.begin(), allowed.end(), 0); }

  // Where a team ends up whose threads wake on these CPUs, the caller's first.
  std::vector<int> place(std::vector<int> team) {
    claims.emplace_back(&placement, team[0]);
    for (size_t seat = 1; seat < team.size(); ++seat)
      team[seat] =
          placement.choose(team[seat], team[0], allowed, claims.emplace_back(&placement, team[seat]));
    return team;
  }

  Placement placement{cpus()};
  std::vector<int> allowed = std::vector<int>(32);
  std::vector<Placement::Claim> claims;
};

void workers_take_free_cores_near_their_caller() {
  using Cpus = std::vector<int>;
  check(MadeUpMachine().place({5, 20, 7, 22}) == Cpus{5, 20, 7, 22}, "a well placed team stays");
  check(MadeUpMachine().place({5, 21, 0, 12}) == Cpus{5, 6, 7, 20}, "a team that fits a cache gathers in it");
  check(MadeUpMachine().place({4, 5, 6, 7, 12, 2}) == Cpus{4, 5, 6, 7, 16, 2},
        "a larger one keeps to a node");

  MadeUpMachine machine;
  machine.place({0, 1, 2});
  check(machine.place({3, 16}) == Cpus{3, 4}, "a team keeps off another's cores");
  machine.claims.clear();
  check(machine.place({3, 16}) == Cpus{3, 16}, "cores are free again after a call");

  MadeUpMachine masked;
  masked.allowed = {0, 9, 16, 25};
  check(masked.place({0, 16, 16, 25}) == Cpus{0, 9, 16, 25}, "siblings come once the mask has no free core");
  check(masked.place({99, 16}) == Cpus{99, 16} && masked.place({0, -1}) == Cpus{0, -1}, "unknown CPUs stay");
}

void no_worker_stays_pinned() {
  const std::vector<int> allowed = platform::allowed_cpus();
  if (allowed.size() < 2) return;
  std::vector<Placement::Cpu> cpus;
  for (const int cpu : allowed) cpus.push_back({cpu, cpu, cpu, 0});
  Placement placement(cpus);
  // The system may move this thread at any time, but not at every try.
  bool has_moved = false;
  for (int tries = 0; tries < 100 && !has_moved; ++tries) {
    const int home = platform::current_cpu();
    const Placement::Claim callers(&placement, home);
    has_moved = Placement::Mover().settle(&placement, home).holds() && platform::current_cpu() != home;
  }
  check(has_moved, "a worker on its caller's core moves");
  check(platform::allowed_cpus() == allowed, "a worker that moved may still use every CPU");
  set_topology(cpus);  // for the tests that follow
}

}  // namespace
}  // namespace octavo

int main() {
  using namespace octavo;
  workers_take_free_cores_near_their_caller();
  no_worker_stays_pinned();
  calls_share_the_cpus_evenly();
  a_thread_is_lent_and_returned_within_a_step();
  a_call_waits_for_its_like_and_not_for_a_far_larger_one();
  every_task_runs_once_while_calls_come_and_go();
  std::puts("teams: all well");
}
