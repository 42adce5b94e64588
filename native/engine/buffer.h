#pragma once

#include <cstddef>

namespace octavo {

// Cache-line-aligned bytes that only ever grow. Its methods are defined out of line, so kernels may call
// them.
class Buffer {
 public:
  Buffer();
  Buffer(Buffer&& other) noexcept;
  ~Buffer();

  // Makes room for `bytes`. What it held is lost if it has to grow.
  std::byte* reserve(size_t bytes);
  void release();
  std::byte* data() const;
  size_t capacity() const;

 private:
  std::byte* data_;
  size_t capacity_;
};

}  // namespace octavo
