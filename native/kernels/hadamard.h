// The orthonormal Hadamard transform of each run of kHadamardRun features, as graph/hadamard.py defines it.
#pragma once

// Features `Apart` apart become their sum and their difference. A product with 1 or -1 is exact, so the FMA
// rounds as the plain sum does.
template <int Apart>
OCTAVO_INLINE Floats butterfly(Floats value) {
  const Ints is_second = round_to_ints(lane_numbers()) & splat(Apart);
  const Floats sign = splat(1.0f) - to_floats(is_second) * splat(2.0f / Apart);
  return fma(value, sign, exchange_lanes<Apart>(value));
}

// Calls put(at, vector) with the transform of what get(at) gives, a run at a time, so it can work in place.
template <class Get, class Put>
OCTAVO_INLINE void for_each_hadamard_vector(int64_t width, const Get& get, const Put& put) {
  static_assert(kHadamardRun == 4 * kLanes);
  const auto mixed = [&](int64_t at) OCTAVO_INLINE_LAMBDA {
    return butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(get(at)))));
  };
  const Floats eighth = splat(0.125f);
  for (int64_t at = 0; at < width; at += kHadamardRun) {
    const Floats a = mixed(at), b = mixed(at + kLanes), sum = a + b, gap = a - b;
    const Floats c = mixed(at + 2 * kLanes), d = mixed(at + 3 * kLanes), later_sum = c + d, later_gap = c - d;
    put(at, (sum + later_sum) * eighth), put(at + kLanes, (gap + later_gap) * eighth);
    put(at + 2 * kLanes, (sum - later_sum) * eighth), put(at + 3 * kLanes, (gap - later_gap) * eighth);
  }
}

void hadamard(float* row, int64_t width) {
  for_each_hadamard_vector(
      width, [&](int64_t at) { return load(row + at); },
      [&](int64_t at, Floats value) { store(row + at, value); });
}
