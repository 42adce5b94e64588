#pragma once

#include <string>
#include <vector>

#include "engine/platform.h"
#include "kernels/api.h"

namespace octavo {

struct InstructionSet {
  const Kernels* kernels;
  bool usable;  // by this CPU
};

// The CPU's features, and those that a test build emulates.
platform::CpuFeatures usable_features();

// Those in this build that may be chosen unasked, fastest first.
const std::vector<InstructionSet>& instruction_sets();

// One of those, or AMX. Throws a RunError that says why, if it cannot run here.
const Kernels& kernels_named(const std::string& name);

}  // namespace octavo
