// One of the pool's threads.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "engine/platform.h"

namespace octavo {

class Team;

template <class Ready>
void spin_until(const Ready& ready) {
  for (unsigned turn = 1; !ready(); ++turn) {
    platform::relax();
    if (turn % 512 == 0) std::this_thread::yield();  // the thread that we wait for may need this CPU
  }
}

// Only one thread at a time directs a worker, by inviting and dismissing it in turn. Neither waits for it.
class alignas(128) Worker {
 public:
  // The thread's whole life.
  [[noreturn]] void live();

  // Only for a worker that has left its last team.
  void assign(Team* team, int seat) { team_ = team, seat_ = seat; }
  void invite();
  // It leaves once its task is done. Then it spins for a while if it `lingers`, and sleeps.
  void dismiss(bool lingers);
  // Whether it no longer uses its team, which is so as soon as it is dismissed if it never woke.
  bool has_left() const { return state_ == kIdle; }

  bool is_wanted() const { return state_.load(std::memory_order_relaxed) == kServing; }

 private:
  enum State { kIdle, kInvited, kServing, kLeaving };

  bool changes(State from, State to) { return state_.compare_exchange_strong(from, to); }
  void await_invitation();

  std::atomic<State> state_{kIdle};
  std::atomic<bool> asleep_{false}, lingers_{true};
  Team* team_ = nullptr;
  int seat_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace octavo
