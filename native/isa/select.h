#pragma once

#include <vector>

#include "kernels/api.h"

namespace octavo {

struct InstructionSet {
  const Kernels* kernels;
  bool usable;  // by this CPU
};

// Those in this build, fastest first.
const std::vector<InstructionSet>& instruction_sets();

}  // namespace octavo
