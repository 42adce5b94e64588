// The product of weights in runs, for AVX2.
//
// A 16-bit lane takes 16 of a run's products, which reach 16 * 255 * 8 = 32640, so vpmaddubsw is exact with
// no repairs. Half of a run's weights fill the registers, so the rows stream past twice and keep their lanes
// in between. A byte is taken as two such digits, 16 * high + low, each from -8 to 8.
#pragma once

struct HalfRun {
  __m256i quads[4][2];

  OCTAVO_INLINE static __m256i low_nibbles(__m256i bytes) {
    const __m256i values =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1));
    return _mm256_shuffle_epi8(values, _mm256_and_si256(bytes, _mm256_set1_epi8(15)));
  }

  OCTAVO_INLINE static __m256i high_nibbles(__m256i bytes) {
    return low_nibbles(_mm256_srli_epi16(bytes, 4));
  }

  // Of weights of 4 bits.
  OCTAVO_INLINE explicit HalfRun(const int32_t (*words)[kLanes]) {
    OCTAVO_UNROLL for (int word = 0; word < 2; ++word) {
      OCTAVO_UNROLL for (int half = 0; half < 2; ++half) {
        const __m256i nibbles = load_register(words[word] + 8 * half);
        quads[2 * word][half] = low_nibbles(nibbles);
        quads[2 * word + 1][half] = high_nibbles(nibbles);
      }
    }
  }

  // Of one digit of weights of 8 bits. A low digit that is negative has borrowed from the high one.
  OCTAVO_INLINE HalfRun(const int32_t (*words)[kLanes], bool is_high) {
    OCTAVO_UNROLL for (int word = 0; word < 4; ++word) {
      OCTAVO_UNROLL for (int half = 0; half < 2; ++half) {
        const __m256i bytes = load_register(words[word] + 8 * half), low = low_nibbles(bytes);
        const __m256i borrowed = _mm256_cmpgt_epi8(_mm256_setzero_si256(), low);
        quads[word][half] = is_high ? _mm256_sub_epi8(high_nibbles(bytes), borrowed) : low;
      }
    }
  }

  OCTAVO_INLINE Ints times(const uint8_t* codes) const {
    __m256i lanes[2];
    OCTAVO_UNROLL for (int quad = 0; quad < 4; ++quad) {
      const __m256i word = _mm256_set1_epi32(read<int32_t>(codes + 4 * quad));
      OCTAVO_UNROLL for (int half = 0; half < 2; ++half) {
        const __m256i products = _mm256_maddubs_epi16(word, quads[quad][half]);
        lanes[half] = quad ? _mm256_add_epi16(lanes[half], products) : products;
        asm("" : "+x"(lanes[half]));  // keeps the order, which needs no more registers than there are
      }
    }
    return {lanes[0], lanes[1]};
  }
};

// Calls put(row, sums) with `kGain` times each row's exact sums, by the digits that `half_run(0)` and `(1)`
// have.
template <bool kFromFloats, int16_t kGain, class MakeHalf, class Put>
OCTAVO_INLINE void sum_digits(const MakeHalf& half_run, const uint8_t* codes, int64_t rows, const Put& put) {
  static constexpr uint8_t kCentres[kScaleRun / 2] = {128, 128, 128, 128, 128, 128, 128, 128,
                                                      128, 128, 128, 128, 128, 128, 128, 128};
  const auto widen = [](Ints a, Ints b) OCTAVO_INLINE_LAMBDA {
    return Ints{_mm256_madd_epi16(_mm256_add_epi16(a.low, b.low), _mm256_set1_epi16(kGain)),
                _mm256_madd_epi16(_mm256_add_epi16(a.high, b.high), _mm256_set1_epi16(kGain))};
  };
  Ints earlier[kRunsBlockRows], centre = splat(0);
  const HalfRun first = half_run(0);
  if constexpr (kFromFloats) centre = first.times(kCentres);
  _Pragma("GCC unroll 4") for (int64_t row = 0; row < rows; ++row) earlier[row] =
      first.times(codes + row * kScaleRun);

  const HalfRun second = half_run(1);
  if constexpr (kFromFloats) centre = widen(centre, second.times(kCentres));
  _Pragma("GCC unroll 4") for (int64_t row = 0; row < rows; ++row) {
    const Ints exact = widen(second.times(codes + row * kScaleRun + kScaleRun / 2), earlier[row]);
    put(row, kFromFloats ? exact - centre : exact);
  }
}

struct Runs {
  template <bool kFromFloats, class Run>
  OCTAVO_INLINE static void add(const Run& run, const uint8_t* codes, const float* row_scales, int64_t rows,
                                float* sums) {
    run.fetch_ahead(0, 1);
    const Floats scales = load_numbers(run.scales);
    const auto add_row = [=](int64_t row, Ints exact) OCTAVO_INLINE_LAMBDA {
      float* sum = sums + row * kPanelWidth;
      store(sum, fma(to_floats(exact), kFromFloats ? scales * splat(row_scales[row]) : scales, load(sum)));
    };
    if constexpr (Run::kBits == 4) {
      const auto half_run = [&](int half) OCTAVO_INLINE_LAMBDA { return HalfRun(run.words[0] + 2 * half); };
      sum_digits<kFromFloats, Run::kSumGain>(half_run, codes, rows, add_row);
    } else {
      Ints highs[kRunsBlockRows];
      const auto high = [&](int half) OCTAVO_INLINE_LAMBDA { return HalfRun(run.words[0] + 4 * half, true); };
      const auto low = [&](int half) OCTAVO_INLINE_LAMBDA { return HalfRun(run.words[0] + 4 * half, false); };
      sum_digits<kFromFloats, 16>(high, codes, rows,
                                  [&](int64_t row, Ints exact) OCTAVO_INLINE_LAMBDA { highs[row] = exact; });
      sum_digits<kFromFloats, 1>(low, codes, rows, [&](int64_t row, Ints exact) OCTAVO_INLINE_LAMBDA {
        add_row(row, highs[row] + exact);
      });
    }
  }
};
