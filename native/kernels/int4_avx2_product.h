// The int4 product for AVX2.
//
// A 16-bit lane takes 16 of a run's products, which reach 16 * 255 * 8 = 32640, so vpmaddubsw is exact with
// no repairs. Half of a run's weights fill the registers, so the rows stream past twice and keep their lanes
// in between.
#pragma once

struct HalfRun {
  __m256i quads[4][2];

  OCTAVO_INLINE explicit HalfRun(const int32_t (*words)[kLanes]) {
    const __m256i values =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1));
    const __m256i low_nibbles = _mm256_set1_epi8(15);
    OCTAVO_UNROLL for (int word = 0; word < 2; ++word) {
      OCTAVO_UNROLL for (int half = 0; half < 2; ++half) {
        const __m256i nibbles = load_register(words[word] + 8 * half);
        quads[2 * word][half] = _mm256_shuffle_epi8(values, _mm256_and_si256(nibbles, low_nibbles));
        quads[2 * word + 1][half] =
            _mm256_shuffle_epi8(values, _mm256_and_si256(_mm256_srli_epi16(nibbles, 4), low_nibbles));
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

struct Int4Runs {
  static constexpr float kGain = 1;

  template <class Run>
  OCTAVO_INLINE static void add(const Run& run, const uint8_t* codes, int64_t rows, float* sums) {
    run.fetch_ahead(0, 1);
    Ints earlier[kInt4BlockRows];
    const HalfRun first(run.words[0]);
    _Pragma("GCC unroll 4") for (int64_t row = 0; row < rows; ++row) earlier[row] =
        first.times(codes + row * kInt4Run);

    const HalfRun second(run.words[0] + 2);
    const Floats scales = load_numbers(run.scales);
    const auto widen = [](__m256i a, __m256i b) OCTAVO_INLINE_LAMBDA {
      return _mm256_madd_epi16(_mm256_add_epi16(a, b), _mm256_set1_epi16(1));
    };
    _Pragma("GCC unroll 4") for (int64_t row = 0; row < rows; ++row, sums += kPanelWidth) {
      const Ints lanes = second.times(codes + row * kInt4Run + kInt4Run / 2);
      const Ints exact{widen(lanes.low, earlier[row].low), widen(lanes.high, earlier[row].high)};
      store(sums, fma(to_floats(exact), scales, load(sums)));
    }
  }
};

constexpr ProductKernel kInt4Product = kInt4ProductWith<Int4Runs>;
