#include "engine/placement.h"

#include <algorithm>
#include <utility>

#include "engine/platform.h"
#include "engine/run_error.h"

namespace octavo {
namespace {

constexpr auto kBetweenMoves = std::chrono::seconds(1);
constexpr int kMostCpus = 1 << 16, kFarthest = 2;

}  // namespace

Placement::Placement(const std::vector<Cpu>& cpus) : listed_(cpus) {
  int end = 0;
  for (const Cpu& cpu : cpus) {
    require(std::min(cpu.number, cpu.core) >= 0 && std::max(cpu.number, cpu.core) < kMostCpus,
            "a CPU's number is out of range");
    end = std::max({end, cpu.number + 1, cpu.core + 1});
  }
  cpus_.assign(end, {-1, -1, -1, -1});
  for (const Cpu& cpu : cpus) cpus_[cpu.number] = cpu;
  cores_ = std::make_unique<Core[]>(end);
}

bool Placement::knows(int cpu) const {
  return static_cast<size_t>(cpu) < cpus_.size() && cpus_[cpu].core >= 0;
}

int Placement::distance(int cpu, int other) const {
  return cpus_[cpu].node != cpus_[other].node ? kFarthest : cpus_[cpu].cache != cpus_[other].cache;
}

int Placement::choose(int cpu, int home_cpu, const std::vector<int>& allowed, Claim& claim) {
  if (!knows(cpu) || !knows(home_cpu)) return cpu;
  // Searching on from the caller's CPU keeps processes apart, and fills one more cache before the next.
  const size_t first = std::lower_bound(allowed.begin(), allowed.end(), home_cpu) - allowed.begin();
  const int present = claim.holds() ? distance(cpu, home_cpu) : kFarthest + 1;
  for (int wanted = 0; wanted < present; ++wanted) {
    for (size_t offset = 0; offset < allowed.size(); ++offset) {
      const int other = allowed[(first + offset) % allowed.size()];
      if (!knows(other) || distance(other, home_cpu) != wanted) continue;
      if (Claim better(this, other); better.holds()) {
        claim = std::move(better);
        return other;
      }
    }
  }
  return cpu;
}

Placement::Claim::Claim(Placement* placement, int cpu) {
  if (!placement || !placement->knows(cpu)) return;
  std::atomic<bool>& taken = placement->cores_[placement->cpus_[cpu].core].taken;
  if (!taken.load(std::memory_order_relaxed) && !taken.exchange(true, std::memory_order_relaxed))
    taken_ = &taken;
}

Placement::Claim::Claim(Claim&& other) noexcept : taken_(std::exchange(other.taken_, nullptr)) {}

Placement::Claim& Placement::Claim::operator=(Claim&& other) noexcept {
  std::swap(taken_, other.taken_);
  return *this;
}

Placement::Claim::~Claim() {
  if (taken_) taken_->store(false, std::memory_order_relaxed);
}

Placement::Claim Placement::Mover::settle(Placement* placement, int home_cpu) {
  if (!placement) return {};
  const int cpu = platform::current_cpu();
  Claim claim(placement, cpu);
  if (claim.holds() && placement->knows(home_cpu) && placement->distance(cpu, home_cpu) == 0) return claim;
  const auto now = std::chrono::steady_clock::now();
  if (now < next_look_) return claim;
  next_look_ = now + kBetweenMoves;
  try {
    const int chosen = placement->choose(cpu, home_cpu, platform::allowed_cpus(), claim);
    if (chosen != cpu) platform::move_to_cpu(chosen);
  } catch (const std::bad_alloc&) {  // staying is only slower
  }
  return claim;
}

}  // namespace octavo
