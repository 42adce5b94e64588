// Prints the x86 features that the engine finds, so that a test can ask it of emulated CPUs.
#include <cstdio>

#include "engine/platform.h"

int main() {
  const octavo::platform::CpuFeatures cpu = octavo::platform::cpu_features();
  if (cpu.amx_int8 && cpu.amx_state) std::puts("amx");
  if (cpu.avx512_vnni) std::puts("avx512_vnni");
  if (cpu.avx_vnni) std::puts("avx_vnni");
  if (cpu.avx2) std::puts("avx2");
}
