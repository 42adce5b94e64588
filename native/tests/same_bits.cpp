// Runs generated cases of every step that does arithmetic, on each instruction set that this CPU has or on
// the one that its argument names, and compares their hashes with those below. It needs no Python, so it can
// be cross-compiled and emulated.
//
// The hashes are the portable kernels' on x86, whose meaning the Python tests check against NumPy and
// PyTorch.

#include <cinttypes>
#include <cstdio>

#include "isa/select.h"
#include "steps/sampling.h"
#include "tests/trial.h"

namespace octavo {
namespace {

Activation any_activation(Trial& t) {
  return static_cast<Activation>(t.between(0, static_cast<int>(Activation::hardswish)));
}

Quantization any_quantization(Trial& t, int64_t rows, int64_t width, bool fixed) {
  Quantization quantization{
      {}, {}, {}, t.blank(DType::bytes, {rows, quantized_row_bytes(width)}), t.one_in(4)};
  if (t.one_in(2)) quantization.offset = t.floats({width}, 1), quantization.multiplier = t.floats({width}, 2);
  if (fixed) quantization.fixed = RowScale{0.02f, t.among({0, 128, 255, 77})};
  return quantization;
}

// The weights, and their columns' scales.
using Weights = std::pair<PackedWeights, std::vector<float>>;
using MakeWeights = Weights(Trial&, int64_t columns, int64_t depth);

Weights float_weights(Trial& t, int64_t columns, int64_t depth) {
  return {t.packer.pack("float", {t.numbers(columns * depth, 0.2f).data(), nullptr, columns, depth}),
          std::vector<float>(columns, 1)};
}

Weights int8_weights(Trial& t, int64_t columns, int64_t depth) {
  return {t.packer.pack("int8", {t.codes(columns * depth).data(), nullptr, columns, depth}),
          t.numbers(columns, 5e-4f, 1e-3f)};
}

Weights filter_weights(Trial& t, int64_t columns, int64_t depth) {
  return {t.packer.pack("int8 filters", {t.codes(columns * depth).data(), nullptr, columns, depth}),
          t.numbers(columns, 5e-4f, 1e-3f)};
}

Weights sparse_weights(Trial& t, int64_t columns, int64_t depth) {
  std::vector<int8_t> codes = t.codes(columns * depth);
  for (int64_t block = 0; block < divide_up(columns, kBlockColumns) * depth; ++block) {
    if (t.one_in(4)) continue;
    const int64_t first = block / depth * kBlockColumns;
    for (int64_t c = first; c < std::min(columns, first + kBlockColumns); ++c)
      codes[c * depth + block % depth] = 0;
  }
  return {t.packer.pack("sparse int8", {codes.data(), nullptr, columns, depth}),
          t.numbers(columns, 5e-4f, 1e-3f)};
}

Weights int4_weights(Trial& t, int64_t columns, int64_t depth) {
  const std::vector<int8_t> nibbles = t.codes(columns * divide_up(depth, 2));
  const std::vector<float> scales = t.numbers(columns * divide_up(depth, kScaleRun), 0.01f, 0.02f);
  return {t.packer.pack("int4", {nibbles.data(), scales.data(), columns, depth}),
          std::vector<float>(columns, 1)};
}

// In 4 or 8 bits, with or without zero points, and with scales that float16 may hold.
Weights weights_in_runs(Trial& t, int64_t columns, int64_t depth, bool from_floats) {
  const bool is_narrow = t.one_in(2), has_zero_points = !t.one_in(3), has_halves = t.one_in(2);
  const std::vector<int8_t> codes = t.codes(columns * (is_narrow ? divide_up(depth, 2) : depth));
  std::vector<float> scales(columns * divide_up(depth, kScaleRun)), zero_points(scales.size());
  for (float& scale : scales) scale = static_cast<float>(t.between(-255, 255)) / (has_halves ? 65536 : 60000);
  for (float& zero_point : zero_points) zero_point = static_cast<float>(t.between(-8, 7));
  const char* format = from_floats ? (is_narrow ? "int4 from floats" : "int8 from floats")
                                   : (is_narrow ? "int4" : "int8 runs");
  return {t.packer.pack(format, {codes.data(), scales.data(), columns, depth,
                                 has_zero_points ? zero_points.data() : nullptr}),
          std::vector<float>(columns, 1)};
}

Weights zero_point_weights(Trial& t, int64_t columns, int64_t depth) {
  return weights_in_runs(t, columns, depth, false);
}

Weights rounding_weights(Trial& t, int64_t columns, int64_t depth) {
  return weights_in_runs(t, columns, depth, true);
}

Weights int6_weights(Trial& t, int64_t columns, int64_t depth) {
  std::vector<int8_t> codes = t.codes(columns * depth);
  for (int8_t& code : codes) code = static_cast<int8_t>(code >> 2);
  return {t.packer.pack("int6", {codes.data(), nullptr, columns, depth}), t.numbers(columns, 2e-3f, 4e-3f)};
}

// With scales that float16 holds.
Weights short_int4_weights(Trial& t, int64_t columns, int64_t depth) {
  const std::vector<int8_t> nibbles = t.codes(columns * divide_up(depth, 2));
  std::vector<float> scales(columns * divide_up(depth, kScaleRun));
  for (float& scale : scales) scale = static_cast<float>(t.between(-255, 255)) / 8192;
  return {t.packer.pack("int4", {nibbles.data(), scales.data(), columns, depth}),
          std::vector<float>(columns, 1)};
}

// A norm, and two layers. With fixed scales, the first writes the second's codes.
template <MakeWeights make_weights>
void layers(Trial& t) {
  const int64_t rows = t.between(1, t.among({7, 40, 170})), depth = t.between(1, 140),
                width = t.between(1, 140);
  const bool quantized = make_weights != float_weights && make_weights != rounding_weights,
             fixed = quantized && t.one_in(3);
  const auto layer = [&](TensorId input, int64_t from, int64_t to, OptionalTensor residual, auto output) {
    const auto [weights, scales] = make_weights(t, to, from);
    const Activation activation = any_activation(t);
    t.add(linear_step(input, weights, scales, t.numbers(to, 1), activation, residual, output));
  };
  const bool awkward = t.one_in(5);
  const TensorId input = t.floats({rows, depth}, 3, awkward);
  const Norm norm{t.floats({depth}), t.floats({depth}), 1e-5f, t.one_in(2), t.result({rows, depth})};
  const Quantization first = any_quantization(t, rows, depth, fixed),
                     second = any_quantization(t, rows, width, fixed);
  t.add(row_step(input, norm, first));
  const TensorId hidden = t.result({rows, width});
  if (fixed) {
    layer(first.codes, depth, width, {}, second);
  } else {
    layer(quantized ? first.codes : *norm.output, depth, width, {}, hidden);
    t.add(t.one_in(4) ? quantize_together_step(hidden, second.codes) : row_step(hidden, {}, second));
  }
  layer(quantized ? second.codes : hidden, width, depth, input, t.result({rows, depth}));
}

// A layer that is pooled over each sequence's real tokens, in each way.
template <MakeWeights make_weights>
void pooled_layer(Trial& t) {
  const int64_t batch = t.between(1, 4), length = t.between(1, 40), depth = t.between(1, 70);
  const int64_t width = t.between(1, t.among({70, 600})), rows = batch * length;
  std::vector<uint8_t> real(rows);
  for (uint8_t& flag : real) flag = !t.one_in(4);
  const bool awkward = t.one_in(5);
  const TensorId input = t.floats({rows, depth}, 3, awkward),
                 mask = t.given(DType::boolean, {batch, length}, real);
  const Quantization quantization = any_quantization(t, rows, depth, false);
  t.add(row_step(input, {}, quantization));
  const auto [weights, scales] = make_weights(t, width, depth);
  const std::vector<float> bias = t.numbers(width, 1);
  const int logarithms = static_cast<int>(t.between(0, 2));
  t.add(pooled_linear_step(weights.quantized() ? quantization.codes : input, weights, scales, bias, mask,
                           false, logarithms, t.result({batch, width})));
}

void pooled_layers(Trial& t) {
  t.among<void (*)(Trial&)>({pooled_layer<float_weights>, pooled_layer<int8_weights>,
                             pooled_layer<sparse_weights>, pooled_layer<int4_weights>})(t);
}

// A product that normalizes and rotates heads, and a gate on its result.
void heads_and_gates(Trial& t) {
  const int64_t rows = t.between(1, 70), depth = t.between(1, 50), heads = t.between(1, 4);
  const int64_t head_depth = t.between(2, 70), pairs = t.between(1, head_depth / 2);
  const int64_t columns = 3 * heads * head_depth, entries = pairs * t.between(1, 2);
  const Norm norm{t.floats({head_depth}), t.floats({head_depth}), 1e-5f, t.one_in(2), {}};
  const Rotary rotary{pairs, t.one_in(2), t.floats({rows, entries}, 1), t.floats({rows, entries}, 1)};
  const std::vector<HeadWork> work = {{0, heads, head_depth, norm, rotary},
                                      {heads * head_depth, heads, head_depth, {}, rotary}};
  const TensorId input = t.floats({rows, depth}), wide = t.result({rows, columns});
  const auto [weights, scales] = float_weights(t, columns, depth);
  t.add(linear_step(input, weights, scales, t.numbers(columns, 1), Activation::none, {}, wide, work));
  const int64_t width = columns / 2;
  const Gate gate{any_activation(t), width, 0, width, t.result({rows, width})};
  t.add(gate_step(wide, gate, any_quantization(t, rows, width, false)));
}

template <bool kQuantized>
void attention(Trial& t) {
  const int64_t batch = t.between(1, 2), queries = t.between(1, 40),
                keys = t.one_in(2) ? queries : t.between(1, 70);
  const int64_t key_heads = t.between(1, 2), heads = key_heads * t.between(1, 2);
  const int64_t depth = t.between(1, 40), value_depth = t.between(1, 40);
  const auto operand = [&](int64_t length, int64_t width) {
    const bool awkward = t.one_in(15);
    return HeadInput{t.floats({batch, length, width}, 3, awkward), 0, width, false};
  };
  const HeadInput query = operand(queries, heads * depth), key = operand(keys, key_heads * depth),
                  value = operand(keys, key_heads * value_depth);
  std::vector<uint8_t> real(batch * keys);
  for (uint8_t& flag : real) flag = !t.one_in(5);
  OptionalTensor bias, distances;
  if (t.one_in(3)) bias = t.floats({1, heads, queries, keys});
  if (t.one_in(3)) distances = t.floats({heads, 2 * std::max(queries, keys) + 1 + kLanes});
  AttentionOptions options{heads, key_heads, 0.2f, {}, {}, 0, kQuantized};
  if (t.one_in(3)) options.reach_ahead = t.between(0, 3);
  if (t.one_in(3)) options.reach_back = t.between(0, 20);
  const TensorId mask = t.given(DType::boolean, {batch, keys}, real);
  t.add(attention_step(query, key, value, mask, bias, distances, options,
                       t.result({batch, queries, heads * value_depth})));
}

// Several runs of keys, weights from flat to peaked, and the options that `attention` does not draw.
void long_attention(Trial& t) {
  const int64_t keys = t.one_in(6) ? t.between(250, 530) : t.between(1, 90), heads = t.between(1, 2);
  const int64_t queries = t.between(1, std::min<int64_t>(keys, 90));
  const int64_t depth = t.one_in(8) ? 70 : t.between(1, 20),
                value_depth = t.one_in(8) ? 70 : t.between(1, 20);
  const auto operand = [&](int64_t length, int64_t width) {
    std::vector<float> values = t.numbers(length * width, 3);
    // Codes that are all at their limits come nearest to overflowing.
    if (t.one_in(4))
      std::transform(values.begin(), values.end(), values.begin(),
                     [](float x) { return x < 0 ? -2.0f : 2.0f; });
    return HeadInput{t.given(DType::float32, {1, length, width}, values), 0, width, false};
  };
  const HeadInput query = operand(queries, heads * depth), key = operand(keys, heads * depth),
                  value = operand(keys, heads * value_depth);
  std::vector<uint8_t> real(keys);
  for (uint8_t& flag : real) flag = !t.one_in(9);
  AttentionOptions options{heads, heads, t.among({0.01f, 0.1f, 0.3f, 1.0f}), {}, {}, 0, !t.one_in(4)};
  options.query_start = t.between(0, keys - queries);
  options.coarse = t.one_in(2);
  options.soft_cap = t.among({0.0f, 0.0f, 0.0f, 7.0f});
  options.masks_queries = t.one_in(4);
  if (t.one_in(4)) options.reach_ahead = t.between(0, 40);
  if (t.one_in(4)) options.reach_back = t.between(0, 300);
  std::optional<RelativePositions> positions;
  if (t.one_in(4)) {
    std::vector<int64_t> rows(2 * (2 * keys + 1));
    for (int64_t& row : rows) row = t.between(0, 10);
    positions = RelativePositions{t.floats({11, heads * depth}), t.floats({11, heads * depth}),
                                  t.given(DType::int64, {2, 2 * keys + 1}, rows)};
  }
  const TensorId mask = t.given(DType::boolean, {1, keys}, real);
  t.add(attention_step(query, key, value, mask, {}, {}, options, t.result({1, queries, heads * value_depth}),
                       positions));
}

// Sequences that go through a KV cache in steps of any size, on pages in any order.
void cached_attention(Trial& t) {
  const int64_t key_heads = t.between(1, 3), heads = key_heads * t.between(1, 3), sequences = t.between(1, 2);
  const int64_t depth = t.between(1, 20), value_depth = t.one_in(8) ? 70 : t.between(1, 20);
  AttentionOptions options{heads, key_heads, 0.3f, {}, {}, 0, false};
  const bool is_causal = !t.one_in(4), has_bias = t.one_in(4);
  options.halves = t.one_in(2);
  options.soft_cap = t.among({0.0f, 0.0f, 5.0f});
  if (is_causal) options.reach_ahead = 0;
  if (is_causal && t.one_in(4)) options.reach_back = t.between(0, 40);
  constexpr int64_t kPagesEach = 17;
  OptionalTensor distances;
  if (is_causal && t.one_in(4)) distances = t.floats({heads, 2 * kPagesEach * kLanes + 1 + kLanes});
  std::vector<int64_t> pages(sequences * kPagesEach), stored(sequences);
  for (int64_t page = 0; page < sequences * kPagesEach; ++page) {
    pages[page] = page;
    std::swap(pages[page], pages[t.between(0, page)]);
  }
  const int64_t page_bytes =
      key_heads * cached_head_bytes(depth, value_depth, has_bias ? heads / key_heads : 0, options.halves);
  const TensorId memory = t.blank(DType::bytes, {sequences * kPagesEach, page_bytes}),
                 table = t.given(DType::int64, {sequences * kPagesEach}, pages);
  for (int step = 0; step < 3; ++step) {
    std::vector<int64_t> spans;
    int64_t queries = 0, keys = 0;
    for (int64_t sequence = 0; sequence < sequences; ++sequence) {
      const int64_t count = !step && t.one_in(8) ? 200 : t.between(1, t.among({1, 6, 30}));
      const int64_t added = is_causal ? count : step ? 0 : t.between(1, 220);
      spans.insert(spans.end(), {count, stored[sequence], added, sequence * kPagesEach});
      stored[sequence] += added, queries += count, keys += added;
    }
    const auto operand = [&](int64_t rows, int64_t width) {
      return HeadInput{t.floats({1, rows, width}), 0, width, false};
    };
    const HeadInput query = operand(queries, heads * depth), key = operand(keys, key_heads * depth),
                    value = operand(keys, key_heads * value_depth);
    const OptionalTensor bias = has_bias ? OptionalTensor(t.floats({heads, keys})) : std::nullopt;
    const CachePlace place{memory, t.given(DType::int64, {sequences, 4}, spans), table, 0};
    t.add(cached_attention_step(query, key, value, bias, distances, options, place,
                                t.result({1, queries, heads * value_depth})));
  }
}

void sampling(Trial& t) {
  const std::vector<float> scores = t.numbers(t.between(1, 3000), 9);
  const Sampling filters{t.among({0.3f, 1.0f, 4.0f}), t.among({0, 1, 50}), t.among({1.0, 0.9, 0.2}),
                         t.among({0.0, 0.1}), static_cast<uint64_t>(t.between(0, 1000))};
  const TensorId result = t.result({9});
  t.add({[=](Call& call) {
    const TokenScores own{scores.data(), static_cast<int64_t>(scores.size())};
    float* found = call.tensor(result).as<float>();
    for (int place = 0; place < 8; ++place)
      found[place] = static_cast<float>(draw_token(call.kernels(), own, filters, place));
    found[8] = log_sum_exp(call.kernels(), own);
  }});
}

Filters any_filters(Trial& t, bool quantized, int64_t channels, int64_t groups, int64_t taps) {
  Filters filters{{}, {}, t.numbers(channels, 5e-4f, 1e-3f), t.numbers(channels, 1)};
  const Trial::Shape shape = {taps, round_up(channels, kDepthwiseStep)};
  if (groups < channels) {
    for (int64_t group = 0, width = channels / groups; group < groups; ++group)
      filters.groups.push_back((quantized ? filter_weights : float_weights)(t, width, taps * width).first);
  } else if (quantized) {
    const std::vector<int8_t> codes = t.codes(shape[0] * shape[1]);
    filters.depthwise = t.given(DType::float32, shape, std::vector<int32_t>(codes.begin(), codes.end()));
  } else {
    filters.depthwise = t.floats(shape, 1);
  }
  return filters;
}

// Two convolutions that keep the image's size, the second with a shortcut, and a pool.
void convolutions(Trial& t) {
  const int64_t channels = 2 * t.among({1, 3, 8, 19, 32, 40});
  const Trial::Shape shape = {t.between(1, 2), t.between(1, 12), t.between(1, 12), channels};
  const bool quantized = !t.one_in(3), fixed = quantized && t.one_in(2), awkward = t.one_in(8);
  const auto image_codes = [&] {
    ImageCodes codes{t.blank(DType::bytes, shape), t.blank(DType::bytes, {shape[0], sizeof(RowScale)}), {}};
    if (fixed) codes.fixed = RowScale{0.03f, t.among({0, 100})};
    return codes;
  };
  const auto convolve = [&](Image input, ConvolutionEnd end) {
    const int64_t side = t.among({1, 3}), gap = t.between(1, 2), groups = t.among<int64_t>({1, 2, channels});
    const Window window{{side, side}, {1, 1}, {gap, gap}, {side / 2 * gap, side / 2 * gap}};
    t.add(convolution_step(input, window, any_filters(t, quantized, channels, groups, side * side), end));
  };
  const TensorId input = t.floats(shape, 3, awkward), middle = t.result(shape), last = t.result(shape);
  const ImageCodes first = image_codes(), second = image_codes();
  t.add(quantize_image_step(input, t.one_in(2), first));
  convolve(quantized ? Image(first) : Image(input),
           {any_activation(t), {}, 0, 6, middle, fixed ? std::optional(second) : std::nullopt});
  if (!fixed) t.add(quantize_image_step(middle, false, second));
  convolve(quantized ? Image(second) : Image(middle),
           {Activation::none, fixed ? Image(first) : Image(input), -INFINITY, INFINITY, last, {}});
  const bool largest = t.one_in(2);
  t.add(pool_step(last, {{2, 2}, {1, 1}, {1, 1}, {1, 0}}, largest, t.result(shape)));
}

// Codes like those after a ReLU, around the zero point, or anywhere, which decide how AVX2 multiplies them.
ImageCodes any_image(Trial& t, const Trial::Shape& shape, bool fixed) {
  const int32_t shared = t.among({0, 0, 128, 9, 255}), spread = t.among({12, 50, 110, 255});
  std::vector<RowScale> scales;
  std::vector<uint8_t> codes;
  for (int64_t sample = 0; sample < shape[0]; ++sample) {
    const int32_t zero_point = fixed ? shared : t.among({0, shared, 200});
    scales.push_back({fixed ? 0.03f : 0.01f * static_cast<float>(sample + 1), zero_point});
    for (int64_t left = shape[1] * shape[2] * shape[3]; left; --left) {
      const int64_t code = t.one_in(200) ? t.among({0, 255}) : zero_point + t.between(-spread, spread);
      codes.push_back(static_cast<uint8_t>(std::clamp<int64_t>(code, 0, 255)));
    }
  }
  const TensorId tensor = t.given(DType::bytes, shape, codes);
  return {tensor, t.given(DType::bytes, {shape[0], sizeof(RowScale)}, scales),
          fixed ? std::optional(scales[0]) : std::nullopt};
}

// One int8 convolution, of a shape that has a kernel of its own somewhere: 3x3, pointwise or depthwise.
void image_kernels(Trial& t) {
  const bool depthwise = t.one_in(3), tiled = !depthwise && t.one_in(2), fixed = !t.one_in(4);
  const int64_t channels = tiled ? t.among({32, 64}) : t.among({3, 16, 24, 70, 96});
  const int64_t columns = depthwise ? channels : t.among({5, 16, 24, 66});
  const int64_t side = tiled ? 3 : t.among({1, 1, 2, 3, 5}), stride = tiled ? 1 : t.between(1, 2),
                before = t.between(0, side / 2), after = t.between(0, side / 2);
  const int64_t samples = t.between(1, 2), height = side + t.between(0, 8),
                width = side + t.between(0, depthwise && t.one_in(4) ? 140
                                            : tiled                  ? 14
                                                                     : 6);
  const auto places = [&](int64_t size) { return (size + before + after - side) / stride + 1; };
  const Trial::Shape shape = {samples, places(height), places(width), columns};
  const ImageCodes input = any_image(t, {samples, height, width, channels}, fixed);
  const int64_t depth = side * side * channels;
  Filters filters = depthwise ? any_filters(t, true, channels, channels, side * side)
                              : Filters{{filter_weights(t, columns, depth).first},
                                        {},
                                        t.numbers(columns, 5e-4f, 1e-3f),
                                        t.numbers(columns, 1)};
  ConvolutionEnd end{Activation::none, {}, t.among({-INFINITY, 0.0f}), t.among({INFINITY, 6.0f}), {}, {}};
  if (fixed && t.one_in(2)) {
    if (t.one_in(2)) end.residual = any_image(t, shape, true);
    const RowScale scale{t.among({0.02f, 0.05f, 1e-9f}), t.among({0, 0, 131})};
    end.codes = {t.result(shape, DType::bytes), t.blank(DType::bytes, {samples, sizeof(RowScale)}), scale};
  } else {
    end.output = t.result(shape);
  }
  t.add(convolution_step(input, {{side, side}, {stride, stride}, {1, 1}, {before, before}}, filters, end));
}

// A wide pointwise convolution whose codes are mostly zero, which AVX2 skips.
void mostly_zeros(Trial& t) {
  const int64_t rows = t.between(1, t.among({5, 70})), channels = t.between(128, 280),
                columns = t.between(128, 150);
  const int64_t rarity = t.among({4, 12}), most = t.among({15, 70, 255});
  std::vector<uint8_t> codes(rows * channels);
  for (uint8_t& code : codes) code = static_cast<uint8_t>(t.one_in(rarity) ? t.between(1, most) : 0);
  std::fill_n(codes.end() - 40, 40, 255);
  const RowScale scale{0.03f, 0};
  const ImageCodes input{t.given(DType::bytes, {1, rows, channels}, codes),
                         t.given(DType::bytes, {1, sizeof(RowScale)}, std::vector{scale}), scale};
  const auto [weights, scales] = filter_weights(t, columns, channels);
  const Filters filters{{weights}, {}, scales, t.numbers(columns, 1)};
  t.add(convolution_step(input, {{1}, {1}, {1}, {0}}, filters,
                         {Activation::none, {}, -INFINITY, INFINITY, t.result({1, rows, columns}), {}}));
}

void recurrence(Trial& t) {
  const Cell cell = t.among({Cell::lstm, Cell::gru, Cell::tanh, Cell::relu});
  const bool is_lstm = cell == Cell::lstm, reverse = t.one_in(2);
  const int64_t batch = t.between(1, 9), steps = t.between(1, 5), width = t.between(1, 30);
  const int64_t columns = width * (is_lstm ? 4 : cell == Cell::gru ? 3 : 1);
  const TensorId gates = t.floats({batch, steps, columns}), start = t.floats({batch, width * (1 + is_lstm)});
  const std::vector<float> bias = t.numbers(columns, 1);
  const TensorId output = t.result({batch, steps + is_lstm, width});
  t.add(recurrent_step(cell, reverse, gates, float_weights(t, columns, width).first, bias, start, output));
}

void functions(Trial& t) {
  const Trial::Shape shape = {t.between(1, 5), t.between(1, 70)};
  const float reach = t.among({1e-3f, 1.0f, 8.0f, 200.0f, 1e20f});
  const TensorId x = t.floats(shape, reach, true), y = t.floats(shape, 3, true);
  for (const char* name : {"relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "erf", "exp", "hardswish",
                           "sqrt", "floor", "round", "log", "sin", "cos", "neg", "abs"})
    t.add(*elementwise_step(name, DType::float32, {x}, t.result(shape)));
  for (const char* name : {"add", "sub", "mul", "div", "pow", "minimum", "maximum"})
    t.add(*elementwise_step(name, DType::float32, {x, y}, t.result(shape)));
  t.add(softmax_step(x, t.result(shape)));
  t.add(round_step({10, 0x1p-14f, 65504, false}, x, t.result(shape)));
  t.add(round_step({3, 0x1p-6f, 448, true}, x, t.result(shape)));
  t.add(round_to_codes_step({0.05f, 100}, x, t.result(shape)));
  t.add(convert_step(x, t.result(shape, DType::int64)));
  t.add(argsort_step(x, true, t.result(shape, DType::int64)));
  t.add(cumsum_step(x, 1, t.result(shape)));
  for (const Reduction reduction : {Reduction::sum, Reduction::max, Reduction::min})
    t.add(reduce_step(reduction, x, 1, t.result({shape[0]})));
  const TensorId right = t.floats({shape[1], 21});
  t.add(matmul_step(y, right, t.result({shape[0], 21})));
}

// Each alone, and in a product's epilogue.
void coarse_functions(Trial& t) {
  const int64_t rows = t.between(1, 9), depth = t.between(1, 70), width = t.between(1, 140);
  const float reach = t.among({1e-3f, 1.0f, 4.0f, 16.0f, 1e20f});
  const TensorId x = t.floats({rows, depth}, reach, t.one_in(2));
  const auto [weights, scales] = float_weights(t, width, depth);
  for (const Activation activation :
       {Activation::coarse_gelu, Activation::coarse_gelu_tanh, Activation::coarse_silu}) {
    const char* name = kActivationNames[static_cast<int>(activation)];
    t.add(*elementwise_step(name, DType::float32, {x}, t.result({rows, depth})));
    t.add(linear_step(x, weights, scales, t.numbers(width, 1), activation, {}, t.result({rows, width})));
  }
}

void lookups(Trial& t) {
  const int bits = t.among({4, 8});
  const int64_t width = t.between(1, 90), stride = divide_up(width * bits, 8);
  const TensorId table = t.given(DType::bytes, {3, stride}, t.codes(3 * stride));
  const TableCodes codes{bits, 32, t.floats({3, divide_up(width, 32)})};
  const TensorId gain = t.floats({width}), ids = t.given(DType::int64, {4}, std::vector<int64_t>{2, 0, 1, 2});
  t.add(lookup_step(table, codes, gain, ids, t.result({4, width})));
}

void hadamard_transforms(Trial& t) {
  const int64_t rows = t.between(1, 9), depth = kHadamardRun * t.between(1, 5), width = t.between(1, 40);
  Quantization quantization = any_quantization(t, rows, depth, false);
  quantization.offset = t.floats({depth}, 1), quantization.multiplier = t.floats({depth}, 2);
  quantization.hadamard = true;
  t.add(row_step(t.floats({rows, depth}, 3, t.one_in(4)), {}, quantization));
  const auto [weights, scales] = int8_weights(t, width, depth);
  t.add(linear_step(quantization.codes, weights, scales, t.numbers(width, 1), Activation::none, {},
                    t.result({rows, width})));
  const TensorId ids = t.given(DType::int64, {3}, std::vector<int64_t>{1, 0, 1});
  const TensorId table = t.floats({2, depth}), gain = t.floats({depth});  // drawn in a fixed order
  t.add(lookup_step(table, {}, gain, ids, t.result({3, depth}), true));
}

void scatters(Trial& t) {
  const int64_t rows = t.between(1, 3), length = t.between(1, 4), picks = t.between(1, 9);
  const int64_t width = t.between(1, 200);
  std::vector<int64_t> places(rows * picks * width);
  for (int64_t& place : places) place = t.between(0, length - 1);
  const TensorId index = t.given(DType::int64, {rows, picks, width}, places);
  const TensorId x = t.floats({rows, length, width}, 3, true),
                 updates = t.floats({rows, picks, width}, 3, true);
  for (const char* reduction : {"replace", "sum", "prod", "max", "min"})
    t.add(scatter_step(x, index, updates, 1, reduction, t.result({rows, length, width})));
}

struct Family {
  const char* name;
  void (*build)(Trial&);
  uint64_t hash;
};

const Family kFamilies[] = {
    {"float layers", layers<float_weights>, 0x947BCED0D038AC10},
    {"int8 layers", layers<int8_weights>, 0x492F87A176883080},
    {"sparse layers", layers<sparse_weights>, 0xC92BF7C198C77E5F},
    {"int4 layers", layers<int4_weights>, 0x59DBC728F577296F},
    {"int4 layers with short scales", layers<short_int4_weights>, 0x12B8B78627905328},
    {"layers with zero points", layers<zero_point_weights>, 0xF3CA3F675FA1CCBF},
    {"layers that round their rows", layers<rounding_weights>, 0xB6E9D78475B4296E},
    {"int6 layers", layers<int6_weights>, 0x3928FB6BAC183604},
    {"heads and gates", heads_and_gates, 0x7AA6A6DA5C8FBFB7},
    {"pooled layers", pooled_layers, 0x6E7FDA17936E3F62},
    {"float attention", attention<false>, 0xB8CDB7EC34BC8203},
    {"int8 attention", attention<true>, 0x90E16CD65BE482F3},
    {"long attention", long_attention, 0x51591681517541CD},
    {"cached attention", cached_attention, 0x5D4790C6E9271DD4},
    {"sampling", sampling, 0xD58455C326551325},
    {"convolutions", convolutions, 0x48D30EC68E587208},
    {"image kernels", image_kernels, 0x66817FC00FAE6415},
    {"mostly zeros", mostly_zeros, 0x3048C8562562EA0E},
    {"recurrence", recurrence, 0x454D030D3E358D12},
    {"functions", functions, 0x50FFCAFB344FD2F5},
    {"coarse functions", coarse_functions, 0xEC5ABE87617A4A01},
    {"lookups", lookups, 0x8F82E0E7FE424426},
    {"Hadamard transforms", hadamard_transforms, 0x60E2362C9B257372},
    {"scatters", scatters, 0xCF18A62B3EE329C6},
};

bool gives_the_pinned_bits(const Kernels& kernels) {
  constexpr int kCases = 120;
  bool all_equal = true;
  for (const Family& family : kFamilies) {
    uint64_t hash = 0;
    for (int seed = 0; seed < kCases; ++seed) {
      Trial trial(kernels, seed);
      family.build(trial);
      trial.run(1 + seed % 3, hash);
    }
    if (hash != family.hash)
      std::printf("%s, %s: the hash is 0x%016" PRIX64 "\n", kernels.name, family.name, hash);
    all_equal &= hash == family.hash;
  }
  return all_equal;
}

}  // namespace
}  // namespace octavo

int main(int count, char** arguments) try {
  using namespace octavo;
  std::vector<InstructionSet> sets = instruction_sets();
  if (count > 1) sets = {{&kernels_named(arguments[1]), true}};
  int failures = 0;
  for (const auto& [kernels, usable] : sets) {
    const bool failed = usable && !gives_the_pinned_bits(*kernels);
    std::printf("%s: %s\n", kernels->name, !usable ? "not on this CPU" : failed ? "DIFFERS" : "same bits");
    failures += failed;
  }
  return failures;
} catch (const octavo::RunError& error) {
  std::printf("%s\n", error.what());
  return 1;
}
