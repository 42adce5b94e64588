// Every kind of step. A step checks its tensors' sizes, splits its work among the team, and calls kernels.
#pragma once

#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "engine/program.h"
#include "engine/weights.h"

namespace octavo {

// A tensor's floats, which must number `size`. Null for no tensor.
float* floats_of_size(const Call& call, OptionalTensor id, int64_t size);

// Makes quantized rows. Without a `fixed` scale, each row finds its own.
struct Quantization {
  OptionalTensor offset, multiplier;
  std::optional<RowScale> fixed;
  TensorId codes;
  bool symmetric = false, hadamard = false;

  // For the kernels, which must not outlive this.
  Quantizing bind(const Call& call, int64_t rows, int64_t width) const;
};

// Layer norm, or without `centre`, RMS norm.
struct Norm {
  TensorId gain, shift;
  float epsilon;
  bool centre;
  OptionalTensor output;

  // All but the rows to read and write.
  RowWork bind(const Call& call, int64_t width) const;
};

// products.cpp

// As `Rotation`, with a row of each table for each row of the product.
struct Rotary {
  int64_t pairs;
  bool interleaved;
  TensorId cosines, sines;
};
// What ends a product for attention: in a run of its columns, each head is normalized and then rotated.
struct HeadWork {
  int64_t first_column, heads, depth;
  std::optional<Norm> norm;
  std::optional<Rotary> rotary;
};

// output = activation(input * weights + bias) + residual. For integer weights the input is quantized rows. If
// their scale is fixed and there is no residual, the output may be quantized rows with a fixed scale too.
Step linear_step(TensorId input, PackedWeights weights, std::vector<float> column_scale,
                 std::vector<float> bias, Activation activation, OptionalTensor residual,
                 std::variant<TensorId, Quantization> output, std::vector<HeadWork> heads = {});
// [..., m, k] times [..., k, n] in float, with the same leading axes.
Step matmul_step(TensorId left, TensorId right, TensorId output);

// pooled_products.cpp

// For each sequence of a [batch, length] mask, the maximum of input * weights + bias over its real tokens.
// With `summed_logarithms`, it is the sum after a ReLU and so many rounds of log(1 + x). `packed` describes
// the input.
Step pooled_linear_step(TensorId input, PackedWeights weights, std::vector<float> column_scale,
                        std::vector<float> bias, TensorId mask, bool packed, int summed_logarithms,
                        TensorId output);

struct TokenVectors {
  const float* data;
  int64_t count;
};
// scores[query, document] is the sum, over the query's tokens, of each one's highest dot product with one of
// the document's. The queries' tokens lie together, and `ends` parts them. It is no step, since it has no
// graph.
void max_sim(const Kernels& kernels, Team& team, const TokenVectors& queries,
             const std::vector<int64_t>& ends, const std::vector<TokenVectors>& documents, int64_t depth,
             float* scores);

// rows.cpp

Step row_step(TensorId input, std::optional<Norm> norm, std::optional<Quantization> quantization);
// activation(gate) * up, for two runs of the input's features.
struct Gate {
  Activation activation;
  int64_t first_gate, first_up, width;
  OptionalTensor output;
};
Step gate_step(TensorId input, Gate gate, std::optional<Quantization> quantization);
// For each of so many equal parts of a tensor, until the call's next step.
const std::vector<Extremes>& find_extremes(Call& call, const Tensor& input, int64_t parts);
RowScale scale_that_holds(Extremes extremes, int highest_code = 255);

// Quantizes rows with the one asymmetric scale that holds them all.
Step quantize_together_step(TensorId input, TensorId codes, int highest_code = 255);
Step softmax_step(TensorId input, TensorId output);
// A table of signed codes of 8 or 4 bits, with a scale for each `block` of a row.
struct TableCodes {
  int bits;
  int64_t block;
  TensorId scales;
};
// `gain` multiplies each feature, after any Hadamard transform.
Step lookup_step(TensorId table, std::optional<TableCodes> codes, OptionalTensor gain, TensorId ids,
                 TensorId output, bool hadamard = false);

// convolution.cpp and images.cpp. An image is [batch, ..., channels].

struct Window {
  std::vector<int64_t> kernel, stride, dilation, before;  // the padding after follows from the result's size
};

// An image as a byte for each value, with a RowScale for each sample. A NaN spoils its sample's scale.
struct ImageCodes {
  TensorId codes, scales;
  std::optional<RowScale> fixed;

  RowScale* scales_for(const Call& call, int64_t samples) const;
};

using Image = std::variant<TensorId, ImageCodes>;

// One matrix [columns, taps * channels] for each group, or else a depthwise one as `Kernels` describes it.
struct Filters {
  std::vector<PackedWeights> groups;
  OptionalTensor depthwise;
  std::vector<float> column_scale, bias;
};

// Each result is clamp(activation(sum) + residual), written as floats, as codes with a fixed scale, or as
// both. Codes need the input, and any residual, to be codes with fixed scales too.
struct ConvolutionEnd {
  Activation activation;
  std::optional<Image> residual;
  float lowest, highest;
  OptionalTensor output;
  std::optional<ImageCodes> codes;
};

Step convolution_step(Image input, Window window, Filters filters, ConvolutionEnd end);

// With `planar`, the input is [batch, channels, ...].
Step quantize_image_step(TensorId input, bool planar, ImageCodes output);

// The largest or the sum of each window, without its padding. Codes can only give their largest.
Step pool_step(Image input, Window window, bool largest, Image output);

// recurrent.cpp

enum class Cell { lstm, gru, tanh, relu };

// graph/ops/recurrent.py describes the operands.
Step recurrent_step(Cell cell, bool reverse, TensorId gates, PackedWeights weights, std::vector<float> bias,
                    TensorId start, TensorId output);

// attention.cpp

// Features [first, first + width) of a [batch, length, features] tensor, or of a packed one.
struct HeadInput {
  TensorId tensor;
  int64_t first, width;
  bool packed;
};
struct AttentionOptions {
  int64_t heads, key_heads;
  float scale;
  std::optional<int64_t> reach_back, reach_ahead;
  int64_t query_start;  // the column of the first query, when they are not packed
  bool quantized;
  bool coarse = false;
  float soft_cap = 0;
  // A query whose own column the key mask hides gets the mean of all the values, masked or not.
  bool masks_queries = false;
  bool halves = false;  // float attention rounds its keys and values to float16
};
void check_heads(const HeadInput& queries, const HeadInput& keys, const HeadInput& values,
                 const AttentionOptions& options);
// A bias by query column minus key column, for sequences of at most `length`. `table` is
// [heads or 1, 2 * radius + 1 + 16], with 16 entries of padding at the end.
struct DistanceBias {
  const float* centre = nullptr;
  int64_t stride = 0;

  DistanceBias() = default;
  DistanceBias(const Tensor& table, int64_t heads, int64_t length);
  const float* of_head(int64_t head) const { return centre ? centre + head * stride : nullptr; }
};
// `keys` and `queries` are [rows, heads * depth]. `rows` is int64 [2, 2 * radius + 1]: the row of the one and
// then of the other, by query column minus key column.
struct RelativePositions {
  OptionalTensor keys, queries;
  TensorId rows;
};
// `key_mask` is [batch, keys]; `bias` broadcasts to [batch, heads, queries, keys].
Step attention_step(HeadInput queries, HeadInput keys, HeadInput values, OptionalTensor key_mask,
                    OptionalTensor bias, OptionalTensor distance_bias, AttentionOptions options,
                    TensorId output, std::optional<RelativePositions> positions = {});

// cached_attention.cpp

// Where a layer keeps its keys and values: from `offset` in each page of `memory`, which is [pages, bytes]
// and outlives the call. `spans` has a row for each sequence, in the order of their rows: how many queries it
// has, how many keys it has stored, how many it adds, and where its list starts in `pages`. A page that a
// sequence adds to must be in no other list.
struct CachePlace {
  TensorId memory, spans, pages;
  int64_t offset;
};
// What one key head takes of a page.
int64_t cached_head_bytes(int64_t depth, int64_t value_depth, int64_t biased_heads, bool halves);
// Causal attention, or attention to all of another sequence. `key_bias` is [heads, new keys], and is kept
// too.
Step cached_attention_step(HeadInput queries, HeadInput keys, HeadInput values, OptionalTensor key_bias,
                           OptionalTensor distance_bias, AttentionOptions options, CachePlace place,
                           TensorId output);

// tokens.cpp

// Sets the call's token layout: the tokens of `mask`, and those in the `pinned` (first, count) columns.
// With `pins_sequences`, a sequence that masks any of those keeps all of its tokens.
Step layout_step(TensorId mask, std::vector<std::pair<SizeId, SizeId>> pinned, bool pins_sequences);
// From [batch or 1, length or 1, ...] to [1, tokens, ...].
Step pack_step(TensorId input, TensorId output);
// From [1, tokens, ...] to the columns from `first` of [batch, columns, ...], with zeros for skipped tokens.
Step unpack_step(TensorId input, SizeId first, TensorId output);

// movement.cpp

// Elements offset + sum(index * strides) of a tensor.
struct Strided {
  TensorId tensor;
  SizeId offset;
  std::vector<SizeId> strides;
};
Step copy_step(std::vector<SizeId> shape, Strided from, Strided to);
// Indexes consecutive axes from `axis` with index tensors of one shape. Negative indices count from the end.
Step gather_step(TensorId input, std::vector<TensorId> indices, int axis, TensorId output);
// A copy of the input, into which each update is combined at its index along `axis`, in the updates' order.
// The reduction is "replace", "sum", "prod", "max" or "min".
Step scatter_step(TensorId input, TensorId index, TensorId updates, int axis, const std::string& reduction,
                  TensorId output);
// start, start + step, ...
Step range_step(SizeId start, int64_t step, TensorId output);
// Fails with `otherwise` if the size is negative.
Step require_step(SizeId size, std::string otherwise);
// Fails unless every element is in [lowest, end).
Step bounds_step(TensorId input, int64_t lowest, int64_t end);

// elementwise.cpp

// Nothing if there is no kernel for this function and operand type.
std::optional<Step> elementwise_step(const std::string& function, DType dtype, std::vector<TensorId> inputs,
                                     TensorId output);
// A round trip through 8-bit codes with a fixed scale.
Step round_to_codes_step(RowScale codes, TensorId input, TensorId output);
Step round_step(FloatGrid grid, TensorId input, TensorId output);
Step convert_step(TensorId input, TensorId output);

// reductions.cpp

enum class Reduction { sum, max, min };
Step reduce_step(Reduction reduction, TensorId input, int axis, TensorId output);
Step cumsum_step(TensorId input, int axis, TensorId output);
// The stable order of each vector along the last axis, in which NaN is largest.
Step argsort_step(TensorId input, bool descending, TensorId output);

}  // namespace octavo
