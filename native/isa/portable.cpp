// Plain C++ for any CPU. These kernels define the bits that the others must give.
#include "isa/isa.h"

// A copy of each loop for each activation would be most of the time to compile, and save little beside a
// vector's work.
#define OCTAVO_CALL_ACTIVATIONS

namespace octavo {
namespace {

constexpr int kWordCodes = 4, kPanelVectors = 1, kTileRows = 2, kEpilogueRows = 1, kAttentionTile = 4,
              kLimitRegisters = 4;
constexpr bool kPairsSaturate = false;
constexpr int32_t kDotCentre = 0;
constexpr int kWideStrip = 1, kSparseBlockRows = 32;
constexpr int kDensestSparsePercent = 60, kSparseGroupCost = 16;

template <class T>
struct alignas(64) Vector {
  T lane[kLanes];
};
using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Mask = Vector<bool>;

template <class T, class LaneAt>
OCTAVO_INLINE Vector<T> make(const LaneAt& lane_at) {
  Vector<T> result;
  for (int i = 0; i < kLanes; ++i) result.lane[i] = static_cast<T>(lane_at(i));
  return result;
}

template <class To, class From>
OCTAVO_INLINE To same_bits(const From& from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
Vector<T> splat(T value) {
  return make<T>([&](int) { return value; });
}
template <class T>
Vector<T> load(const T* from) {
  Vector<T> result;
  std::memcpy(&result, from, sizeof result);
  return result;
}
template <class T>
void store(T* to, const Vector<T>& value) {
  std::memcpy(to, &value, sizeof value);
}
Floats load_first(const float* from, int64_t count) {
  return make<float>([&](int i) { return i < count ? from[i] : 0.0f; });
}
void store_first(float* to, const Floats& value, int64_t count) {
  std::memcpy(to, &value, count * sizeof(float));
}
void store_bytes(uint8_t* to, const Ints& a) {
  for (int i = 0; i < kLanes; ++i)
    to[i] = static_cast<uint8_t>(a.lane[i] < 0 ? 0 : a.lane[i] > 255 ? 255 : a.lane[i]);
}

void store_bytes(uint8_t* to, const Ints (&a)[kPanelVectors]) { store_bytes(to, a[0]); }
// A float16 has 13 bits of mantissa fewer than a float, and an exponent whose bias is 112 less.
Floats load_halves(const uint16_t* from) {
  return make<float>([&](int i) {
    const uint32_t magnitude = from[i] & 0x7FFF;
    const float value =
        magnitude < 0x400 ? static_cast<float>(magnitude) * 0x1p-24f
                          : same_bits<float>((magnitude << 13) + ((magnitude < 0x7C00 ? 112u : 224u) << 23));
    return from[i] >> 15 ? -value : value;
  });
}
void store_halves(uint16_t* to, const Floats& a) {
  for (int i = 0; i < kLanes; ++i) {
    const uint32_t bits = same_bits<uint32_t>(a.lane[i]), magnitude = bits & 0x7FFFFFFF;
    const float size = same_bits<float>(magnitude);
    // Adding a half rounds a subnormal to the sum's last place.
    const uint32_t half = size != size       ? 0x7E00
                          : size >= 65520.0f ? 0x7C00
                          : size < 0x1p-14f
                              ? same_bits<uint32_t>(size + 0.5f) - same_bits<uint32_t>(0.5f)
                              : (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    to[i] = static_cast<uint16_t>(half | (bits >> 31 << 15));
  }
}
Ints load_bytes(const uint8_t* from) {
  return make<int32_t>([&](int i) { return from[i]; });
}

Floats operator+(const Floats& a, const Floats& b) {
  return make<float>([&](int i) { return a.lane[i] + b.lane[i]; });
}
Floats operator-(const Floats& a, const Floats& b) {
  return make<float>([&](int i) { return a.lane[i] - b.lane[i]; });
}
Floats operator*(const Floats& a, const Floats& b) {
  return make<float>([&](int i) { return a.lane[i] * b.lane[i]; });
}
Floats operator/(const Floats& a, const Floats& b) {
  return make<float>([&](int i) { return a.lane[i] / b.lane[i]; });
}
#if defined(_WIN32) && defined(OCTAVO_X86)
// MinGW's fmaf rounds twice. Here the product is exact in double, and the sum is rounded to odd, after which
// rounding to float is as good as rounding once (Boldo and Melquiond, 2008).
float fused_multiply_add(float a, float b, float c) {
  const double product = static_cast<double>(a) * b, sum = product + c, of_c = sum - product;
  const double error =
      (product - (sum - of_c)) + (c - of_c);  // Knuth's two-sum. NaN if the sum is not finite
  if (!(error < 0 || error > 0)) return static_cast<float>(sum);
  const uint64_t towards_zero = same_bits<uint64_t>(sum) - ((error < 0) != (sum < 0));
  return static_cast<float>(same_bits<double>(towards_zero | 1));
}
#else
float fused_multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#endif
Floats fma(const Floats& a, const Floats& b, const Floats& c) {
  return make<float>([&](int i) { return fused_multiply_add(a.lane[i], b.lane[i], c.lane[i]); });
}
Floats min(const Floats& a, const Floats& b) {
  return make<float>([&](int i) { return a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]; });
}
template <class T>
Vector<T> max(const Vector<T>& a, const Vector<T>& b) {
  return make<T>([&](int i) { return a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]; });
}
Mask operator<(const Floats& a, const Floats& b) {
  return make<bool>([&](int i) { return a.lane[i] < b.lane[i]; });
}
Floats select(const Mask& mask, const Floats& a, const Floats& b) {
  return make<float>([&](int i) { return mask.lane[i] ? a.lane[i] : b.lane[i]; });
}

// Integer lanes wrap around, as vector registers do.
uint32_t bits(const Ints& a, int i) { return static_cast<uint32_t>(a.lane[i]); }
Ints operator+(const Ints& a, const Ints& b) {
  return make<int32_t>([&](int i) { return bits(a, i) + bits(b, i); });
}
Ints operator-(const Ints& a, const Ints& b) {
  return make<int32_t>([&](int i) { return bits(a, i) - bits(b, i); });
}
Ints operator*(const Ints& a, const Ints& b) {
  return make<int32_t>([&](int i) { return bits(a, i) * bits(b, i); });
}
Ints operator&(const Ints& a, const Ints& b) {
  return make<int32_t>([&](int i) { return bits(a, i) & bits(b, i); });
}
Ints operator|(const Ints& a, const Ints& b) {
  return make<int32_t>([&](int i) { return bits(a, i) | bits(b, i); });
}
Ints shift_right(const Ints& a, int by) {
  return make<int32_t>([&](int i) { return bits(a, i) >> by; });
}
Ints shift_left(const Ints& a, int by) {
  return make<int32_t>([&](int i) { return bits(a, i) << by; });
}

Ints as_ints(const Floats& a) { return same_bits<Ints>(a); }
Floats as_floats(const Ints& a) { return same_bits<Floats>(a); }
Floats to_floats(const Ints& a) {
  return make<float>([&](int i) { return a.lane[i]; });
}
// To nearest, ties to even, for magnitudes below 2^22: the sum's low bits are the integer.
Ints round_to_ints(const Floats& a) { return as_ints(a + splat(12582912.0f)) - as_ints(splat(12582912.0f)); }
float first_lane(const Floats& a) { return a.lane[0]; }

template <int Apart>
Floats exchange_lanes(const Floats& a) {
  return make<float>([&](int i) { return a.lane[i ^ Apart]; });
}

template <class Combine>
float fold(Floats a, const Combine& combine) {
  for (int apart = kLanes / 2; apart > 0; apart /= 2) {
    for (int i = 0; i < apart; ++i) a.lane[i] = combine(a.lane[i], a.lane[i + apart]);
  }
  return a.lane[0];
}

void transpose(Floats* rows) {
  for (int i = 0; i < kLanes; ++i) {
    for (int j = 0; j < i; ++j) {
      const float kept = rows[i].lane[j];
      rows[i].lane[j] = rows[j].lane[i];
      rows[j].lane[i] = kept;
    }
  }
}

OCTAVO_INLINE Ints dot(const Ints& sums, const Ints& unsigned_words, const Ints& signed_words) {
  // A product of two codes fits 16 bits, and in that form compilers vectorize it.
  struct Halves {
    uint16_t half[2 * kLanes];
  } u = same_bits<Halves>(unsigned_words), s = same_bits<Halves>(signed_words), low, high;
  for (int i = 0; i < 2 * kLanes; ++i) {
    low.half[i] = static_cast<uint16_t>((u.half[i] & 255) * (static_cast<int16_t>(s.half[i] << 8) >> 8));
    high.half[i] = static_cast<uint16_t>((u.half[i] >> 8) * (static_cast<int16_t>(s.half[i]) >> 8));
  }
  const auto add_halves = [](const Ints& a) {
    return make<int32_t>(
        [&](int i) { return (a.lane[i] >> 16) + (static_cast<int32_t>(bits(a, i) << 16) >> 16); });
  };
  return sums + add_halves(same_bits<Ints>(low)) + add_halves(same_bits<Ints>(high));
}

OCTAVO_INLINE void interleave(const uint8_t* const (&lines)[4], Ints (&words)[1]) {
  words[0] = make<int32_t>([&](int i) {
    return lines[0][i] | lines[1][i] << 8 | lines[2][i] << 16 | uint32_t{lines[3][i]} << 24;
  });
}

OCTAVO_INLINE Ints dot_bytes(const Ints& sums, const Ints& unsigned_words, const Ints& signed_words) {
  return dot(sums, unsigned_words, signed_words);
}

// The 16-bit multiplications of `dot`, two for each half of a lane, without the work around them.
OCTAVO_INLINE Ints limiting_instruction(const Ints& sums, const Ints&) {
  struct Halves {
    uint16_t half[2 * kLanes];
  } values = same_bits<Halves>(sums);
  for (uint16_t& half : values.half) half = static_cast<uint16_t>(uint32_t{half} * half * half);
  return same_bits<Ints>(values);
}

#include "kernels/common.h"
#include "kernels/int8_dot_product.h"
#include "kernels/runs_dot_product.h"
#include "kernels/table.h"

}  // namespace

const Kernels kPortableKernels = kernel_table("portable");

}  // namespace octavo
