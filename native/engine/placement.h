// Keeps a team's threads on physical cores of their own, near the thread that called.
//
// No thread is pinned, since other processes would pick the same CPUs. The system places the caller. A worker
// that finds itself on a core that another of our threads has claimed, or far from the caller while a nearer
// core is free, moves there and at once lets the system move it again.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <vector>

namespace octavo {

class Placement {
 public:
  // The lowest numbered CPU of a core, of a last-level cache and of a memory node stands for it.
  struct Cpu {
    int number, core, cache, node;
  };

  // Marks a CPU's core as in use for a scope, unless another claim has. `placement` may be null.
  class Claim {
   public:
    Claim() = default;
    Claim(Placement* placement, int cpu);
    Claim(Claim&& other) noexcept;
    Claim& operator=(Claim&& other) noexcept;
    ~Claim();

    bool holds() const { return taken_; }

   private:
    std::atomic<bool>* taken_ = nullptr;
  };

  // Moves the thread that owns it, but seldom: if the system keeps undoing that, it has other work there.
  class Mover {
   public:
    Claim settle(Placement* placement, int home_cpu);

   private:
    std::chrono::steady_clock::time_point next_look_;
  };

  explicit Placement(const std::vector<Cpu>& cpus);
  const std::vector<Cpu>& cpus() const { return listed_; }

  // Where a worker on `cpu` should be: there, or on one of `allowed`, as near to `home_cpu` as a free core
  // is. `claim` is the worker's on `cpu`, and becomes one on the result.
  int choose(int cpu, int home_cpu, const std::vector<int>& allowed, Claim& claim);

 private:
  struct alignas(64) Core {
    std::atomic<bool> taken{false};
  };

  bool knows(int cpu) const;
  // 0 within a cache, 1 within a node, and else 2.
  int distance(int cpu, int other) const;

  std::vector<Cpu> listed_;
  std::vector<Cpu> cpus_;  // by number, with a core of -1 in any gaps
  std::unique_ptr<Core[]> cores_;
};

}  // namespace octavo
