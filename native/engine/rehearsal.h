// Times the tasks that a team of any size would be given, on one thread, to model machines that are not at
// hand.
#pragma once

#include <chrono>
#include <utility>
#include <vector>

namespace octavo {

// While one exists, its thread's calls split their steps for all the threads that they ask for, and run the
// tasks themselves.
class Rehearsal {
 public:
  using Clock = std::chrono::steady_clock;
  using Round = std::vector<double>;  // the seconds of each task between two barriers
  struct Step {
    size_t done = 0;     // how many of the program's steps are by now, since a chain does several at once
    double seconds = 0;  // with all that is done outside its rounds
    int seats = 1;
    std::vector<Round> rounds;
  };

  static inline thread_local Rehearsal* current = nullptr;

  Rehearsal() : outer_(std::exchange(current, this)) {}
  Rehearsal(const Rehearsal&) = delete;
  ~Rehearsal() { current = outer_; }

  void begin_step() { step_ = {}, began_ = Clock::now(); }
  Round& add_round() { return step_.rounds.emplace_back(); }
  void end_step(size_t done, int seats) {
    step_.done = done;
    step_.seconds = std::chrono::duration<double>(Clock::now() - began_).count();
    step_.seats = seats;
    steps.push_back(std::move(step_));
    begin_step();
  }

  std::vector<Step> steps;

 private:
  Rehearsal* outer_;
  Step step_;
  Clock::time_point began_;
};

}  // namespace octavo
