// Several vectors that go through each operation together.
//
// An activation is a chain of twenty dependent operations. Run a vector at a time, the chains are too long
// for the CPU to overlap, and it waits on latency. A bundle writes them out side by side. No bit changes.
#pragma once

template <class Vector, int N>
struct Bundle {
  Vector part[N];
};

template <int N, class PartAt>
OCTAVO_INLINE auto bundle_of(const PartAt& part_at) {
  Bundle<decltype(part_at(0)), N> bundle;
  OCTAVO_UNROLL for (int i = 0; i < N; ++i) bundle.part[i] = part_at(i);
  return bundle;
}

// A lone vector among bundles, such as a constant, goes with every part.
template <class T>
constexpr int kParts = 0;
template <class Vector, int N>
constexpr int kParts<Bundle<Vector, N>> = N;

template <class Vector>
OCTAVO_INLINE const Vector& part_of(const Vector& vector, int) {
  return vector;
}

template <class Vector, int N>
OCTAVO_INLINE const Vector& part_of(const Bundle<Vector, N>& bundle, int i) {
  return bundle.part[i];
}

#define OCTAVO_BUNDLED(name)                                                                        \
  template <class... T, int N = (kParts<T> | ...), class = std::enable_if_t<(N > 0)>>               \
  OCTAVO_INLINE auto name(const T&... operands) {                                                   \
    return bundle_of<N>([&](int i) OCTAVO_INLINE_LAMBDA { return name(part_of(operands, i)...); }); \
  }
OCTAVO_BUNDLED(fma)
OCTAVO_BUNDLED(min)
OCTAVO_BUNDLED(max)
OCTAVO_BUNDLED(select)
OCTAVO_BUNDLED(shift_left)
OCTAVO_BUNDLED(as_ints)
OCTAVO_BUNDLED(as_floats)
OCTAVO_BUNDLED(abs)
OCTAVO_BUNDLED(with_sign_of)
#undef OCTAVO_BUNDLED

#define OCTAVO_BUNDLED(symbol)                                                                           \
  template <class A, class B, int N = kParts<A> | kParts<B>, class = std::enable_if_t<(N > 0)>>          \
  OCTAVO_INLINE auto operator symbol(const A& a, const B& b) {                                           \
    return bundle_of<N>([&](int i) OCTAVO_INLINE_LAMBDA { return part_of(a, i) symbol part_of(b, i); }); \
  }
OCTAVO_BUNDLED(+)
OCTAVO_BUNDLED(-)
OCTAVO_BUNDLED(*)
OCTAVO_BUNDLED(/)
OCTAVO_BUNDLED(<)
OCTAVO_BUNDLED(|)
#undef OCTAVO_BUNDLED
