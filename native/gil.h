// Scopes without and with the GIL, which are safe in a daemon thread while Python shuts down.
#pragma once

#include <Python.h>

#include <chrono>
#include <thread>

namespace octavo {

// Such a thread is ended, when it asks for the GIL, by unwinding its stack, which C++ would turn into an
// abort. It waits for the process to end instead, as Python itself has it do from 3.14 on.
template <class Acquire>
auto acquire_or_wait(const Acquire& acquire) noexcept {
  try {
    return acquire();
  } catch (...) {
    while (true) std::this_thread::sleep_for(std::chrono::hours(1));
  }
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    acquire_or_wait([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

class WithGil {
 public:
  WithGil() : state_(acquire_or_wait(PyGILState_Ensure)) {}
  WithGil(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

}  // namespace octavo
