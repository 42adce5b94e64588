#include "engine/worker.h"

#include <chrono>

#include "engine/placement.h"
#include "engine/team.h"

namespace octavo {
namespace {

// Long enough to bridge the Python between two calls, short enough that an idle process uses no CPU.
constexpr auto kSpinBeforeSleep = std::chrono::microseconds(300);

}  // namespace

void Worker::live() {
  const platform::StandardFloatMode float_mode;
  Placement::Mover mover;
  while (true) {
    await_invitation();
    if (!changes(kInvited, kServing)) continue;
    do {
      const Placement::Claim core = mover.settle(team_->placement_, team_->home_cpu_);
      team_->serve(seat_, *this);
    } while (!changes(kLeaving, kIdle));
  }
}

void Worker::await_invitation() {
  const auto bedtime = std::chrono::steady_clock::now() + kSpinBeforeSleep;
  spin_until([&] { return state_ == kInvited || !lingers_ || std::chrono::steady_clock::now() > bedtime; });
  if (state_ == kInvited) return;
  std::unique_lock lock(mutex_);
  asleep_ = true;
  wake_.wait(lock, [&] { return state_ == kInvited; });
  asleep_ = false;
}

void Worker::invite() {
  if (changes(kLeaving, kServing)) return;
  state_ = kInvited;
  if (asleep_) {
    const std::lock_guard lock(mutex_);
    wake_.notify_one();
  }
}

void Worker::dismiss(bool lingers) {
  lingers_.store(lingers, std::memory_order_relaxed);
  if (!changes(kInvited, kIdle)) state_ = kLeaving;
}

}  // namespace octavo
