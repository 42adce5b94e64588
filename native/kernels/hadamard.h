// The orthonormal Hadamard transform of each run of kHadamardRun features, as graph/hadamard.py defines it.
#pragma once

// Features `Apart` apart become their sum and their difference. A product with 1 or -1 is exact, so the FMA
// rounds as the plain sum does.
template <int Apart, int N>
OCTAVO_INLINE Bundle<Floats, N> butterfly(const Bundle<Floats, N>& values) {
  const Ints is_second = round_to_ints(lane_numbers()) & splat(Apart);
  const Floats sign = splat(1.0f) - to_floats(is_second) * splat(2.0f / Apart);
  return fma(values, sign,
             bundle_of<N>([&](int i) OCTAVO_INLINE_LAMBDA { return exchange_lanes<Apart>(values.part[i]); }));
}

// Calls put(at, vector) with the transform of what get(at) gives, a few runs at a time, so it can work in
// place.
template <class Get, class Put>
OCTAVO_INLINE void for_each_hadamard_vector(int64_t width, const Get& get, const Put& put) {
  static_assert(kHadamardRun == 4 * kLanes);
  const auto transform = [&](int64_t first, auto runs) OCTAVO_INLINE_LAMBDA {
    const auto given =
        bundle_of<4 * runs.value>([&](int i) OCTAVO_INLINE_LAMBDA { return get(first + i * kLanes); });
    const auto mixed = butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(given))));
    OCTAVO_UNROLL for (int run = 0; run < runs.value; ++run) {
      const Floats *part = mixed.part + 4 * run, eighth = splat(0.125f);
      const Floats sum = part[0] + part[1], gap = part[0] - part[1], later_sum = part[2] + part[3],
                   later_gap = part[2] - part[3];
      const int64_t at = first + run * kHadamardRun;
      put(at, (sum + later_sum) * eighth), put(at + kLanes, (gap + later_gap) * eighth);
      put(at + 2 * kLanes, (sum - later_sum) * eighth), put(at + 3 * kLanes, (gap - later_gap) * eighth);
    }
  };
  constexpr int kRuns = kPanelVectors > 1 ? 3 : 1;  // side by side, where a vector is one of 32 registers
  int64_t at = 0;
  for (; at + kRuns * kHadamardRun <= width; at += kRuns * kHadamardRun) transform(at, Count<kRuns>{});
  for (; kRuns > 1 && at < width; at += kHadamardRun) transform(at, Count<1>{});
}

void hadamard(float* row, int64_t width) {
  for_each_hadamard_vector(
      width, [&](int64_t at) { return load(row + at); },
      [&](int64_t at, Floats value) { store(row + at, value); });
}
