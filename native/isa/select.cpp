#include "isa/select.h"

#include "engine/run_error.h"
#include "isa/amx.h"
#include "isa/isa.h"

namespace octavo {

platform::CpuFeatures usable_features() {
  platform::CpuFeatures cpu = platform::cpu_features();
#ifdef OCTAVO_EMULATE_AVX512
  cpu.avx512_vnni = cpu.amx_int8 = cpu.amx_state = cpu.avx2;
#endif
#ifdef OCTAVO_EMULATE_AVXVNNI
  cpu.avx_vnni = cpu.avx2;
#endif
  return cpu;
}

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found;
    [[maybe_unused]] const platform::CpuFeatures cpu = usable_features();
#ifdef OCTAVO_X86
    found = {
        {&kAvx512VnniKernels, cpu.avx512_vnni}, {&kAvxVnniKernels, cpu.avx_vnni}, {&kAvx2Kernels, cpu.avx2}};
#elif defined(OCTAVO_ARM)
    found = {{&kNeonI8mmKernels, cpu.neon_i8mm}, {&kNeonDotKernels, cpu.neon_dot}};
#endif
    found.push_back({&kPortableKernels, true});
    return found;
  }();
  return sets;
}

const Kernels& kernels_named(const std::string& name) {
#ifdef OCTAVO_X86
  if (name == kAmxName) return start_amx();
#endif
  for (const auto& [kernels, usable] : instruction_sets()) {
    if (usable && name == kernels->name) return *kernels;
  }
  throw RunError("this CPU cannot run the instruction set " + name);
}

}  // namespace octavo
