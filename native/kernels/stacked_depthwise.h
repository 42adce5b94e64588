// 3x3 depthwise convolution on the codes of flat images, in registers.
//
// A channel's three codes in one column of the window are stacked into a word, so that one `dot` takes a
// column of the filter. Each stack is made once, and added to all the results along the line that it reaches.
// It needs one more operation of the instruction set:
//
//   stack_lines(lines, words)   byte i of each lane of a panel's `words` is that channel's code in lines[i]
#pragma once

namespace stacked {

constexpr int kSide = 3;
constexpr int64_t kWaitingPixels = 64;  // for an epilogue that does more than round

// A panel is read whole, so a line at the end of the images is read from a copy that has room after it.
struct StackedScratch {
  uint8_t *padding, *copies[kSide];
  int32_t* sums;
  size_t bytes;

  explicit StackedScratch(const ImageProduct& product) {
    Carver carver{product.scratch};
    padding = carver.take<uint8_t>(kPanelWidth);
    for (uint8_t*& copy : copies)
      copy = carver.take<uint8_t>(product.across.input * product.channels + kPanelWidth);
    sums = carver.take<int32_t>(kWaitingPixels * kPanelWidth);
    bytes = carver.used;
  }
};

// A block is a band of one sample's lines, and a part is some of its panels.
ImagePlan plan_bands(const ImageProduct& product, int threads) {
  const Slide down = product.down, across = product.across;
  if (down.kernel != kSide || across.kernel != kSide || across.dilation > 1 || across.stride > 2 ||
      !across.input)
    return {};
  constexpr int64_t kBandBytes = 64 << 10, kTasksPerThread = 3;
  const int64_t bytes = down.input * across.input * product.channels;
  const int64_t bands = most(divide_up(bytes, kBandBytes), divide_up(threads, product.samples));
  const int64_t blocks =
      product.samples * least(product.samples % threads ? round_up(bands, threads) : bands, down.output);
  const int64_t parts = divide_up(kTasksPerThread * threads, blocks);
  return {blocks, least(parts, divide_up(product.channels, kPanelWidth)), StackedScratch(product).bytes};
}

// The lines under the window, from one panel's first channel on. A line of padding has a step of 0.
struct Lines {
  const uint8_t* start[kSide];
  int64_t step[kSide];
};

template <int Vectors>
struct Filter {
  Ints columns[kSide][Vectors], start[Vectors], padding;

  Filter(const ImageProduct& product, int64_t channel, int32_t zero_point) {
    const int64_t stride = round_up(product.channels, kDepthwiseStep);
    const int32_t* taps = reinterpret_cast<const int32_t*>(product.weights) + channel;
    OCTAVO_UNROLL for (int v = 0; v < Vectors; ++v) {
      Ints total = splat(0);
      OCTAVO_UNROLL for (int x = 0; x < kSide; ++x) {
        columns[x][v] = splat(0);
        OCTAVO_UNROLL for (int y = 0; y < kSide; ++y) {
          const Ints tap = load(taps + (y * kSide + x) * stride + v * kLanes);
          columns[x][v] = columns[x][v] | shift_left(tap & splat(0xFF), 8 * y);
          total = total + tap;
        }
      }
      start[v] = total * splat(-zero_point);
    }
    padding = splat(zero_point * 0x010101);
  }

  // Calls put(sums) for each result of a line, in order.
  template <int Stride, class Put>
  OCTAVO_INLINE void slide(const Slide& across, const Lines& lines, const Put& put) const {
    const uint8_t* at[kSide] = {lines.start[0], lines.start[1], lines.start[2]};
    const int64_t steps[kSide] = {lines.step[0], lines.step[1], lines.step[2]};
    const uint64_t width = across.input;
    int64_t x = -across.before;
    Ints stack[kPanelVectors];
    const auto next_stack = [&]() OCTAVO_INLINE_LAMBDA {
      if (__builtin_expect(static_cast<uint64_t>(x++) < width, true)) {
        stack_lines(at, stack);
        OCTAVO_UNROLL for (int y = 0; y < kSide; ++y) at[y] += steps[y];
      } else {
        OCTAVO_UNROLL for (Ints& word : stack) word = padding;
      }
    };
    const auto add = [&](Ints(&to)[Vectors], const Ints(&sums)[Vectors], int column) OCTAVO_INLINE_LAMBDA {
      OCTAVO_UNROLL for (int v = 0; v < Vectors; ++v) to[v] = dot(sums[v], stack[v], columns[column][v]);
    };
    // The sums of windows that have had one column, two, and all three.
    Ints one[Vectors], two[Vectors], all[Vectors];
    next_stack();
    add(one, start, 0);
    if constexpr (Stride == 1) {
      next_stack();
      add(two, one, 1), add(one, start, 0);
    }
    for (int64_t left = across.output; left; --left) {
      if constexpr (Stride == 2) {
        next_stack();
        add(two, one, 1);
      }
      next_stack();
      add(all, two, 2);
      if constexpr (Stride == 1) add(two, one, 1);
      add(one, start, 0);
      put(all);
    }
  }
};

struct Band {
  const ImageProduct& product;
  const StackedScratch scratch;
  int64_t sample, top, bottom;

  OCTAVO_INLINE Lines lines_under(int64_t y, int64_t channel) const {
    const Slide& down = product.down;
    const int64_t line_bytes = product.across.input * product.channels;
    Lines lines;
    for (int64_t i = 0, line = y * down.stride - down.before; i < kSide; ++i, line += down.dilation) {
      const int64_t place = (sample * down.input + line) * line_bytes + channel,
                    spare = (product.samples * down.input * line_bytes) - (place + line_bytes);
      const bool is_real = line >= 0 && line < down.input;
      lines.start[i] = is_real ? product.codes + place : scratch.padding;
      lines.step[i] = is_real ? product.channels : 0;
      if (is_real && spare + product.channels < kPanelWidth) {
        std::memcpy(scratch.copies[i], lines.start[i], line_bytes - channel);
        lines.start[i] = scratch.copies[i];
      }
    }
    return lines;
  }

  template <int Vectors, int Stride>
  OCTAVO_NOINLINE void convolve(int64_t channel) const {
    const Slide across = product.across;
    const Filter<Vectors> filter(product, channel, product.scales[sample * product.scale_step].zero_point);
    const Product pixels = sample_product(product, sample);
    int64_t pixel = (sample * product.down.output + top) * across.output;
    if (pixels.epilogue.pixels.only_rounds && !pixels.epilogue.pixels.residual_codes) {
      const PixelRounding rounding(pixels, channel);
      int64_t place = pixel * rounding.work.channels + channel;
      const auto round = [&](const Ints(&sums)[Vectors]) OCTAVO_INLINE_LAMBDA {
        rounding.put<false>(place, sums);
        place += rounding.work.channels;
      };
      for (int64_t y = top; y < bottom; ++y)
        filter.template slide<Stride>(across, lines_under(y, channel), round);
      return;
    }
    int64_t waiting = 0;
    int32_t* const tile = scratch.sums;
    const auto keep = [&](const Ints(&sums)[Vectors]) OCTAVO_INLINE_LAMBDA {
      OCTAVO_UNROLL for (int v = 0; v < Vectors; ++v)
          store(tile + waiting * kPanelWidth + v * kLanes, sums[v]);
      if (__builtin_expect(++waiting < kWaitingPixels, true)) return;
      finish_pixels<true>(pixels, channel, pixel, waiting, tile);
      pixel += waiting, waiting = 0;
    };
    for (int64_t y = top; y < bottom; ++y)
      filter.template slide<Stride>(across, lines_under(y, channel), keep);
    finish_pixels<true>(pixels, channel, pixel, waiting, tile);
  }
};

void convolve_band(const ImageProduct& product, const ImagePlan& plan, int64_t block, int64_t part) {
  const int64_t bands = plan.blocks / product.samples, index = block % bands, lines = product.down.output;
  const Band band{product, StackedScratch(product), block / bands, index * lines / bands,
                  (index + 1) * lines / bands};
  std::memset(band.scratch.padding, product.scales[band.sample * product.scale_step].zero_point, kPanelWidth);
  const int64_t panels = divide_up(product.channels, kPanelWidth);
  for (int64_t panel = part * panels / plan.parts; panel < (part + 1) * panels / plan.parts; ++panel) {
    const int64_t channel = panel * kPanelWidth;
    with_count<kPanelVectors>(divide_up(product.channels - channel, kLanes), [&](auto vectors) {
      product.across.stride == 1 ? band.convolve<vectors.value, 1>(channel)
                                 : band.convolve<vectors.value, 2>(channel);
    });
  }
}

}  // namespace stacked

#define OCTAVO_STACKED_DEPTHWISE
constexpr ImageKernel kStackedDepthwise = {stacked::plan_bands, nullptr, stacked::convolve_band};
