// Depthwise convolution on the codes of flat images, with channels along the lanes.
//
// Each line of the image is turned once into words that hold a channel's last kWordCodes pixels, so that one
// `dot` takes as many neighbouring taps, and padding needs no test. A ring keeps the lines that the window
// is on. A block is a *patch* of one sample's results: a band of lines, in a strip of columns.
#pragma once

namespace sliding {

constexpr int kCodeBits = 32 / kWordCodes;
constexpr int64_t kStripWidth = 128, kMostSlidingSide = 32;

struct Patches {
  int64_t strips, bands;
  int64_t line_words;  // for each line of the filter
  int64_t ring_lines, ring_width;

  Patches(const ImageProduct& product, int64_t blocks)
      : strips(divide_up(product.across.output, kStripWidth)),
        bands(blocks / strips / product.samples),
        line_words(divide_up(product.across.kernel, kWordCodes)),
        ring_lines((product.down.kernel - 1) * product.down.dilation + 1),
        ring_width(words_for(product.across, least(kStripWidth, product.across.output))) {}

  int64_t words_for(const Slide& across, int64_t results) const {
    return (results - 1) * across.stride + line_words * kWordCodes;
  }
};

struct SlidingScratch {
  int32_t *ring, *weights, *sums;
  size_t bytes;

  SlidingScratch(const ImageProduct& product, const Patches& patches) {
    Carver carver{product.scratch};
    ring = carver.take<int32_t>(patches.ring_lines * patches.ring_width * kPanelWidth);
    weights = carver.take<int32_t>((1 + product.down.kernel * patches.line_words) * kPanelWidth);
    sums = carver.take<int32_t>(kStripWidth * kPanelWidth);
    bytes = carver.used;
  }
};

ImagePlan plan_patches(const ImageProduct& product, int threads) {
  const Slide down = product.down, across = product.across;
  if (across.dilation > 1 || across.stride > kWordCodes * across.kernel || across.kernel > kMostSlidingSide ||
      (down.kernel - 1) * down.dilation >= kMostSlidingSide)
    return {};
  // Bands turn the lines that they share twice, so they are as tall as the cache and the threads allow.
  constexpr int64_t kBandBytes = 128 << 10, kLeastLines = 7;
  const Patches patches(product, 0);
  const int64_t line_bytes = patches.ring_width * down.stride * product.channels;
  const int64_t others = product.samples * patches.strips;
  const int64_t bands = most(divide_up(down.output * line_bytes, kBandBytes), divide_up(threads, others));
  const int64_t most_bands = most<int64_t>(1, down.output / kLeastLines);
  return {others * least(others % threads ? round_up(bands, threads) : bands, most_bands),
          divide_up(product.channels, kDepthwiseStep), SlidingScratch(product, patches).bytes};
}

// For one vector of channels: the sums' start, and then the filter's words. The last tap of a word is lowest.
void join_taps(const ImageProduct& product, int64_t channel, int64_t line_words, int32_t zero_point,
               int32_t* to) {
  const int64_t stride = round_up(product.channels, kDepthwiseStep), width = product.across.kernel;
  const int32_t* taps = reinterpret_cast<const int32_t*>(product.weights) + channel;
  int32_t* words = to + kLanes;
  Ints total = splat(0);
  for (int64_t y = 0; y < product.down.kernel; ++y, taps += width * stride) {
    for (int64_t x = 0; x < line_words * kWordCodes; words += kLanes) {
      Ints word = splat(0);
      OCTAVO_UNROLL for (int i = 0; i < kWordCodes; ++i, ++x) {
        const Ints tap = x < width ? load(taps + x * stride) : splat(0);
        word = shift_left(word, kCodeBits) | (tap & splat((1 << kCodeBits) - 1));
        total = total + tap;
      }
      store(words, word);
    }
  }
  store(to, total * splat(kDotCentre - zero_point));
}

// Writes `count` words: for `before` pixels of padding, `inside` real ones, and more padding.
template <class Lanes>
OCTAVO_NOINLINE void join_pixels(const uint8_t* pixel, int64_t channels, Lanes lanes, int32_t zero_point,
                                 int64_t before, int64_t inside, int64_t count, int32_t* to) {
  Ints word = splat(0);
  const auto add = [&](Ints codes) OCTAVO_INLINE_LAMBDA {
    word = shift_left(word, kCodeBits) | codes;
    store(to, word);
    to += kLanes;
  };
  for (int64_t x = 0; x < before; ++x) add(splat(zero_point));
  for (int64_t x = 0; x < inside; ++x, pixel += channels) add(lanes.get(pixel));
  for (int64_t x = before + inside; x < count; ++x) add(splat(zero_point));
}

// One vector of channels, for a line of results. `words` are where each word of the first window lies.
OCTAVO_NOINLINE void slide_along(const int32_t* const* words, int64_t word_count, const int32_t* weights,
                                 int64_t step, int64_t results, int32_t* tile) {
  constexpr int kAtOnce = 5;
  int64_t offset = 0;
  const auto take = [&](auto count) OCTAVO_INLINE_LAMBDA {
    Ints sums[count.value];
    OCTAVO_UNROLL for (Ints& sum : sums) sum = load(weights);
    int64_t word = 0;
    do {
      const Ints taps = load(weights + (1 + word) * kLanes);
      const int32_t* from = words[word] + offset;
      OCTAVO_UNROLL for (int i = 0; i < count.value; ++i) sums[i] = dot(sums[i], load(from + i * step), taps);
    } while (++word < word_count);
    OCTAVO_UNROLL for (int i = 0; i < count.value; ++i) store(tile + i * kPanelWidth, sums[i]);
  };
  for (; results > kAtOnce; results -= kAtOnce, offset += kAtOnce * step, tile += kAtOnce * kPanelWidth)
    take(Count<kAtOnce>{});
  with_count<kAtOnce>(results, take);
}

void convolve_patch(const ImageProduct& product, const ImagePlan& plan, int64_t block, int64_t part) {
  const Patches patches(product, plan.blocks);
  const SlidingScratch scratch(product, patches);
  const Slide down = product.down, across = product.across;
  const int64_t channels = product.channels, ring_lines = patches.ring_lines;
  const int64_t strip = block % patches.strips, band = block / patches.strips % patches.bands,
                sample = block / patches.strips / patches.bands;
  const int64_t top = band * down.output / patches.bands, bottom = (band + 1) * down.output / patches.bands;
  const int64_t left = strip * kStripWidth, width = least(kStripWidth, across.output - left);
  const int64_t first_x = left * across.stride - across.before, length = patches.words_for(across, width);
  const int64_t before = least(length, most<int64_t>(0, -first_x)),
                inside = most<int64_t>(0, least(length, across.input - first_x) - before);
  const int64_t word_count = down.kernel * patches.line_words, line_size = patches.ring_width * kLanes;
  const int64_t image_bytes = product.samples * down.input * across.input * channels;
  const int32_t zero_point = product.scales[sample * product.scale_step].zero_point;
  const Product pixels = sample_product(product, sample);

  const auto join_line = [&](int64_t y, int64_t channel, int32_t* to) {
    const int64_t place = ((sample * down.input + y) * across.input + first_x + before) * channels + channel;
    if (y < 0 || y >= down.input || inside == 0) {
      join_pixels(nullptr, 0, AllLanes{}, zero_point, length, 0, length, to);
    } else if (place + (inside - 1) * channels + kLanes <= image_bytes) {  // other channels do no harm
      join_pixels(product.codes + place, channels, AllLanes{}, zero_point, before, inside, length, to);
    } else {
      const FirstLanes lanes{channels - channel};
      join_pixels(product.codes + place, channels, lanes, zero_point, before, inside, length, to);
    }
  };
  for (int64_t panel = part * kDepthwiseStep; panel < least(channels, (part + 1) * kDepthwiseStep);
       panel += kPanelWidth) {
    const int64_t vectors = divide_up(least(kPanelWidth, channels - panel), kLanes);
    const auto weights_of = [&](int64_t v) { return scratch.weights + v * (1 + word_count) * kLanes; };
    for (int64_t v = 0; v < vectors; ++v)
      join_taps(product, panel + v * kLanes, patches.line_words, zero_point, weights_of(v));
    // The window's first line is at `slot` of the ring. Narrow lines wait for the epilogue together.
    for (int64_t y = top, slot = 0, waiting = 0; y < bottom; ++y) {
      const int64_t fresh = y == top ? ring_lines : least(down.stride, ring_lines);
      for (int64_t v = 0; v < vectors; ++v) {
        const auto line_at = [&](int64_t line) {
          return scratch.ring +
                 (v * ring_lines + slot + line - (slot + line < ring_lines ? 0 : ring_lines)) * line_size;
        };
        for (int64_t line = ring_lines - fresh; line < ring_lines; ++line)
          join_line(y * down.stride - down.before + line, panel + v * kLanes, line_at(line));
        const int32_t* words[kMostSlidingSide * kMostSlidingSide / kWordCodes];
        for (int64_t line = 0, word = 0; line < ring_lines; line += down.dilation) {
          for (int64_t at = 1; at <= patches.line_words; ++at)
            words[word++] = line_at(line) + (at * kWordCodes - 1) * kLanes;
        }
        slide_along(words, word_count, weights_of(v), across.stride * kLanes, width,
                    scratch.sums + waiting * kPanelWidth + v * kLanes);
      }
      slot += least(down.stride, ring_lines);
      if (slot >= ring_lines) slot -= ring_lines;
      waiting += width;
      if (width == across.output && waiting + width <= kStripWidth / 2 && y + 1 < bottom) continue;
      finish_pixels<true>(pixels, panel, (sample * down.output + y) * across.output + left + width - waiting,
                          waiting, scratch.sums);
      waiting = 0;
    }
  }
}

}  // namespace sliding

constexpr ImageKernel kSlidingDepthwise = {sliding::plan_patches, nullptr, sliding::convolve_patch};
