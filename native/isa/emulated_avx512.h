// Test builds only: AVX-512 intrinsics on SIMDe, with the few that its release 0.7.4 lacks.
#pragma once

#define OCTAVO_CALL_ACTIVATIONS  // which is far quicker to compile
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <cstring>

namespace octavo::emulated {

template <class To, class Lane, class LaneAt>
static To make(const LaneAt& lane_at) {
  Lane lanes[16];
  for (int i = 0; i < 16; ++i) lanes[i] = static_cast<Lane>(lane_at(i));
  To result;
  std::memcpy(&result, lanes, sizeof result);
  return result;
}

template <class Lane, class Vector>
static Lane lane(const Vector& vector, int index) {
  Lane value;
  std::memcpy(&value, reinterpret_cast<const char*>(&vector) + index * sizeof value, sizeof value);
  return value;
}

static simde__m512 cvtepi32_ps(simde__m512i a) {
  return make<simde__m512, float>([&](int i) { return lane<int32_t>(a, i); });
}
static simde__m512i cvtps_epi32(simde__m512 a) {
  return make<simde__m512i, int32_t>([&](int i) { return _mm_cvtss_si32(_mm_set_ss(lane<float>(a, i))); });
}
static simde__m512i cvtepu8_epi32(__m128i a) {
  return make<simde__m512i, int32_t>([&](int i) { return lane<uint8_t>(a, i); });
}
static __m128i cvtusepi32_epi8(simde__m512i a) {
  return make<__m128i, uint8_t>(
      [&](int i) { return lane<uint32_t>(a, i) > 255 ? 255 : lane<uint32_t>(a, i); });
}
static simde__m512 cvtph_ps(__m256i a) {
  return make<simde__m512, float>([&](int i) { return _cvtsh_ss(lane<uint16_t>(a, i)); });
}
static __m256i cvtps_ph(simde__m512 a, int) {
  return make<__m256i, uint16_t>([&](int i) {
    return _mm_extract_epi16(_mm_cvtps_ph(_mm_set_ss(lane<float>(a, i)), _MM_FROUND_TO_NEAREST_INT), 0);
  });
}
static __m256 extractf32x8_ps(simde__m512 a, int half) { return lane<__m256>(a, half); }
static simde__m512 maskz_loadu_ps(simde__mmask16 mask, const float* from) {
  return make<simde__m512, float>([&](int i) { return mask >> i & 1 ? from[i] : 0.0f; });
}
static void mask_storeu_ps(float* to, simde__mmask16 mask, simde__m512 a) {
  for (int i = 0; i < 16; ++i) {
    if (mask >> i & 1) to[i] = lane<float>(a, i);
  }
}
static __m128i maskz_loadu_epi8(simde__mmask16 mask, const uint8_t* from) {
  return make<__m128i, uint8_t>([&](int i) { return mask >> i & 1 ? from[i] : 0; });
}
static void mask_storeu_epi8(uint8_t* to, uint64_t mask, simde__m512i a) {
  for (int i = 0; i < 64; ++i) {
    if (mask >> i & 1) to[i] = lane<uint8_t>(a, i);
  }
}
static simde__m512 permute_ps(simde__m512 a, int order) {
  return make<simde__m512, float>(
      [&](int i) { return lane<float>(a, i / 4 * 4 + (order >> i % 4 * 2 & 3)); });
}

}  // namespace octavo::emulated

#define _mm512_cvtepi32_ps emulated::cvtepi32_ps
#define _mm512_cvtps_epi32 emulated::cvtps_epi32
#define _mm512_cvtepu8_epi32 emulated::cvtepu8_epi32
#define _mm512_cvtusepi32_epi8 emulated::cvtusepi32_epi8
#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps emulated::cvtph_ps
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph emulated::cvtps_ph
#define _mm512_extractf32x8_ps emulated::extractf32x8_ps
#define _mm512_maskz_loadu_ps emulated::maskz_loadu_ps
#define _mm512_permute_ps emulated::permute_ps
#undef _mm512_shuffle_f32x4
#define _mm512_shuffle_f32x4 simde_mm512_shuffle_f32x4
#define _mm512_mask_storeu_ps emulated::mask_storeu_ps
#undef _mm_maskz_loadu_epi8
#define _mm_maskz_loadu_epi8 emulated::maskz_loadu_epi8
#undef _mm512_mask_storeu_epi8
#define _mm512_mask_storeu_epi8 emulated::mask_storeu_epi8
