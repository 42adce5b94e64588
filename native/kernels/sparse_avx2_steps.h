// The sparse product's inner loop for AVX2, which is bound by its count of instructions.
//
// Joined steps (sparse_packing.h) are added in 16 bits, and so widened once for both. A strip of 32 tokens
// has more sums than there are registers and keeps them in memory, but spends half as much on each token's
// indices and weights. For 8 tokens or fewer, only the low registers are computed.
#pragma once

template <int Joined, int Vectors, bool kHigh>
OCTAVO_INLINE void add_run(const SparseStep* step, const SparseStep* end, const uint8_t* strip,
                           Ints (&sums)[kBlockColumns][Vectors]) {
  for (; step < end; step += Joined) {
    prefetch_steps(step);
    Ints words[Joined][Vectors];
    OCTAVO_UNROLL for (int j = 0; j < Joined; ++j) load_words(step[j], strip, words[j]);
    OCTAVO_UNROLL for (int c = 0; c < kBlockColumns; ++c) {
      __m256i weights[Joined];
      OCTAVO_UNROLL for (int j = 0; j < Joined; ++j) weights[j] =
          _mm256_set1_epi32(read<int32_t>(step[j].weights[c]));
      const auto add = [&](int v, __m256i Ints::* half) OCTAVO_INLINE_LAMBDA {
        __m256i pairs = _mm256_maddubs_epi16(words[0][v].*half, weights[0]);
        if constexpr (Joined == 2)
          pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(words[1][v].*half, weights[1]));
        if constexpr (Vectors == 1) {
          sums[c][v].*half = dot_register(sums[c][v].*half, pairs, _mm256_set1_epi16(1));
        } else {
          __m256i wide = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
          asm("vpaddd %1, %0, %0\n\tvmovdqu %0, %1" : "+x"(wide), "+m"(sums[c][v].*half));
        }
      };
      OCTAVO_UNROLL for (int v = 0; v < Vectors; ++v) {
        add(v, &Ints::low);
        if constexpr (kHigh) add(v, &Ints::high);
      }
    }
  }
}

template <int Vectors>
OCTAVO_INLINE void add_steps(const GroupHead& head, const uint8_t* strip, int64_t tokens,
                             Ints (&sums)[kBlockColumns][Vectors]) {
  const SparseStep *first = head.first(), *single = first + head.joined_steps, *end = first + head.steps;
  if (Vectors == 1 && tokens <= kLanes / 2) {
    add_run<2, Vectors, false>(first, single, strip, sums),
        add_run<1, Vectors, false>(single, end, strip, sums);
  } else {
    add_run<2, Vectors, true>(first, single, strip, sums),
        add_run<1, Vectors, true>(single, end, strip, sums);
  }
}
