#pragma once

#include <stdexcept>

namespace octavo {

// Inputs that this program cannot take. Python adds what it knows about them.
struct RunError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw RunError(otherwise);
}

}  // namespace octavo
