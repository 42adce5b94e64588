#include "engine/buffer.h"

#include <algorithm>
#include <utility>

#include "engine/platform.h"

namespace octavo {

Buffer::Buffer() : data_(nullptr), capacity_(0) {}

Buffer::Buffer(Buffer&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)), capacity_(std::exchange(other.capacity_, 0)) {}

Buffer::~Buffer() { release(); }

void Buffer::release() { platform::unmap_pages(std::exchange(data_, nullptr), std::exchange(capacity_, 0)); }

std::byte* Buffer::reserve(size_t bytes) {
  if (bytes > capacity_ || !data_) {
    // Pages cost nothing until they are touched, and headroom saves regrowing at each slightly longer input.
    const size_t wanted = platform::whole_pages(std::max(bytes, capacity_ + capacity_ / 2));
    release();
    data_ = platform::map_pages(wanted);
    capacity_ = wanted;
  }
  platform::mark_usable(data_, bytes, capacity_);
  return data_;
}

std::byte* Buffer::data() const { return data_; }

size_t Buffer::capacity() const { return capacity_; }

}  // namespace octavo
