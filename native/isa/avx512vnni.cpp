// AVX-512 with VNNI. A vector is one register.
#ifdef OCTAVO_EMULATE_AVX512
#include "isa/emulated_avx512.h"
#else
// GCC 12 takes its own intrinsics' deliberately undefined registers for mistakes.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "isa/amx.h"
#include "isa/isa.h"

namespace octavo {
namespace {

// A tile of 6 rows by 4 vectors takes 24 of the 32 registers, and 10 loads for 24 multiplications.
constexpr int kWordCodes = 4, kPanelVectors = 4, kTileRows = 6, kEpilogueRows = 1, kAttentionTile = 16,
              kLimitRegisters = 1;
constexpr bool kPairsSaturate = false;
constexpr int32_t kDotCentre = 0;
constexpr int kWideStrip = 4, kSparseBlockRows = 64;
// Up to this share of blocks, less a group's fixed work counted in blocks, the sparse product is the faster
// from about 24 tokens on.
constexpr int kDensestSparsePercent = 65, kSparseGroupCost = 16;

struct Floats {
  __m512 lanes;
};
struct Ints {
  __m512i lanes;
};
using Mask = __mmask16;

OCTAVO_INLINE Floats splat(float a) { return {_mm512_set1_ps(a)}; }
OCTAVO_INLINE Ints splat(int32_t a) { return {_mm512_set1_epi32(a)}; }
OCTAVO_INLINE Floats load(const float* from) { return {_mm512_loadu_ps(from)}; }
OCTAVO_INLINE Ints load(const int32_t* from) { return {_mm512_loadu_si512(from)}; }
OCTAVO_INLINE void store(float* to, Floats a) { _mm512_storeu_ps(to, a.lanes); }
OCTAVO_INLINE void store(int32_t* to, Ints a) { _mm512_storeu_si512(to, a.lanes); }

OCTAVO_INLINE Mask first_lanes(int64_t count) { return static_cast<Mask>((1u << count) - 1); }
OCTAVO_INLINE Floats load_first(const float* from, int64_t count) {
  return {_mm512_maskz_loadu_ps(first_lanes(count), from)};
}
OCTAVO_INLINE void store_first(float* to, Floats a, int64_t count) {
  _mm512_mask_storeu_ps(to, first_lanes(count), a.lanes);
}
OCTAVO_INLINE void store_bytes(uint8_t* to, Ints a) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm512_cvtusepi32_epi8(_mm512_max_epi32(a.lanes, _mm512_setzero_si512())));
}

// Transposes the register's 4 by 4 words. Packing and unpacking keep to each quarter, which this undoes.
OCTAVO_INLINE __m512i across_quarters(__m512i a) {
  return _mm512_permutexvar_epi32(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), a);
}

template <int Vectors>
OCTAVO_INLINE __m512i packed_bytes(const Ints (&a)[Vectors]) {
  const __m512i low = _mm512_packs_epi32(a[0].lanes, a[1 % Vectors].lanes);
  const __m512i high = Vectors > 2 ? _mm512_packs_epi32(a[2 % Vectors].lanes, a[Vectors - 1].lanes) : low;
  return across_quarters(_mm512_packus_epi16(low, high));
}

OCTAVO_INLINE void store_bytes(uint8_t* to, const Ints (&a)[kPanelVectors]) {
  _mm512_storeu_si512(to, packed_bytes(a));
}

#define OCTAVO_MASKS_BYTES
OCTAVO_INLINE Ints load_first_bytes(const uint8_t* from, int64_t count) {
  return {_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(first_lanes(count), from))};
}
template <int Vectors>
OCTAVO_INLINE void store_first_bytes(uint8_t* to, const Ints (&a)[Vectors], int64_t count) {
  _mm512_mask_storeu_epi8(to, ~uint64_t{0} >> (64 - count), packed_bytes(a));
}

OCTAVO_INLINE Floats load_halves(const uint16_t* from) {
  return {_mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)))};
}
OCTAVO_INLINE void store_halves(uint16_t* to, Floats a) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtps_ph(a.lanes, _MM_FROUND_TO_NEAREST_INT));
}
OCTAVO_INLINE Ints load_bytes(const uint8_t* from) {
  return {_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)))};
}

#define OCTAVO_BINARY(Type, name, instruction) \
  OCTAVO_INLINE Type name(Type a, Type b) { return {instruction(a.lanes, b.lanes)}; }
OCTAVO_BINARY(Floats, operator+, _mm512_add_ps)
OCTAVO_BINARY(Floats, operator-, _mm512_sub_ps)
OCTAVO_BINARY(Floats, operator*, _mm512_mul_ps)
OCTAVO_BINARY(Floats, operator/, _mm512_div_ps)
OCTAVO_BINARY(Floats, min, _mm512_min_ps)
OCTAVO_BINARY(Floats, max, _mm512_max_ps)
OCTAVO_BINARY(Ints, operator+, _mm512_add_epi32)
OCTAVO_BINARY(Ints, operator-, _mm512_sub_epi32)
OCTAVO_BINARY(Ints, operator*, _mm512_mullo_epi32)
OCTAVO_BINARY(Ints, operator&, _mm512_and_si512)
OCTAVO_BINARY(Ints, operator|, _mm512_or_si512)
OCTAVO_BINARY(Ints, max, _mm512_max_epi32)
#undef OCTAVO_BINARY

OCTAVO_INLINE Floats fma(Floats a, Floats b, Floats c) {
  return {_mm512_fmadd_ps(a.lanes, b.lanes, c.lanes)};
}
OCTAVO_INLINE Mask operator<(Floats a, Floats b) { return _mm512_cmp_ps_mask(a.lanes, b.lanes, _CMP_LT_OQ); }
OCTAVO_INLINE Floats select(Mask mask, Floats a, Floats b) {
  return {_mm512_mask_blend_ps(mask, b.lanes, a.lanes)};
}
OCTAVO_INLINE Ints shift_right(Ints a, int by) { return {_mm512_srli_epi32(a.lanes, by)}; }
OCTAVO_INLINE Ints shift_left(Ints a, int by) { return {_mm512_slli_epi32(a.lanes, by)}; }

OCTAVO_INLINE Ints as_ints(Floats a) { return {_mm512_castps_si512(a.lanes)}; }
OCTAVO_INLINE Floats as_floats(Ints a) { return {_mm512_castsi512_ps(a.lanes)}; }
OCTAVO_INLINE Floats to_floats(Ints a) { return {_mm512_cvtepi32_ps(a.lanes)}; }
OCTAVO_INLINE Ints round_to_ints(Floats a) { return {_mm512_cvtps_epi32(a.lanes)}; }
OCTAVO_INLINE float first_lane(Floats a) { return a.lanes[0]; }

template <int Apart>
OCTAVO_INLINE Floats exchange_lanes(Floats a) {
  if constexpr (Apart < 4) return {_mm512_permute_ps(a.lanes, Apart == 1 ? 0xB1 : 0x4E)};
  return {_mm512_shuffle_f32x4(a.lanes, a.lanes, Apart == 4 ? 0xB1 : 0x4E)};
}

template <class Combine>
OCTAVO_INLINE float fold(Floats a, const Combine& combine) {
  const __m256 eight = combine(_mm512_castps512_ps256(a.lanes), _mm512_extractf32x8_ps(a.lanes, 1));
  const __m128 four = combine(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
  const __m128 two = combine(four, _mm_movehl_ps(four, four));
  return combine(two[0], two[1]);
}

// Interleaving rows i and i + 8 rotates an element's 8-bit address by one bit. Four times swaps its halves.
OCTAVO_INLINE void transpose(Floats* rows) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  OCTAVO_UNROLL for (int round = 0; round < 4; ++round) {
    Floats mixed[kLanes];
    OCTAVO_UNROLL for (int i = 0; i < 8; ++i) {
      mixed[2 * i] = {_mm512_permutex2var_ps(rows[i].lanes, low, rows[i + 8].lanes)};
      mixed[2 * i + 1] = {_mm512_permutex2var_ps(rows[i].lanes, high, rows[i + 8].lanes)};
    }
    OCTAVO_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

OCTAVO_INLINE Ints dot(Ints sums, Ints unsigned_words, Ints signed_words) {
#ifdef OCTAVO_EMULATE_AVX512
  return {_mm512_dpbusd_epi32(sums.lanes, unsigned_words.lanes, signed_words.lanes)};
#else
  // Given the intrinsic, GCC copies each accumulator before and after it, and then spills.
  __m512i lanes = sums.lanes;
  asm("vpdpbusd %2, %1, %0" : "+v"(lanes) : "v"(unsigned_words.lanes), "v"(signed_words.lanes));
  return {lanes};
#endif
}

// Each lane gets one byte of every line. Bytes keep to their quarter of the register.
OCTAVO_INLINE void unpack_lines(const __m512i (&line)[4], Ints (&words)[4]) {
  const __m512i low01 = _mm512_unpacklo_epi8(line[0], line[1]),
                low23 = _mm512_unpacklo_epi8(line[2], line[3]);
  const __m512i high01 = _mm512_unpackhi_epi8(line[0], line[1]),
                high23 = _mm512_unpackhi_epi8(line[2], line[3]);
  words[0] = {_mm512_unpacklo_epi16(low01, low23)};
  words[1] = {_mm512_unpackhi_epi16(low01, low23)};
  words[2] = {_mm512_unpacklo_epi16(high01, high23)};
  words[3] = {_mm512_unpackhi_epi16(high01, high23)};
}

OCTAVO_INLINE void interleave(const uint8_t* const (&lines)[4], Ints (&words)[4]) {
  __m512i line[4];
  OCTAVO_UNROLL for (int i = 0; i < 4; ++i) line[i] = _mm512_loadu_si512(lines[i]);
#ifndef OCTAVO_EMULATE_AVX512
  asm("" : "+v"(line[0]), "+v"(line[1]), "+v"(line[2]), "+v"(line[3]));  // or GCC loads some twice
#endif
  unpack_lines(line, words);
}

OCTAVO_INLINE void interleave(const uint8_t* const (&lines)[4], Ints (&words)[2]) {
  const auto both = [&](int low, int high) OCTAVO_INLINE_LAMBDA {
    const auto line = [&](int i) { return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(lines[i])); };
    return _mm512_inserti64x4(_mm512_castsi256_si512(line(low)), line(high), 1);
  };
  // Takes 16-bit pairs from the two halves in turn.
  const __m512i zip = _mm512_add_epi16(
      _mm512_set1_epi32(16 << 16),
      _mm512_setr_epi32(0, 0x10001, 0x20002, 0x30003, 0x40004, 0x50005, 0x60006, 0x70007, 0x80008, 0x90009,
                        0xA000A, 0xB000B, 0xC000C, 0xD000D, 0xE000E, 0xF000F));
  const __m512i even = both(0, 2), odd = both(1, 3);
  words[0] = {_mm512_permutexvar_epi16(zip, _mm512_unpacklo_epi8(even, odd))};
  words[1] = {_mm512_permutexvar_epi16(zip, _mm512_unpackhi_epi8(even, odd))};
}

OCTAVO_INLINE void interleave(const uint8_t* const (&lines)[4], Ints (&words)[1]) {
  const auto line = [&](int i) { return _mm_loadu_si128(reinterpret_cast<const __m128i*>(lines[i])); };
  __m512i all = _mm512_inserti32x4(_mm512_castsi128_si512(line(0)), line(1), 1);
  all = _mm512_inserti32x4(_mm512_inserti32x4(all, line(2), 2), line(3), 3);
  // Two transposes of 4 by 4: of words, so that each quarter has four tokens of every line, and then of its
  // bytes.
  const __m512i by_byte =
      _mm512_broadcast_i32x4(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
  words[0] = {_mm512_shuffle_epi8(across_quarters(all), by_byte)};
}

OCTAVO_INLINE void stack_lines(const uint8_t* const (&lines)[3], Ints (&words)[kPanelVectors]) {
  __m512i line[3];
  OCTAVO_UNROLL for (int i = 0; i < 3; ++i) line[i] = across_quarters(_mm512_loadu_si512(lines[i]));
  unpack_lines({line[0], line[1], line[2], line[2]}, words);
}

OCTAVO_INLINE Ints dot_bytes(const Ints& sums, const Ints& unsigned_words, const Ints& signed_words) {
  return dot(sums, unsigned_words, signed_words);
}

OCTAVO_INLINE Ints limiting_instruction(Ints sums, Ints operand) { return dot(sums, operand, operand); }

// clang-format off
#include "kernels/common.h"
#include "kernels/int8_dot_product.h"
#include "kernels/int8_dot_filters.h"
#include "kernels/runs_dot_product.h"
#include "kernels/stacked_depthwise.h"
#include "kernels/table.h"
// clang-format on

}  // namespace

const Kernels kAvx512VnniKernels = kernel_table("avx512vnni");

static_assert(kPanelWidth == PanelProduct::kWidth);
const PanelProduct kAvx512Panels = {kFilterProduct, kFilterFormat.pack, int8_panel_bytes,
                                    finish<true, int32_t>};

}  // namespace octavo
