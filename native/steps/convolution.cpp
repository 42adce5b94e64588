// Convolution on the product kernels, with a row for each pixel of the result.
//
// No matrix of all the windows is made. A 1x1 convolution reads its image in place, and otherwise a thread
// copies the windows of one block of pixels into its scratch, where they stay in cache for all the block's
// panels. Where a kernel that reads whole images takes the convolution, it goes there instead.

#include <cmath>
#include <cstring>

#include "steps/row_blocks.h"
#include "steps/window.h"

namespace octavo {
namespace {

// An image's bytes, and for codes, each sample's scale.
struct Source {
  Tensor tensor{};
  const RowScale* scales = nullptr;
  const RowScale* fixed = nullptr;

  Source() = default;
  Source(const Call& call, const Image& image) {
    const ImageCodes* codes = std::get_if<ImageCodes>(&image);
    tensor = call.tensor(codes ? codes->codes : std::get<TensorId>(image));
    require(tensor.rank >= 3 && tensor.dtype == (codes ? DType::bytes : DType::float32),
            "an image has the wrong type");
    if (codes) scales = codes->scales_for(call, tensor.shape[0]);
    if (codes && codes->fixed) fixed = &*codes->fixed;
  }

  bool is_spoiled(int64_t sample) const { return scales && std::isnan(scales[sample].scale); }
};

// Lays a block of pixels out as a kernel's rows.
class Windows {
 public:
  Windows(const Geometry& geometry, const Source& input, int64_t groups, bool depthwise, int64_t code_step)
      : geometry_(geometry), input_(input), depthwise_(depthwise), shares_scale_(input.fixed) {
    pixel_bytes_ = geometry.channels * item_bytes(input.tensor.dtype);
    group_bytes_ = pixel_bytes_ / groups;
    in_place_ = !depthwise && geometry.keeps_places && (!input.scales || group_bytes_ % code_step == 0);
    // An odd number of cache lines, so that a tile's rows do not fight over one set.
    row_bytes_ =
        depthwise ? geometry.taps * sizeof(void*) : (divide_up(geometry.taps * group_bytes_, 64) | 1) * 64;
  }

  size_t scratch_bytes(int64_t rows) const {
    return scale_bytes(rows) + (in_place_ ? 0 : round_up(rows * row_bytes_ + kShortRun, 64));
  }

  Rows rows(int64_t first, int64_t count, int64_t group, std::byte* scratch) const {
    const std::byte* scales = shares_scale_ ? reinterpret_cast<const std::byte*>(input_.fixed) : scratch;
    const int64_t scale_stride = shares_scale_ ? 0 : sizeof(RowScale);
    if (in_place_)
      return {input_.tensor.data + first * pixel_bytes_ + group * group_bytes_, pixel_bytes_, scales,
              scale_stride};
    return {scratch + scale_bytes(count), row_bytes_, scales, scale_stride};
  }

  void fill(int64_t first, int64_t count, int64_t group, std::byte* scratch) const {
    if (in_place_ && (shares_scale_ || !input_.scales)) return;
    Geometry::Pixel pixel = geometry_.pixel(first);
    std::byte* row = scratch + scale_bytes(count);
    for (int64_t index = 0, done; index < count;
         index += done, row += done * row_bytes_, geometry_.advance(pixel, done)) {
      const RowScale scale = shares_scale_   ? *input_.fixed
                             : input_.scales ? input_.scales[pixel.sample]
                                             : RowScale{};
      done = 1;
      if (depthwise_) {
        list_taps(pixel, reinterpret_cast<const std::byte**>(row));
      } else if (!in_place_) {
        const int64_t copied =
            copy_stretch(geometry_.stretch_from(pixel), count - index, scale.zero_point, row);
        if (!copied) copy_taps(pixel, input_.tensor.data + group * group_bytes_, scale.zero_point, row);
        done = std::max(done, copied);
      }
      if (!shares_scale_) std::fill_n(reinterpret_cast<RowScale*>(scratch) + index, done, scale);
    }
  }

 private:
  static constexpr int64_t kShortRun = 32;  // copying this much, and overwriting the surplus, beats a call

  static int64_t scale_bytes(int64_t rows) { return round_up(rows * sizeof(RowScale), 64); }

  void list_taps(const Geometry::Pixel& pixel, const std::byte** to) const {
    geometry_.for_taps(pixel, [&](int64_t place, int64_t run) {
      for (int64_t at = 0; at < run; ++at)
        *to++ = place < 0 ? nullptr : input_.tensor.data + (place + at) * pixel_bytes_;
    });
  }

  // Most windows go this way, which looks at no edge. Returns how many it took, at most `most`.
  int64_t copy_stretch(Geometry::Stretch stretch, int64_t most, int padding, std::byte* row) const {
    const int64_t count = std::min(stretch.count, most), pixel_bytes = pixel_bytes_, row_bytes = row_bytes_;
    const int64_t bytes = stretch.line_length * pixel_bytes,
                  between_lines = stretch.between_lines * pixel_bytes;
    const int64_t last_line =
        stretch.first + (count - 1) * stretch.between_windows + (stretch.lines - 1) * stretch.between_lines;
    if (!count || group_bytes_ != pixel_bytes ||
        last_line * pixel_bytes + round_up(bytes, kShortRun) > image_bytes())
      return 0;
    const std::byte* window = input_.tensor.data + stretch.first * pixel_bytes;
    for (int64_t left = count; left;
         --left, row += row_bytes, window += stretch.between_windows * pixel_bytes) {
      std::byte* to = row;
      for (int64_t line = 0; line < stretch.lines; ++line, to += bytes) {
        const std::byte* from = window + line * between_lines;
        bytes <= kShortRun ? std::memcpy(to, from, kShortRun) : std::memcpy(to, from, bytes);
      }
      if ((to - row) % kLanes) std::memset(to, padding, kLanes);
    }
    return count;
  }

  int64_t image_bytes() const { return input_.tensor.size * (input_.scales ? 1 : sizeof(float)); }

  void copy_taps(const Geometry::Pixel& pixel, const std::byte* image, int padding, std::byte* to) const {
    const int64_t pixel_bytes = pixel_bytes_, group_bytes = group_bytes_;
    const std::byte* end = input_.tensor.data + image_bytes();
    std::byte* const start = to;
    const auto copy = [end](std::byte* into, const std::byte* from, int64_t bytes) {
      bytes <= kShortRun&& end - from >= kShortRun ? std::memcpy(into, from, kShortRun)
                                                   : std::memcpy(into, from, bytes);
    };
    geometry_.for_taps(pixel, [&](int64_t place, int64_t run) {
      const int64_t bytes = run * group_bytes;
      if (place < 0) {
        std::memset(to, padding, bytes);
      } else if (const std::byte* from = image + place * pixel_bytes; group_bytes != pixel_bytes) {
        for (int64_t at = 0; at < run; ++at)
          copy(to + at * group_bytes, from + at * pixel_bytes, group_bytes);
      } else {
        copy(to, from, bytes);
      }
      to += bytes;
    });
    if ((to - start) % kLanes) std::memset(to, padding, kLanes);  // as in a quantized row
  }

  const Geometry& geometry_;
  const Source& input_;
  bool depthwise_, shares_scale_, in_place_;
  int64_t pixel_bytes_, group_bytes_, row_bytes_;
};

// Each group's values, filled up to whole panels.
std::vector<float> by_group(const std::vector<float>& values, int64_t groups, int64_t padded) {
  std::vector<float> spread(groups * padded);
  const int64_t columns = static_cast<int64_t>(values.size()) / groups;
  for (int64_t group = 0; group < groups; ++group) {
    std::copy_n(values.begin() + group * columns, columns, spread.begin() + group * padded);
  }
  return spread;
}

Epilogue bind_end(Call& call, const ConvolutionEnd& end, const Source& input, const Source& residual,
                  const Tensor& result) {
  Epilogue epilogue{};
  epilogue.activation = end.activation;
  epilogue.output = floats_of_size(call, end.output, result.size);
  epilogue.pixels = {result.width(), nullptr, {}, end.lowest, end.highest, nullptr, {1, 0}, false};
  if (end.residual) {
    require(residual.tensor.size == result.size && residual.tensor.shape[0] == result.shape[0],
            "the residual does not fit the result");
    if (residual.scales) {
      require(residual.fixed && input.scales,
              "a residual's codes need a fixed scale, and a quantized product");
      epilogue.pixels.residual_codes = residual.tensor.as<uint8_t>();
      epilogue.pixels.residual_scale = *residual.fixed;
    } else {
      epilogue.residual = residual.tensor.as<float>();
    }
  }
  if (end.codes) {
    require(end.codes->fixed && input.fixed && !epilogue.residual, "this convolution cannot write codes");
    epilogue.pixels.codes = result.as<uint8_t>();
    epilogue.pixels.scale = *end.codes->fixed;
    RowScale* scales = end.codes->scales_for(call, result.shape[0]);
    for (int64_t sample = 0; sample < result.shape[0]; ++sample) {
      const bool is_spoiled = input.is_spoiled(sample) || residual.is_spoiled(sample);
      scales[sample] = is_spoiled ? RowScale{NAN, 0} : *end.codes->fixed;
    }
  }
  return epilogue;
}

const RowScale* fixed_scale(const Image& image) {
  const ImageCodes* codes = std::get_if<ImageCodes>(&image);
  return codes && codes->fixed ? &*codes->fixed : nullptr;
}

constexpr double kMostRounded = 1 << 21;  // every instruction set rounds floats below this alike

// The most that a result can be, in steps of its codes, for each step of depth and besides.
struct Reach {
  double by_depth = 0, besides = 0;
};

// Infinite or NaN unless `only_rounds` in PixelWork describes this end, given results that are small enough.
Reach rounding_reach(const Image& input, const Filters& filters, const ConvolutionEnd& end) {
  const RowScale *from = fixed_scale(input), *residual = end.residual ? fixed_scale(*end.residual) : nullptr;
  if (!from || !end.codes || !end.codes->fixed || end.output || end.activation != Activation::none)
    return {INFINITY, INFINITY};
  const double scale = end.codes->fixed->scale, zero_point = end.codes->fixed->zero_point;
  // Within these scales nothing overflows on the way. A bound a quarter of a step inside still rounds to the
  // end.
  const bool bounds_are_idle =
      end.lowest / scale + zero_point < 0.25 && end.highest / scale + zero_point > 254.75;
  if (!(scale > 1e-20 && scale < 1e20 && bounds_are_idle)) return {INFINITY, INFINITY};
  const auto largest = [](const std::vector<float>& values) {
    double found = 0;
    for (const float value : values)
      found = std::isnan(value) ? INFINITY : std::max<double>(found, std::abs(value));
    return found;
  };
  return {255 * 128 * largest(filters.column_scale) * std::abs(from->scale) / scale,
          (largest(filters.bias) + (residual ? 255.0 * std::abs(residual->scale) : 0)) / scale};
}

// False if the kernel leaves this convolution to the products of rows.
bool convolve_images(Call& call, const ImageKernel& kernel, const ImageProduct& whole) {
  Team& team = call.team();
  const ImagePlan plan = kernel.plan ? kernel.plan(whole, team.size()) : ImagePlan{};
  if (!plan.blocks) return false;
  call.saved_multiply_adds = plan.saved_multiply_adds;
  team.reserve_scratch(plan.scratch_bytes);
  team.for_each(plan.blocks * plan.parts, [&](int64_t index, int seat) {
    const int64_t block = index / plan.parts;
    Team::Scratch& scratch = team.scratch(seat);
    ImageProduct product = whole;
    product.scratch = scratch.buffer.data();
    if (kernel.prepare && scratch.switch_to(block)) kernel.prepare(product, plan, block);
    kernel.convolve(product, plan, block, index % plan.parts);
  });
  return true;
}

// A product for each group, all of this size.
struct GroupSizes {
  int64_t rows, depth, columns, groups;
};

template <class WeightsOf>
void convolve_rows(Call& call, const ProductKernel& kernel, const Windows& windows, GroupSizes sizes,
                   const WeightsOf& weights_of, const Epilogue& whole) {
  const int64_t depth = sizes.depth, columns = sizes.columns, groups = sizes.groups;
  const int64_t panels = divide_up(columns, kernel.panel_width), padded = round_up(columns, kDepthwiseStep);
  Team& team = call.team();
  std::atomic<int64_t> skipped{0};
  const RowBlocks blocks(sizes.rows, kernel, groups * panels, team.size());
  const size_t window_bytes = windows.scratch_bytes(kernel.block_rows + kernel.tile_rows);
  team.reserve_scratch(window_bytes + kernel.scratch_bytes(depth));
  team.for_each(blocks.count * groups * panels, [&](int64_t index, int seat) {
    const int64_t part = index / panels, block = part / groups, group = part % groups;
    const int64_t first = blocks.first(block), count = blocks.size(block),
                  place = (first * groups + group) * columns;
    Epilogue epilogue = whole;
    epilogue.column_scale += group * padded;
    epilogue.bias += group * padded;
    if (epilogue.residual) epilogue.residual += place;
    if (epilogue.output) epilogue.output += place;
    if (epilogue.pixels.residual_codes) epilogue.pixels.residual_codes += place;
    if (epilogue.pixels.codes) epilogue.pixels.codes += place;
    Team::Scratch& scratch = team.scratch(seat);
    std::byte* copies = scratch.buffer.data();
    const Product product{windows.rows(first, count, group, copies),
                          count,
                          depth,
                          columns,
                          weights_of(group),
                          epilogue,
                          copies + window_bytes};
    if (scratch.switch_to(part)) {
      windows.fill(first, count, group, copies);
      if (kernel.prepare) kernel.prepare(product);
    }
    kernel.multiply(product, index % panels);
    if (call.counts_savings && kernel.count_skipped_codes && index % panels == 0)
      skipped += kernel.count_skipped_codes(product);
  });
  call.saved_multiply_adds = skipped * columns;
}

}  // namespace

Step convolution_step(Image input_image, Window window, Filters filters, ConvolutionEnd end) {
  check_window(window);
  const bool quantized = std::holds_alternative<ImageCodes>(input_image);
  const int64_t channels = static_cast<int64_t>(filters.bias.size());
  const int64_t groups = filters.depthwise ? 1 : static_cast<int64_t>(filters.groups.size());
  require(groups >= 1 && channels >= 1 && channels % groups == 0 &&
              filters.column_scale.size() == filters.bias.size(),
          "a convolution needs a bias and a scale for each channel");
  require(end.output || end.codes, "a convolution needs a result");
  const int64_t columns = channels / groups, padded = round_up(columns, kDepthwiseStep);
  for (const PackedWeights& group : filters.groups) {
    require(group.columns == columns && group.depth == filters.groups[0].depth &&
                group.format == filters.groups[0].format &&
                std::string(group.format->name) == (quantized ? "int8 filters" : "float"),
            "a convolution's groups must be alike, and dense");
  }
  const Reach reach = rounding_reach(input_image, filters, end);
  filters.bias = by_group(filters.bias, groups, padded);
  filters.column_scale = by_group(filters.column_scale, groups, padded);

  return {[=](Call& call) {
    const Source input(call, input_image);
    const Tensor result = call.tensor(end.codes ? end.codes->codes : *end.output);
    const Geometry geometry(window, input.tensor, result);
    if (result.size == 0) return;
    const bool depthwise = filters.depthwise.has_value();
    const int64_t rows = result.rows(), depth = depthwise ? geometry.taps : filters.groups[0].depth;
    require(result.width() == channels && geometry.channels % groups == 0 &&
                (depthwise ? geometry.channels == channels
                           : depth == geometry.taps * (geometry.channels / groups)),
            "the operands do not fit the weights");
    const Kernels& kernels = call.kernels();
    const ProductKernel& kernel = !depthwise  ? filters.groups[0].format->product
                                  : quantized ? kernels.int8_depthwise
                                              : kernels.float_depthwise;
    const auto* part_filters =
        reinterpret_cast<const std::byte*>(floats_of_size(call, filters.depthwise, depth * padded));

    const Source residual = end.residual ? Source(call, *end.residual) : Source();
    Epilogue whole = bind_end(call, end, input, residual, result);
    whole.column_scale = filters.column_scale.data(), whole.bias = filters.bias.data();
    whole.pixels.only_rounds = depth * reach.by_depth + reach.besides < kMostRounded;
    const auto weights_of = [&](int64_t group) {
      return depthwise ? part_filters : filters.groups[group].data;
    };
    const auto takes_images = [&](const ImageKernel& by) {
      return convolve_images(call, by,
                             {input.tensor.as<uint8_t>(), input.fixed ? input.fixed : input.scales,
                              !input.fixed, result.shape[0], geometry.channels, channels, geometry.down(),
                              geometry.across(), weights_of(0), whole, nullptr});
    };
    const bool is_done =
        quantized && groups == 1 && geometry.is_flat() &&
        (depthwise ? takes_images(kernels.stacked_depthwise) || takes_images(kernels.sliding_depthwise)
                   : takes_images(filters.groups[0].format->images));
    if (!is_done) {
      convolve_rows(call, kernel, Windows(geometry, input, groups, depthwise, kernel.code_step),
                    {rows, depth, columns, groups}, weights_of, whole);
    }
    // Samples whose codes have lost a NaN get it back in floats.
    for (int64_t sample = 0, size = result.size / result.shape[0]; sample < result.shape[0]; ++sample) {
      if (whole.output && (input.is_spoiled(sample) || residual.is_spoiled(sample)))
        std::fill_n(whole.output + sample * size, size, NAN);
    }
  }};
}

}  // namespace octavo
