// Everything that depends on the operating system or on the CPU's control registers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace octavo::platform {

// Rounds up to a size that map_pages can give.
size_t whole_pages(size_t bytes);
// Memory straight from the system, on huge pages when it is large. Throws std::bad_alloc.
std::byte* map_pages(size_t bytes);
void unmap_pages(std::byte* pages, size_t bytes);

// Tells AddressSanitizer, in a build that has it, how much of some pages may be used.
void mark_usable(std::byte* pages, size_t usable, size_t bytes);

// Each stands for all that its unit of kernels needs, from the CPU and from the system.
struct CpuFeatures {
  bool avx2, avx_vnni, avx512_vnni, neon_dot, neon_i8mm;
  // AMX's needs are apart, so that an error can name the one that is missing: the CPU has it, beside
  // avx512_vnni, and the system is a Linux that saves the tiles.
  bool amx_int8, amx_state;
};
CpuFeatures cpu_features();

// Asks Linux to let this process, and those that it forks, use AMX's tiles. Returns 0, or the error's number.
// From then on Linux refuses small stacks for signal handlers, so nobody should ask without need.
int request_amx_tiles();

// Calls `handler` in the child after every fork.
void after_fork(void (*handler)());

// The CPU that this thread is on, and those that it may use, in order. Only Linux says; else -1 and none.
int current_cpu();
std::vector<int> allowed_cpus();
// Moves this thread, and leaves the system as free as before to move it on.
void move_to_cpu(int cpu);

// Tells the CPU that this thread is waiting in a loop.
void relax();

// Sets IEEE rounding and subnormals for a scope. Other libraries switch on flush-to-zero, which changes bits.
class StandardFloatMode {
 public:
  StandardFloatMode();
  StandardFloatMode(const StandardFloatMode&) = delete;
  ~StandardFloatMode();

 private:
  [[maybe_unused]] uint64_t saved_ = 0;
};

}  // namespace octavo::platform
