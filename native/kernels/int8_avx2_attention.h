// The products of int8 attention for AVX2: exact sums, from 16-bit arithmetic where a bound allows it.
//
// vpmaddubsw does twice the work of vpmaddwd, but saturates, and pays only if several of its results are
// added in 16 bits before they are widened. They are in two cases:
//
//   - Weights times values. A value is at most 127 in magnitude, so 16 bits hold any sum whose weights add up
//     to at most 258. Most weights are small, and a word of zeros is skipped.
//   - Coarse queries times keys. Keys are lifted by 128, and the sum of each pair of a query's codes is
//     within 128 of zero, so nothing saturates. A sum starts by cancelling the lift, and may wrap around on
//     the way. It ends as the product of two octets, which by Cauchy-Schwarz fits.
//
// All forms hold four words of the sixteen queries in registers, and stream keys or features past them.
#pragma once

constexpr float kMostRounding = 1.42f;  // that rounding adds to an octet's length
static_assert((kQueryLimits.octet_length + kMostRounding) * (kKeyLimits.octet_length + kMostRounding) <
              32767);

constexpr int kHeldWords = 4;

OCTAVO_INLINE Ints multiply_bytes(Ints unsigned_words, Ints signed_words) {
  return {_mm256_maddubs_epi16(unsigned_words.low, signed_words.low),
          _mm256_maddubs_epi16(unsigned_words.high, signed_words.high)};
}
OCTAVO_INLINE Ints multiply_halves(Ints a, Ints b) {
  return {_mm256_madd_epi16(a.low, b.low), _mm256_madd_epi16(a.high, b.high)};
}
OCTAVO_INLINE Ints add_halves(Ints a, Ints b) {
  Ints sum = {_mm256_add_epi16(a.low, b.low), _mm256_add_epi16(a.high, b.high)};
  asm volatile("" : "+x"(sum.low), "+x"(sum.high));  // or GCC makes all the products first, and spills
  return sum;
}
OCTAVO_INLINE Ints widen_halves(Ints a) { return multiply_halves(a, splat(0x10001)); }
OCTAVO_INLINE bool any_half_above(Ints a, int16_t limit) {
  return _mm256_movemask_epi8(_mm256_cmpgt_epi16(_mm256_max_epi16(a.low, a.high), _mm256_set1_epi16(limit)));
}

// Four rows of each of some panels.
struct PanelRows {
  const int32_t* rows[kHeldWords];
  int64_t stride, places;  // `places` counts keys or features, and is rounded up to a multiple of four
};

// Sets or adds to sums[place] the product(word_at), where word_at(i) is row i at that place in every lane.
template <bool Adds, class Product>
OCTAVO_INLINE void stream_panels(const PanelRows panels, Ints* sums, const Product& product) {
  int64_t at = 0;
  for (int64_t left = panels.places; left > 0; left -= kLanes, at += panels.stride) {
    const auto four_places = [&](int first) OCTAVO_INLINE_LAMBDA {
      OCTAVO_UNROLL for (int place = first; place < first + 4; ++place) {
        const Ints found = product(
            [&](int i) OCTAVO_INLINE_LAMBDA { return splat(read<int32_t>(panels.rows[i] + at + place)); });
        sums[place] = Adds ? found + sums[place] : found;
      }
    };
    OCTAVO_UNROLL for (int first = 0; first < kLanes; first += 4) {
      if (first < left) four_places(first);
    }
    sums += kLanes;
  }
}

// Words of two 16-bit codes, for which no bound is needed.
template <bool Adds>
OCTAVO_NOINLINE void multiply_wide(const Ints* vectors, const PanelRows& panels, Ints* sums) {
  const Ints held[] = {vectors[0], vectors[1], vectors[2], vectors[3]};
  stream_panels<Adds>(panels, sums, [&](const auto& word_at) OCTAVO_INLINE_LAMBDA {
    Ints sum = multiply_halves(held[0], word_at(0));
    OCTAVO_UNROLL for (int i = 1; i < kHeldWords; ++i) sum = dot(sum, held[i], word_at(i));
    return sum;
  });
}

// Four words of coarse queries, and then their start.
template <bool Adds>
OCTAVO_NOINLINE void multiply_octets(const Ints* vectors, const PanelRows& panels, Ints* sums) {
  const Ints held[] = {vectors[0], vectors[1], vectors[2], vectors[3]}, start = vectors[4];
  stream_panels<Adds>(panels, sums, [&](const auto& word_at) OCTAVO_INLINE_LAMBDA {
    Ints sum = start;
    OCTAVO_UNROLL for (int i = 0; i < kHeldWords; ++i) sum =
        add_halves(multiply_bytes(word_at(i), held[i]), sum);
    return widen_halves(sum);
  });
}

// Weights so light that `Together` words of them can be added in 16 bits.
template <int Together>
OCTAVO_NOINLINE void multiply_light(const Ints* vectors, const PanelRows& panels, Ints* sums) {
  const Ints held[] = {vectors[0], vectors[1], vectors[2], vectors[3]};
  stream_panels<true>(panels, sums, [&](const auto& word_at) OCTAVO_INLINE_LAMBDA {
    const auto widened = [&](int first) OCTAVO_INLINE_LAMBDA {
      Ints sum = multiply_bytes(held[first], word_at(first));
      OCTAVO_UNROLL for (int i = first + 1; i < first + Together; ++i) sum =
          add_halves(multiply_bytes(held[i], word_at(i)), sum);
      return widen_halves(sum);
    };
    if constexpr (Together == kHeldWords)
      return widened(0);
    else
      return widened(0) + widened(Together);
  });
}

template <>
struct AttentionProducts<true> {
  // A *group* is the four words that are held at once: 8 features, or 16 in coarse attention.
  static int64_t groups_of(const Head& head) { return divide_up(head.depth, head.coarse ? 16 : 8); }

  struct Queries : TokenCodes {
    Queries(Carver& carver, const Head& head, int64_t panels)
        : TokenCodes(carver, panels, groups_of(head) * (kHeldWords + head.coarse)) {}

    void put(const Head& head, int64_t panel, const Floats* features) const {
      const Floats scale = token_scales(head, features, kQueryLimits);
      scales[panel] = scale * splat(head.scale);
      Ints* group = panel_at(panel);
      if (!head.coarse) return quantize_across<2>(features, scale, stride, group);
      for (int64_t at = 0; at < head.depth; at += kLanes, group += kHeldWords + 1) {
        quantize_across<4>(features + at, scale, kHeldWords, group);
        Ints lift = splat(0);
        for (int i = 0; i < kHeldWords; ++i)
          lift = add_halves(lift, multiply_bytes(lifted(splat(0)), group[i]));
        const __m256i zero = _mm256_setzero_si256();
        group[kHeldWords] = {_mm256_sub_epi16(zero, lift.low), _mm256_sub_epi16(zero, lift.high)};
      }
    }
  };

  struct Keys : TokenCodes {
    Keys(Carver& carver, const Head& head, int64_t panels)
        : TokenCodes(carver, panels, groups_of(head) * kHeldWords) {}

    void put(const Head& head, int64_t panel, const Floats* features) const {
      scales[panel] = token_scales(head, features, kKeyLimits);
      Ints* codes = panel_at(panel);
      if (!head.coarse) return quantize_across<2>(features, scales[panel], stride, codes);
      quantize_across<4>(features, scales[panel], stride, codes);
      for (int64_t word = 0; word < stride; ++word) codes[word] = lifted(codes[word]);
    }
  };

  OCTAVO_NOINLINE static Floats score(const Head& head, const Queries& queries, int64_t index,
                                      const Keys& keys, KeyRun run, Floats* scores) {
    constexpr int64_t kKeysAtOnce = 64;  // whose codes and sums stay in the first cache
    Ints sums[kKeysAtOnce];
    Floats highest = splat(kLowestScore);
    for (int64_t first = run.first; first < run.end; first += kKeysAtOnce, scores += kKeysAtOnce) {
      const int64_t count = least(kKeysAtOnce, run.end - first);
      const Ints* group = queries.panel_at(index);
      const auto* words = reinterpret_cast<const int32_t*>(keys.panel_at(first / kLanes));
      for (int64_t word = 0; word < keys.stride; word += kHeldWords, group += kHeldWords + head.coarse) {
        const int32_t* row = words + word * kLanes;
        const PanelRows panels{
            {row, row + kLanes, row + 2 * kLanes, row + 3 * kLanes}, keys.stride * kLanes, count};
        if (head.coarse)
          word ? multiply_octets<true>(group, panels, sums) : multiply_octets<false>(group, panels, sums);
        else
          word ? multiply_wide<true>(group, panels, sums) : multiply_wide<false>(group, panels, sums);
      }
      const Floats query_scale = queries.scales[index];
      const float* key_scales = reinterpret_cast<const float*>(keys.scales) + first;
      for (int64_t four = 0; four < count; four += 4) {
        OCTAVO_UNROLL for (int i = 0; i < 4; ++i) {
          const Floats score = to_floats(sums[four + i]) * splat(key_scales[four + i]) * query_scale;
          scores[four + i] = score;
          highest = max(score, highest);
        }
      }
    }
    return highest;
  }

  static constexpr int16_t kMostWeight = 32767 / 127;

  OCTAVO_INLINE static Ints pair_sums(Ints weights) { return multiply_bytes(weights, splat(0x01010101)); }

  OCTAVO_NOINLINE static void weigh(const Ints* weights, int64_t count, const int32_t* codes, int64_t stride,
                                    int64_t depth, Ints* sums) {
    // Any two light words can be added, and most fours.
    uint8_t light[kInt8AttentionRun / 4], heavy[kInt8AttentionRun / 4];
    int64_t lights = 0, heavies = 0;
    for (int64_t word = 0; word < count; ++word) {
      const Ints pairs = pair_sums(weights[word]);
      const bool is_heavy = any_half_above(pairs, kMostWeight / 2);
      light[lights] = heavy[heavies] = static_cast<uint8_t>(word);
      heavies += is_heavy;
      lights += any_half_above(pairs, 0) - is_heavy;
    }
    if (lights % kHeldWords == 1 && heavies % 2) heavy[heavies++] = light[--lights];

    Ints held[kHeldWords];
    for (int64_t first = 0; first < lights; first += kHeldWords) {
      PanelRows panels{{}, stride, depth};
      Ints together = splat(0);
      OCTAVO_UNROLL for (int i = 0; i < kHeldWords; ++i) {
        const int64_t word = light[least(first + i, lights - 1)];
        held[i] = first + i < lights ? weights[word] : splat(0);
        panels.rows[i] = codes + word * kLanes;
        together = add_halves(together, pair_sums(held[i]));
      }
      (any_half_above(together, kMostWeight) ? multiply_light<2> : multiply_light<4>)(held, panels, sums);
    }
    for (int64_t first = 0; first < heavies; first += 2) {
      const int64_t words[] = {heavy[first], heavy[least(first + 1, heavies - 1)]};
      for (int i = 0; i < 2; ++i) {
        const Ints bytes = first + i < heavies ? weights[words[i]] : splat(0);
        held[2 * i] = bytes & splat(0x00FF00FF);
        held[2 * i + 1] = {_mm256_srli_epi16(bytes.low, 8), _mm256_srli_epi16(bytes.high, 8)};
      }
      weigh_heavy(held, {codes + words[0] * kLanes, codes + words[1] * kLanes}, stride, depth, sums);
    }
  }

  // Widens the even and the odd bytes of two words of each feature, to match the weights that are held.
  OCTAVO_INLINE static void weigh_heavy(const Ints* held, const int32_t* const (&rows)[2], int64_t stride,
                                        int64_t depth, Ints* sums) {
    constexpr int64_t kFeaturesAtOnce = 64;
    alignas(64) int32_t wide[kHeldWords][kFeaturesAtOnce];
    for (int64_t first = 0; first < depth; first += kFeaturesAtOnce) {
      const int64_t count = least(kFeaturesAtOnce, depth - first);
      for (int64_t at = 0; at < count; at += kLanes) {
        OCTAVO_UNROLL for (int part = 0; part < 4; ++part) {
          const int row = part / 2, lane = part % 2 * 8;
          const __m256i bytes = load_register(rows[row] + (first + at) / kLanes * stride + lane);
          store_register(wide[2 * row] + at + lane, _mm256_srai_epi16(_mm256_slli_epi16(bytes, 8), 8));
          store_register(wide[2 * row + 1] + at + lane, _mm256_srai_epi16(bytes, 8));
        }
      }
      multiply_wide<true>(held, {{wide[0], wide[1], wide[2], wide[3]}, kLanes, count}, sums + first);
    }
  }
};
