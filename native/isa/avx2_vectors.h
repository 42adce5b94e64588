// The vector layer on 256-bit registers, two to a vector, all but `dot`. Included inside a unit's namespace.
#pragma once

// Left to itself, GCC assigns such a pair in 16-byte pieces, some by way of the stack and integer registers.
#define OCTAVO_REGISTER_PAIR(Type, Register)           \
  struct Type {                                        \
    Register low, high;                                \
    Type() = default;                                  \
    Type(const Type&) = default;                       \
    OCTAVO_INLINE Type& operator=(const Type& other) { \
      low = other.low, high = other.high;              \
      return *this;                                    \
    }                                                  \
  }
OCTAVO_REGISTER_PAIR(Floats, __m256);
OCTAVO_REGISTER_PAIR(Ints, __m256i);
#undef OCTAVO_REGISTER_PAIR
using Mask = Floats;

OCTAVO_INLINE __m256i load_register(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}
OCTAVO_INLINE void store_register(void* to, __m256i a) { _mm256_storeu_si256(static_cast<__m256i*>(to), a); }

OCTAVO_INLINE __m128i load_half(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
OCTAVO_INLINE void store_half(void* to, __m128i a) { _mm_storeu_si128(static_cast<__m128i*>(to), a); }

OCTAVO_INLINE Floats splat(float a) { return {_mm256_set1_ps(a), _mm256_set1_ps(a)}; }
OCTAVO_INLINE Ints splat(int32_t a) { return {_mm256_set1_epi32(a), _mm256_set1_epi32(a)}; }
OCTAVO_INLINE Floats load(const float* from) { return {_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)}; }
OCTAVO_INLINE Ints load(const int32_t* from) { return {load_register(from), load_register(from + 8)}; }
OCTAVO_INLINE void store(float* to, Floats a) {
  _mm256_storeu_ps(to, a.low);
  _mm256_storeu_ps(to + 8, a.high);
}
OCTAVO_INLINE void store(int32_t* to, Ints a) {
  store_register(to, a.low);
  store_register(to + 8, a.high);
}

OCTAVO_INLINE Ints first_lanes(int64_t count) {
  static constexpr int32_t kOnesThenZeros[2 * kLanes] = {-1, -1, -1, -1, -1, -1, -1, -1,
                                                         -1, -1, -1, -1, -1, -1, -1, -1};
  return load(kOnesThenZeros + kLanes - count);
}
OCTAVO_INLINE Floats load_first(const float* from, int64_t count) {
  const Ints mask = first_lanes(count);
  return {_mm256_maskload_ps(from, mask.low), _mm256_maskload_ps(from + 8, mask.high)};
}
OCTAVO_INLINE void store_first(float* to, Floats a, int64_t count) {
  const Ints mask = first_lanes(count);
  _mm256_maskstore_ps(to, mask.low, a.low);
  _mm256_maskstore_ps(to + 8, mask.high, a.high);
}
OCTAVO_INLINE void store_bytes(uint8_t* to, Ints a) {
  const __m256i halves = _mm256_permute4x64_epi64(_mm256_packs_epi32(a.low, a.high), 0xD8);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm_packus_epi16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}

OCTAVO_INLINE void store_bytes(uint8_t* to, const Ints (&a)[kPanelVectors]) { store_bytes(to, a[0]); }
OCTAVO_INLINE void store_rows(uint8_t* to, int64_t stride, const Ints (&a)[4][1]) {
  OCTAVO_UNROLL for (int row = 0; row < 4; row += 2) {
    const __m256i mixed = _mm256_packus_epi16(_mm256_packs_epi32(a[row][0].low, a[row][0].high),
                                              _mm256_packs_epi32(a[row + 1][0].low, a[row + 1][0].high));
    const __m256i both = _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + row * stride), _mm256_castsi256_si128(both));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + (row + 1) * stride), _mm256_extracti128_si256(both, 1));
  }
}
OCTAVO_INLINE Floats load_halves(const uint16_t* from) {
  const auto* eights = reinterpret_cast<const __m128i*>(from);
  return {_mm256_cvtph_ps(_mm_loadu_si128(eights)), _mm256_cvtph_ps(_mm_loadu_si128(eights + 1))};
}
OCTAVO_INLINE void store_halves(uint16_t* to, Floats a) {
  auto* eights = reinterpret_cast<__m128i*>(to);
  _mm_storeu_si128(eights, _mm256_cvtps_ph(a.low, _MM_FROUND_TO_NEAREST_INT));
  _mm_storeu_si128(eights + 1, _mm256_cvtps_ph(a.high, _MM_FROUND_TO_NEAREST_INT));
}
OCTAVO_INLINE Ints load_bytes(const uint8_t* from) {
  const auto eight = [](const uint8_t* at) {
    return _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(at)));
  };
  return {eight(from), eight(from + 8)};
}

#define OCTAVO_BINARY(Type, name, instruction) \
  OCTAVO_INLINE Type name(Type a, Type b) { return {instruction(a.low, b.low), instruction(a.high, b.high)}; }
OCTAVO_BINARY(Floats, operator+, _mm256_add_ps)
OCTAVO_BINARY(Floats, operator-, _mm256_sub_ps)
OCTAVO_BINARY(Floats, operator*, _mm256_mul_ps)
OCTAVO_BINARY(Floats, operator/, _mm256_div_ps)
OCTAVO_BINARY(Floats, min, _mm256_min_ps)
OCTAVO_BINARY(Floats, max, _mm256_max_ps)
OCTAVO_BINARY(Ints, operator+, _mm256_add_epi32)
OCTAVO_BINARY(Ints, operator-, _mm256_sub_epi32)
OCTAVO_BINARY(Ints, operator*, _mm256_mullo_epi32)
OCTAVO_BINARY(Ints, operator&, _mm256_and_si256)
OCTAVO_BINARY(Ints, operator|, _mm256_or_si256)
OCTAVO_BINARY(Ints, max, _mm256_max_epi32)
#undef OCTAVO_BINARY

OCTAVO_INLINE Floats fma(Floats a, Floats b, Floats c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}
OCTAVO_INLINE Mask operator<(Floats a, Floats b) {
  return {_mm256_cmp_ps(a.low, b.low, _CMP_LT_OQ), _mm256_cmp_ps(a.high, b.high, _CMP_LT_OQ)};
}
OCTAVO_INLINE Floats select(Mask mask, Floats a, Floats b) {
  return {_mm256_blendv_ps(b.low, a.low, mask.low), _mm256_blendv_ps(b.high, a.high, mask.high)};
}
OCTAVO_INLINE Ints shift_right(Ints a, int by) {
  return {_mm256_srli_epi32(a.low, by), _mm256_srli_epi32(a.high, by)};
}
OCTAVO_INLINE Ints shift_left(Ints a, int by) {
  return {_mm256_slli_epi32(a.low, by), _mm256_slli_epi32(a.high, by)};
}

OCTAVO_INLINE Ints as_ints(Floats a) { return {_mm256_castps_si256(a.low), _mm256_castps_si256(a.high)}; }
OCTAVO_INLINE Floats as_floats(Ints a) { return {_mm256_castsi256_ps(a.low), _mm256_castsi256_ps(a.high)}; }
OCTAVO_INLINE Floats to_floats(Ints a) { return {_mm256_cvtepi32_ps(a.low), _mm256_cvtepi32_ps(a.high)}; }
OCTAVO_INLINE Ints round_to_ints(Floats a) { return {_mm256_cvtps_epi32(a.low), _mm256_cvtps_epi32(a.high)}; }
OCTAVO_INLINE float first_lane(Floats a) { return _mm256_cvtss_f32(a.low); }

template <int Apart>
OCTAVO_INLINE Floats exchange_lanes(Floats a) {
  if constexpr (Apart == 8) return {a.high, a.low};
  if constexpr (Apart == 4)
    return {_mm256_permute2f128_ps(a.low, a.low, 1), _mm256_permute2f128_ps(a.high, a.high, 1)};
  constexpr int kOrder = Apart == 1 ? 0xB1 : 0x4E;
  return {_mm256_permute_ps(a.low, kOrder), _mm256_permute_ps(a.high, kOrder)};
}

template <class Combine>
OCTAVO_INLINE float fold(Floats a, const Combine& combine) {
  const __m256 eight = combine(a.low, a.high);
  const __m128 four = combine(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
  const __m128 two = combine(four, _mm_movehl_ps(four, four));
  return combine(two[0], two[1]);
}

OCTAVO_INLINE void transpose_registers(__m256 (&rows)[8]) {
  __m256 pairs[8], quads[8];
  OCTAVO_UNROLL for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  OCTAVO_UNROLL for (int i = 0; i < 4; ++i) {
    const int from = i / 2 * 4 + i % 2;
    quads[2 * i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    quads[2 * i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xEE);
  }
  OCTAVO_UNROLL for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

OCTAVO_INLINE void transpose(Floats* rows) {
  __m256 block[8], upper_right[8];
  const auto turn = [&](int first, __m256 Floats::* half) OCTAVO_INLINE_LAMBDA {
    OCTAVO_UNROLL for (int i = 0; i < 8; ++i) block[i] = rows[first + i].*half;
    transpose_registers(block);
  };
  const auto put = [&](int first, __m256 Floats::* half, const __m256(&from)[8]) OCTAVO_INLINE_LAMBDA {
    OCTAVO_UNROLL for (int i = 0; i < 8; ++i) rows[first + i].*half = from[i];
  };
  turn(0, &Floats::low), put(0, &Floats::low, block);
  turn(8, &Floats::high), put(8, &Floats::high, block);
  turn(8, &Floats::low);
  OCTAVO_UNROLL for (int i = 0; i < 8; ++i) upper_right[i] = block[i];
  turn(0, &Floats::high), put(8, &Floats::low, block), put(0, &Floats::high, upper_right);
}

OCTAVO_INLINE void interleave(const uint8_t* const (&lines)[4], Ints (&words)[1]) {
  const auto twice = [&](int i) OCTAVO_INLINE_LAMBDA {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(lines[i])));
  };
  const __m256i zip =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15));
  // Each half of the register takes eight tokens of two lines.
  const auto pairs = [&](int first) OCTAVO_INLINE_LAMBDA {
    const __m256d halves =
        _mm256_shuffle_pd(_mm256_castsi256_pd(twice(first)), _mm256_castsi256_pd(twice(first + 1)), 0xC);
    return _mm256_shuffle_epi8(_mm256_castpd_si256(halves), zip);
  };
  const __m256i earlier = pairs(0), later = pairs(2);
  words[0] = {_mm256_unpacklo_epi16(earlier, later), _mm256_unpackhi_epi16(earlier, later)};
}
