#include "isa/select.h"

#include "isa/isa.h"

namespace octavo {

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found;
#ifdef OCTAVO_X86
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef OCTAVO_EMULATE_AVX512
    const bool avx512 = avx2;
#else
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                        __builtin_cpu_supports("avx512vnni");
#endif
    found.push_back({&kAvx512VnniKernels, avx512});
    found.push_back({&kAvx2Kernels, avx2});
#endif
    found.push_back({&kPortableKernels, true});
    return found;
  }();
  return sets;
}

}  // namespace octavo
