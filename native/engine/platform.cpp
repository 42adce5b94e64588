#include "engine/platform.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <new>

#ifdef OCTAVO_X86
#include <xmmintrin.h>
#endif

namespace octavo::platform {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

}  // namespace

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
  if (pages) munmap(pages, bytes);
}

void after_fork(void (*handler)()) { pthread_atfork(nullptr, nullptr, handler); }

#ifdef OCTAVO_X86

void relax() { _mm_pause(); }

StandardFloatMode::StandardFloatMode() : saved_(_mm_getcsr()) {
  _mm_setcsr(_MM_MASK_MASK | _MM_ROUND_NEAREST);
}

StandardFloatMode::~StandardFloatMode() { _mm_setcsr(saved_); }

#else

void relax() {}
StandardFloatMode::StandardFloatMode() = default;
StandardFloatMode::~StandardFloatMode() = default;

#endif

}  // namespace octavo::platform
