#include "isa/select.h"

#include "engine/platform.h"
#include "isa/isa.h"

namespace octavo {

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found;
    [[maybe_unused]] platform::CpuFeatures cpu = platform::cpu_features();
#ifdef OCTAVO_EMULATE_AVX512
    cpu.avx512_vnni = cpu.avx2;
#endif
#ifdef OCTAVO_EMULATE_AVXVNNI
    cpu.avx_vnni = cpu.avx2;
#endif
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

}  // namespace octavo
