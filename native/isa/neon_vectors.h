// The vector layer on NEON, four registers to a vector, all but `dot`. Included inside a unit's namespace.
#pragma once

constexpr int kQuarters = 4;

template <class Register>
struct Quarters {
  Register at[kQuarters];
};
using Floats = Quarters<float32x4_t>;
using Ints = Quarters<int32x4_t>;
using Mask = Quarters<uint32x4_t>;

// A vector whose register `i` is the expression.
#define OCTAVO_EACH(Type, expression)                                          \
  Type result;                                                                 \
  OCTAVO_UNROLL for (int i = 0; i < kQuarters; ++i) result.at[i] = expression; \
  return result

OCTAVO_INLINE Floats splat(float a) { OCTAVO_EACH(Floats, vdupq_n_f32(a)); }
OCTAVO_INLINE Ints splat(int32_t a) { OCTAVO_EACH(Ints, vdupq_n_s32(a)); }
OCTAVO_INLINE Floats load(const float* from) { OCTAVO_EACH(Floats, vld1q_f32(from + 4 * i)); }
OCTAVO_INLINE Ints load(const int32_t* from) { OCTAVO_EACH(Ints, vld1q_s32(from + 4 * i)); }
OCTAVO_INLINE void store(float* to, Floats a) {
  OCTAVO_UNROLL for (int i = 0; i < kQuarters; ++i) vst1q_f32(to + 4 * i, a.at[i]);
}
OCTAVO_INLINE void store(int32_t* to, Ints a) {
  OCTAVO_UNROLL for (int i = 0; i < kQuarters; ++i) vst1q_s32(to + 4 * i, a.at[i]);
}

OCTAVO_INLINE Floats load_first(const float* from, int64_t count) {
  float whole[kLanes] = {};
  if (count > 0) std::memcpy(whole, from, count * sizeof(float));
  return load(whole);
}
OCTAVO_INLINE void store_first(float* to, Floats a, int64_t count) {
  float whole[kLanes];
  store(whole, a);
  std::memcpy(to, whole, count * sizeof(float));
}

OCTAVO_INLINE void store_bytes(uint8_t* to, Ints a) {
  const int16x8_t low = vqmovn_high_s32(vqmovn_s32(a.at[0]), a.at[1]),
                  high = vqmovn_high_s32(vqmovn_s32(a.at[2]), a.at[3]);
  vst1q_u8(to, vqmovun_high_s16(vqmovun_s16(low), high));
}
OCTAVO_INLINE void store_bytes(uint8_t* to, const Ints (&a)[kPanelVectors]) { store_bytes(to, a[0]); }
OCTAVO_INLINE Floats load_halves(const uint16_t* from) {
  OCTAVO_EACH(Floats, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from + 4 * i))));
}
OCTAVO_INLINE void store_halves(uint16_t* to, Floats a) {
  OCTAVO_UNROLL for (int i = 0; i < kQuarters; ++i)
      vst1_u16(to + 4 * i, vreinterpret_u16_f16(vcvt_f16_f32(a.at[i])));
}
OCTAVO_INLINE Ints load_bytes(const uint8_t* from) {
  const uint8x16_t bytes = vld1q_u8(from);
  const int16x8_t low = vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(bytes))),
                  high = vreinterpretq_s16_u16(vmovl_high_u8(bytes));
  return {{vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low), vmovl_s16(vget_low_s16(high)),
           vmovl_high_s16(high)}};
}

#define OCTAVO_BINARY(Type, name, instruction) \
  OCTAVO_INLINE Type name(Type a, Type b) { OCTAVO_EACH(Type, instruction(a.at[i], b.at[i])); }
OCTAVO_BINARY(Floats, operator+, vaddq_f32)
OCTAVO_BINARY(Floats, operator-, vsubq_f32)
OCTAVO_BINARY(Floats, operator*, vmulq_f32)
OCTAVO_BINARY(Floats, operator/, vdivq_f32)
OCTAVO_BINARY(Ints, operator+, vaddq_s32)
OCTAVO_BINARY(Ints, operator-, vsubq_s32)
OCTAVO_BINARY(Ints, operator*, vmulq_s32)
OCTAVO_BINARY(Ints, operator&, vandq_s32)
OCTAVO_BINARY(Ints, operator|, vorrq_s32)
OCTAVO_BINARY(Ints, max, vmaxq_s32)
#undef OCTAVO_BINARY

OCTAVO_INLINE Floats fma(Floats a, Floats b, Floats c) {
  OCTAVO_EACH(Floats, vfmaq_f32(c.at[i], a.at[i], b.at[i]));
}
OCTAVO_INLINE Mask operator<(Floats a, Floats b) { OCTAVO_EACH(Mask, vcltq_f32(a.at[i], b.at[i])); }
OCTAVO_INLINE Floats select(Mask mask, Floats a, Floats b) {
  OCTAVO_EACH(Floats, vbslq_f32(mask.at[i], a.at[i], b.at[i]));
}
// NEON's own minimum and maximum treat NaN and the two zeros otherwise.
OCTAVO_INLINE Floats min(Floats a, Floats b) { return select(a < b, a, b); }
OCTAVO_INLINE Floats max(Floats a, Floats b) { return select(b < a, a, b); }
OCTAVO_INLINE Ints shift_right(Ints a, int by) {
  OCTAVO_EACH(Ints, vreinterpretq_s32_u32(vreinterpretq_u32_s32(a.at[i]) >> by));
}
OCTAVO_INLINE Ints shift_left(Ints a, int by) {
  OCTAVO_EACH(Ints, vreinterpretq_s32_u32(vreinterpretq_u32_s32(a.at[i]) << by));
}

OCTAVO_INLINE Ints as_ints(Floats a) { OCTAVO_EACH(Ints, vreinterpretq_s32_f32(a.at[i])); }
OCTAVO_INLINE Floats as_floats(Ints a) { OCTAVO_EACH(Floats, vreinterpretq_f32_s32(a.at[i])); }
OCTAVO_INLINE Floats to_floats(Ints a) { OCTAVO_EACH(Floats, vcvtq_f32_s32(a.at[i])); }
OCTAVO_INLINE Ints round_to_ints(Floats a) { OCTAVO_EACH(Ints, vcvtnq_s32_f32(a.at[i])); }
OCTAVO_INLINE float first_lane(Floats a) { return vgetq_lane_f32(a.at[0], 0); }

template <int Apart>
OCTAVO_INLINE Floats exchange_lanes(Floats a) {
  OCTAVO_EACH(Floats, Apart == 1   ? vrev64q_f32(a.at[i])
                      : Apart == 2 ? vextq_f32(a.at[i], a.at[i], 2)
                                   : a.at[i ^ Apart / 4]);
}

template <class Combine>
OCTAVO_INLINE float fold(Floats a, const Combine& combine) {
  const float32x4_t four = combine(combine(a.at[0], a.at[2]), combine(a.at[1], a.at[3]));
  return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}

OCTAVO_INLINE void transpose(Floats* rows) {
  // The square of four rows from 4 * down, and of their register `across`, transposed.
  const auto turned = [&](int down, int across) OCTAVO_INLINE_LAMBDA {
    const auto row = [&](int i) OCTAVO_INLINE_LAMBDA { return rows[4 * down + i].at[across]; };
    const float32x4x2_t even = vzipq_f32(row(0), row(2)), odd = vzipq_f32(row(1), row(3));
    OCTAVO_EACH(Floats, vzipq_f32(even.val[i / 2], odd.val[i / 2]).val[i % 2]);
  };
  OCTAVO_UNROLL for (int down = 0; down < kQuarters; ++down) {
    OCTAVO_UNROLL for (int across = 0; across <= down; ++across) {
      const Floats below = turned(down, across), above = turned(across, down);
      OCTAVO_UNROLL for (int i = 0; i < 4; ++i) {
        rows[4 * across + i].at[down] = below.at[i];
        rows[4 * down + i].at[across] = above.at[i];
      }
    }
  }
}

OCTAVO_INLINE void interleave(const uint8_t* const (&lines)[4], Ints (&words)[1]) {
  const uint8x16x2_t even = vzipq_u8(vld1q_u8(lines[0]), vld1q_u8(lines[2])),
                     odd = vzipq_u8(vld1q_u8(lines[1]), vld1q_u8(lines[3]));
  OCTAVO_UNROLL for (int i = 0; i < kQuarters; ++i) words[0].at[i] =
      vreinterpretq_s32_u8(vzipq_u8(even.val[i / 2], odd.val[i / 2]).val[i % 2]);
}

OCTAVO_INLINE int8x16_t signed_bytes(int32x4_t words) { return vreinterpretq_s8_s32(words); }
OCTAVO_INLINE uint8x16_t unsigned_bytes(int32x4_t words) { return vreinterpretq_u8_s32(words); }
