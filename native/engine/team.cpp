#include "engine/team.h"

#include "engine/rehearsal.h"
#include "engine/run_error.h"
#include "engine/worker.h"

namespace octavo {
namespace {

// A check takes the GIL, which a busy thread can hold for 5 ms.
constexpr auto kBetweenStopChecks = std::chrono::milliseconds(200);
// An arena that one outsized call grew past this goes back to the system.
constexpr size_t kKeptArenaBytes = size_t{256} << 20;
// A worker that is out of tasks looks at so many neighbours' shares at once. It looks at each further one
// only after idling for so many turns, so a short step ends first and a long one still evens out.
constexpr int kNeighbours = 2, kTurnsBetweenLooks = 16;

bool has_tasks(uint64_t range) { return static_cast<uint32_t>(range) < range >> 32; }

}  // namespace

void Team::start(StopCheck stop_check) {
  stop_check_ = stop_check;
  next_check_ = std::chrono::steady_clock::now() + kBetweenStopChecks;
}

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

void Team::make_seats(int count) {
  if (static_cast<size_t>(count) > scratch_.size()) {
    seats_ = std::make_unique<Seat[]>(count);
    workers_.reserve(count);
    scratch_.resize(count);
  }
  if (stopping_) stopping_ = false;
  rehearsal_ = nullptr;
}

void Team::set_size(int count) {
  size_.store(count, std::memory_order_relaxed);
  owed_ = 0;
  for (int seat = 1; seat < count; ++seat) owed_ += seats_[seat].finished.load(std::memory_order_relaxed);
}

void Team::reserve_scratch(size_t bytes) {
  // Usually there is room, and the seats' own cache lines are left alone.
#ifdef OCTAVO_ADDRESS_SANITIZER
  roomy_seats_ = 0;  // it must know each seat's new size now, since one seat may fill another's scratch
#endif
  if (bytes > roomy_bytes_ || size() > roomy_seats_) {
    roomy_seats_ = 0;
    roomy_bytes_ = SIZE_MAX;
    for (int seat = 0; seat < size(); ++seat) {
      scratch_[seat].buffer.reserve(bytes);
      roomy_bytes_ = std::min(roomy_bytes_, scratch_[seat].buffer.capacity());
    }
    roomy_seats_ = size();
  }
  reservation_ = {reservation_.number + 1, bytes};
  renew_scratch(0, reservation_);
}

void Team::renew_scratch(int seat, const Reservation& reservation) {
  Scratch& scratch = scratch_[seat];
  scratch.reservation = reservation.number;
  scratch.holds = -1;
  // This only tells AddressSanitizer. A seat that is newer than the reservation has no use for it.
  if (scratch.buffer.data() && reservation.bytes <= scratch.buffer.capacity())
    scratch.buffer.reserve(reservation.bytes);
}

std::byte* Team::slot(size_t index, size_t bytes) {
  if (index >= arena_.size()) arena_.resize(index + 1);
  return arena_[index].reserve(bytes);
}

void Team::trim_memory() {
  size_t held = 0;
  for (const Buffer& buffer : arena_) held += buffer.capacity();
  if (held > kKeptArenaBytes) arena_.clear();
  // No seat's scratch is much larger than the caller's, which every reservation includes.
  if (!scratch_.empty() && scratch_[0].buffer.capacity() > kKeptArenaBytes) {
    for (Scratch& scratch : scratch_) scratch.buffer.release();
    roomy_seats_ = 0;
  }
}

void Team::share_out(int64_t count, const void* task, Erased run) {
  if (count >> 32) throw RunError("a step has more than 2^32 tasks");
  const int seats = size(), dealt = static_cast<int>(std::min<int64_t>(count, seats));
  if (rehearsal_) return rehearse(count, dealt, task, run);
  for (int seat = 0; seat < dealt; ++seat) {
    const uint64_t first = count * seat / dealt, end = count * (seat + 1) / dealt;
    seats_[seat].task.store(task, std::memory_order_relaxed);
    seats_[seat].reservation = reservation_;
    seats_[seat].run = run;
    seats_[seat].range.store(end << 32 | first, std::memory_order_release);
  }
  // The caller alone looks at every share, so the step ends whoever else is there.
  owed_ += count;
  for (int owner = 0; owner < dealt; ++owner) owed_ -= drain(owner, 0, nullptr);
  spin_until([&] {
    uint64_t finished = 0;
    for (int seat = 1; seat < seats; ++seat)
      finished += seats_[seat].finished.load(std::memory_order_acquire);
    return finished == owed_;
  });
  if (stopping_) throw Stopped{};
}

int64_t Team::drain(int owner, int seat, const Worker* worker) {
  Seat& share = seats_[owner];
  int64_t finished = 0;
  uint64_t range = share.range.load(std::memory_order_relaxed);
  while (has_tasks(range) && (!worker || worker->is_wanted())) {
    const uint64_t rest = owner == seat ? range + 1 : range - (uint64_t{1} << 32);
    __builtin_prefetch(share.task.load(std::memory_order_relaxed));
    if (!share.range.compare_exchange_weak(range, rest, std::memory_order_acquire, std::memory_order_relaxed))
      continue;
    // Holding an unfinished task keeps the round from ending, so the rest of `share` is this round's.
    if (scratch_[seat].reservation != share.reservation.number) renew_scratch(seat, share.reservation);
    const void* task = share.task.load(std::memory_order_relaxed);
    if (!stopping_) share.run(task, owner == seat ? static_cast<uint32_t>(range) : rest >> 32, seat);
    ++finished;
    if (!worker && ++tasks_since_check_ % kTasksPerCheck == 0) is_asked_to_stop();
    range = share.range.load(std::memory_order_relaxed);
  }
  return finished;
}

void Team::serve(int seat, const Worker& worker) {
  Seat& own = seats_[seat];
  uint64_t total = own.finished.load(std::memory_order_relaxed);  // reading it again would cost a miss
  const auto work_on = [&](int owner) {
    const int64_t finished = drain(owner, seat, &worker);
    if (finished) own.finished.store(total += finished, std::memory_order_release);
    return finished > 0;
  };
  const auto is_called = [&] {
    return has_tasks(own.range.load(std::memory_order_relaxed)) || !worker.is_wanted();
  };
  while (worker.is_wanted()) {
    work_on(seat);
    const int seats = size();
    for (int offset = 1; offset < seats && !is_called(); ++offset) {
      if (work_on((seat + offset) % seats) || offset < kNeighbours) continue;
      for (int turn = 0; turn < kTurnsBetweenLooks && !is_called(); ++turn) platform::relax();
    }
    spin_until(is_called);
  }
}

void Team::rehearse_for(int seats, Rehearsal& rehearsal) {
  make_seats(seats);
  set_size(seats);
  rehearsal_ = &rehearsal;
  rehearsal.begin_step();
}

void Team::rehearse(int64_t count, int dealt, const void* task, Erased run) {
  Rehearsal::Round& seconds = rehearsal_->add_round();
  seconds.resize(count);
  auto began = Rehearsal::Clock::now();
  for (int seat = 0; seat < dealt; ++seat) {
    scratch_[0].holds = -1;  // each seat would have to fill its own
    for (int64_t index = count * seat / dealt; index < count * (seat + 1) / dealt; ++index) {
      run(task, index, 0);
      const auto now = Rehearsal::Clock::now();
      seconds[index] = std::chrono::duration<double>(now - std::exchange(began, now)).count();
    }
  }
}

}  // namespace octavo
