#include "engine/platform.h"

#include <cerrno>
#include <new>

#ifdef _WIN32
#include <windows.h>
#else
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

#ifdef OCTAVO_X86
#include <cpuid.h>
#include <xmmintrin.h>
#elif defined(OCTAVO_ARM) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(OCTAVO_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#ifdef __linux__
#include <sys/syscall.h>
#endif

#ifdef OCTAVO_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#endif

namespace octavo::platform {

#ifdef _WIN32

size_t whole_pages(size_t bytes) {
  constexpr size_t kGranule = size_t{64} << 10;
  return bytes == 0 ? kGranule : (bytes + kGranule - 1) / kGranule * kGranule;
}

std::byte* map_pages(size_t bytes) {
  void* pages = VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (!pages) throw std::bad_alloc();
  return static_cast<std::byte*>(pages);
}

void unmap_pages(std::byte* pages, size_t) {
  if (pages) VirtualFree(pages, 0, MEM_RELEASE);
}

void after_fork(void (*)()) {}

#else

constexpr size_t kHugePage = size_t{2} << 20;

size_t whole_pages(size_t bytes) {
  const size_t page = bytes >= kHugePage ? kHugePage : static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return bytes == 0 ? page : (bytes + page - 1) / page * page;
}

std::byte* map_pages(size_t bytes) {
  // Huge pages need an aligned address, so map one more and hand back the ends.
  const size_t slack = bytes >= kHugePage ? kHugePage : 0;
  void* mapped = mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  auto* start = static_cast<std::byte*>(mapped);
  if (slack == 0) return start;
  const size_t lead = -reinterpret_cast<uintptr_t>(start) % kHugePage;
  if (lead) munmap(start, lead);
  munmap(start + lead + bytes, slack - lead);
#ifdef MADV_HUGEPAGE
  madvise(start + lead, bytes, MADV_HUGEPAGE);
#endif
  return start + lead;
}

void unmap_pages(std::byte* pages, size_t bytes) {
  if (!pages) return;
  mark_usable(pages, bytes, bytes);
  munmap(pages, bytes);
}

void after_fork(void (*handler)()) { pthread_atfork(nullptr, nullptr, handler); }

#endif

#ifdef __linux__

int current_cpu() { return sched_getcpu(); }

std::vector<int> allowed_cpus() {
  std::vector<int> cpus;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
  }
  return cpus;
}

void move_to_cpu(int cpu) {
  cpu_set_t allowed, only;
  CPU_ZERO(&only);
  CPU_SET(cpu, &only);
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0 && sched_setaffinity(0, sizeof only, &only) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}

#else

int current_cpu() { return -1; }
std::vector<int> allowed_cpus() { return {}; }
void move_to_cpu(int) {}

#endif

#ifdef OCTAVO_ADDRESS_SANITIZER
void mark_usable(std::byte* pages, size_t usable, size_t bytes) {
  __asan_unpoison_memory_region(pages, usable);
  __asan_poison_memory_region(pages + usable, bytes - usable);
}
#else
void mark_usable(std::byte*, size_t, size_t) {}
#endif

#ifdef OCTAVO_X86

namespace {

struct CpuidLeaf {
  unsigned eax, ebx, ecx, edx;
};

// All zeros for a leaf that the CPU lacks.
CpuidLeaf cpuid(unsigned leaf, unsigned subleaf) {
  CpuidLeaf found{};
  __get_cpuid_count(leaf, subleaf, &found.eax, &found.ebx, &found.ecx, &found.edx);
  return found;
}

// XCR0, which has a bit for each set of registers that the system saves. It faults without OSXSAVE.
unsigned saved_registers() {
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

}  // namespace

// Asks the CPU itself, since __builtin_cpu_supports reports nothing for vendors such as Hygon and Zhaoxin.
CpuFeatures cpu_features() {
  constexpr unsigned kYmmState = 0x06, kAvxVnni = 1 << 4, kAmxTileAndInt8 = 3 << 24;
#ifdef __APPLE__
  constexpr unsigned kZmmState = 0;  // macOS turns it on at a thread's first use
#else
  constexpr unsigned kZmmState = 0xE0;
#endif
  if (!has_all(cpuid(1, 0).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return {};
  const unsigned saved = saved_registers();
  const CpuidLeaf extended = cpuid(7, 0);
  CpuFeatures cpu{};
  cpu.avx2 = has_all(saved, kYmmState) && has_all(extended.ebx, bit_AVX2);
  cpu.avx_vnni = cpu.avx2 && extended.eax >= 1 && has_all(cpuid(7, 1).eax, kAvxVnni);
  cpu.avx512_vnni = cpu.avx2 && has_all(saved, kZmmState) && has_all(extended.ecx, bit_AVX512VNNI) &&
                    has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  cpu.amx_int8 = cpu.avx512_vnni && has_all(extended.edx, kAmxTileAndInt8);
#ifdef __linux__
  constexpr unsigned kTileState = 3 << 17;
  cpu.amx_state = has_all(saved, kTileState);
#endif
  return cpu;
}

int request_amx_tiles() {
#ifdef __linux__
  constexpr long kRequestPermission = 0x1023, kTileData = 18;  // older headers lack ARCH_REQ_XCOMP_PERM
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0 ? 0 : errno;
#else
  return ENOSYS;
#endif
}

void relax() { _mm_pause(); }

StandardFloatMode::StandardFloatMode() : saved_(_mm_getcsr()) {
  _mm_setcsr(_MM_MASK_MASK | _MM_ROUND_NEAREST);
}

StandardFloatMode::~StandardFloatMode() { _mm_setcsr(static_cast<unsigned>(saved_)); }

#elif defined(OCTAVO_ARM)

CpuFeatures cpu_features() {
  CpuFeatures cpu{};
#ifdef __linux__
  constexpr unsigned long kDotProduct = 1 << 20, kI8mm = 1 << 13;  // older headers lack their names
  cpu.neon_dot = getauxval(AT_HWCAP) & kDotProduct;
  cpu.neon_i8mm = cpu.neon_dot && (getauxval(AT_HWCAP2) & kI8mm);
#elif defined(__APPLE__)
  int has_i8mm = 0;
  size_t size = sizeof has_i8mm;
  cpu.neon_dot = true;  // in every Apple chip that runs macOS
  cpu.neon_i8mm = sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0) == 0 && has_i8mm;
#elif defined(_WIN32)
  constexpr DWORD kDotProduct = 43;
  cpu.neon_dot = IsProcessorFeaturePresent(kDotProduct);
#endif
  return cpu;
}

void relax() { asm volatile("isb"); }  // `yield` takes no time on a core with one thread

StandardFloatMode::StandardFloatMode() {
  asm volatile("mrs %0, fpcr" : "=r"(saved_));
  if (saved_) asm volatile("msr fpcr, xzr" ::: "memory");
}

StandardFloatMode::~StandardFloatMode() {
  if (saved_) asm volatile("msr fpcr, %0" : : "r"(saved_) : "memory");
}

#else

CpuFeatures cpu_features() { return {}; }
void relax() {}
StandardFloatMode::StandardFloatMode() = default;
StandardFloatMode::~StandardFloatMode() = default;

#endif

}  // namespace octavo::platform
