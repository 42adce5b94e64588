// Helpers over the vector layer. Like every kernel header but api.h, this is included inside an instruction
// set's namespace, after that set's definitions of:
//
//   Floats, Ints, Mask        16 lanes each
//   + - * /, fma              IEEE, lane by lane
//   min(a, b), max(a, b)      b where either is NaN, as on x86
//   load_bytes, store_bytes   between lanes and bytes, saturating; the store also takes a panel's vectors
//   load_halves, store_halves between lanes and IEEE float16, to nearest even
//   exchange_lanes<n>(Floats) swaps the lanes that are n apart, for n of 1, 2, 4 or 8
//   fold(Floats, f)           combines lanes 8 apart, then 4, 2 and 1
//   dot(sums, u, s)           adds to each lane the sum of (u - kDotCentre) * s over the kWordCodes codes in
//                             its word. The centre is 128 where the instruction takes only signed bytes
#pragma once

constexpr int64_t kPanelWidth = kPanelVectors * kLanes;

template <class T>
constexpr T least(T a, T b) {
  return a < b ? a : b;
}

template <class T>
constexpr T most(T a, T b) {
  return a > b ? a : b;
}

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls work(Count<n>{}) for a run-time n in 1..Most, so that loops over n unroll into registers.
template <int Most, class Work>
OCTAVO_INLINE void with_count(int64_t n, const Work& work) {
  if constexpr (Most > 1) {
    if (n < Most) return with_count<Most - 1>(n, work);
  }
  work(Count<Most>{});
}

template <class T>
OCTAVO_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

// Hands out consecutive aligned arrays. With a null base it only measures.
struct Carver {
  std::byte* base;
  size_t used = 0;

  template <class T>
  T* take(int64_t count) {
    T* array = base ? reinterpret_cast<T*>(base + used) : nullptr;
    used += round_up(count * sizeof(T), 64);
    return array;
  }
};

OCTAVO_INLINE Floats lane_numbers() {
  static constexpr float kNumbers[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

struct AllLanes {
  static constexpr int64_t count = kLanes;
  OCTAVO_INLINE Floats get(const float* from) const { return load(from); }
  OCTAVO_INLINE void put(float* to, Floats value) const { store(to, value); }
  OCTAVO_INLINE Ints get(const uint8_t* from) const { return load_bytes(from); }
  OCTAVO_INLINE void put(uint8_t* to, Ints codes) const { store_bytes(to, codes); }
  OCTAVO_INLINE Floats keep(Floats value, float) const { return value; }
};

#ifndef OCTAVO_MASKS_BYTES
OCTAVO_INLINE Ints load_first_bytes(const uint8_t* from, int64_t count) {
  if (count == kLanes) return load_bytes(from);
  uint8_t whole[kLanes] = {};
  std::memcpy(whole, from, count);
  return load_bytes(whole);
}

OCTAVO_INLINE void store_first_bytes(uint8_t* to, const Ints (&codes)[1], int64_t count) {
  if (count == kLanes) return store_bytes(to, codes[0]);
  uint8_t whole[kLanes];
  store_bytes(whole, codes[0]);
  std::memcpy(to, whole, count);
}
#endif

// The end of a row. Lanes past it read as zero, and `keep` sets them to what a reduction ignores.
struct FirstLanes {
  int64_t count;

  OCTAVO_INLINE Floats get(const float* from) const { return load_first(from, count); }
  OCTAVO_INLINE void put(float* to, Floats value) const { store_first(to, value, count); }
  OCTAVO_INLINE Ints get(const uint8_t* from) const { return load_first_bytes(from, count); }
  OCTAVO_INLINE void put(uint8_t* to, Ints codes) const {
    const Ints one[] = {codes};
    store_first_bytes(to, one, count);
  }
  OCTAVO_INLINE Floats keep(Floats value, float otherwise) const {
    return select(lane_numbers() < splat(static_cast<float>(count)), value, splat(otherwise));
  }
};

template <class Work>
OCTAVO_INLINE void for_each_vector(int64_t count, const Work& work) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) work(at, AllLanes{});
  if (at < count) work(at, FirstLanes{count - at});
}

OCTAVO_INLINE float sum_lanes(Floats value) {
  return fold(value, [](auto a, auto b) { return a + b; });
}

OCTAVO_INLINE float max_lane(Floats value) {
  return fold(value, [](auto a, auto b) { return a > b ? a : b; });
}

OCTAVO_INLINE Floats abs(Floats value) { return as_floats(as_ints(value) & splat(INT32_MAX)); }

// For code that is written once over float32 and float16.
OCTAVO_INLINE Floats load_numbers(const float* from) { return load(from); }
OCTAVO_INLINE Floats load_numbers(const uint16_t* from) { return load_halves(from); }
OCTAVO_INLINE void store_numbers(float* to, Floats value) { store(to, value); }
OCTAVO_INLINE void store_numbers(uint16_t* to, Floats value) { store_halves(to, value); }

OCTAVO_INLINE Floats rounded_to_halves(Floats value) {
  uint16_t halves[kLanes];
  store_halves(halves, value);
  return load_halves(halves);
}

// The magnitude must not be negative.
OCTAVO_INLINE Floats with_sign_of(Floats magnitude, Floats sign) {
  return as_floats(as_ints(magnitude) | (as_ints(sign) & splat(INT32_MIN)));
}
