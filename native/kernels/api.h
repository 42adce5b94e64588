// The boundary between steps, which are built for any CPU, and kernels, which are built once for each
// instruction set. Only plain data crosses it: an inline function used on both sides could be linked from the
// AVX-512 unit into code for an older CPU. For the same reason, kernels call no standard-library templates.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/buffer.h"

namespace octavo {

constexpr int64_t kLanes = 16;

static constexpr int64_t divide_up(int64_t value, int64_t step) { return (value + step - 1) / step; }
static constexpr int64_t round_up(int64_t value, int64_t step) { return divide_up(value, step) * step; }

enum class Activation {
  none,
  relu,
  gelu,
  gelu_tanh,
  silu,
  sigmoid,
  tanh,
  erf,
  exp,
  hardswish,
  coarse_gelu,
  coarse_gelu_tanh,
  coarse_silu
};
// Their names as elementwise functions of the graph, in the same order.
constexpr const char* kActivationNames[] = {
    "none", "relu",      "gelu",        "gelu_tanh",        "silu",       "sigmoid", "tanh", "erf",
    "exp",  "hardswish", "coarse_gelu", "coarse_gelu_tanh", "coarse_silu"};

// A quantized row is its uint8 codes, filled up to whole vectors with the zero point, and then this.
struct RowScale {
  float scale;
  int32_t zero_point;
};
static constexpr int64_t row_scale_offset(int64_t depth) { return round_up(depth, kLanes); }
static constexpr int64_t quantized_row_bytes(int64_t depth) {
  return round_up(row_scale_offset(depth) + sizeof(RowScale), 64);
}

// The longest product of uint8 and int8 codes whose sum is sure to fit 32 bits.
constexpr int64_t kMaxInt8Depth = 65536;

// A block of a sparse matrix is this many columns at one step of depth.
constexpr int kBlockColumns = 4;

// No instruction set has wider panels.
constexpr int64_t kDepthwiseStep = 64;

// Steps of depth in which weights in groups share a scale.
constexpr int64_t kScaleRun = 32;

// Features that one Hadamard transform mixes.
constexpr int64_t kHadamardRun = 64;

// How floats become quantized rows.
struct Quantizing {
  const float *offset, *multiplier;  // smoothing; both or neither
  const RowScale* fixed;             // null if each row finds its own
  uint8_t* codes;                    // null if no codes are wanted
  bool symmetric;                    // how a row finds its own
  bool hadamard;                     // after smoothing, where a row finds its own
};

// Work that needs a whole row: a gate or a norm, and then quantization. Each may be left out.
struct RowWork {
  int64_t width, input_stride, output_stride;  // the gate's rows are as far apart as the input's
  const float* input;
  const float* gate;  // the input is multiplied by its activation
  Activation activation;
  bool normalize, centre;  // a norm that does not centre is RMS norm
  float epsilon;
  const float *gain, *shift;
  float* output;  // may be null when only the codes are wanted
  Quantizing quantizing;
};

// Rotary positions. The first 2 * `pairs` features of each head are pairs (a, b), which become
// (a * cosine - b * sine, b * cosine + a * sine). Each product is rounded by itself.
struct Rotation {
  int64_t heads, depth, pairs;
  bool interleaved;  // b follows its a, and otherwise all the b's follow all the a's
  int64_t entries;   // in a row of each table: one for each pair, or one for each of their features
  const float *cosines, *sines;
};

// What a convolution adds to the epilogue. Its codes are a byte for each channel, with their scales
// elsewhere.
struct PixelWork {
  int64_t channels;  // of the whole result, of which a product may be one group; 0 for other products
  const uint8_t* residual_codes;
  RowScale residual_scale;
  float lowest, highest;  // bounds, after the residual
  uint8_t* codes;         // beside the output, or in its place
  RowScale scale;
  // Only codes are wanted, with no activation. No value can be far out of their range, and clipping to a byte
  // does all that the bounds would.
  bool only_rounds;
};

// What happens to a product's sums, in this order.
struct Epilogue {
  const float* column_scale;  // not for float weights; like the bias, padded to whole panels
  const float* bias;
  Activation activation;
  const float* residual;
  float* output;
  // In place of the residual and the output, codes with a fixed scale. The input's scale must be fixed too.
  Quantizing quantizing;
  PixelWork pixels;
  bool is_tile = false;  // whether `output` holds just the one panel's columns, with no residual
};

// Floats, or codes with a RowScale for each row. Strides are in bytes.
struct Rows {
  const std::byte* data;
  int64_t stride;
  const std::byte* scales;
  int64_t scale_stride;
};

static inline Rows float_rows(const float* data, int64_t width) {
  return {reinterpret_cast<const std::byte*>(data), width * static_cast<int64_t>(sizeof(float)), nullptr, 0};
}

// A block of rows times packed weights. A panel is a run of output columns whose weights are packed together.
struct Product {
  Rows rows;
  int64_t row_count, depth, columns;
  const std::byte* weights;
  Epilogue epilogue;
  std::byte* scratch;
};

struct ProductKernel {
  int64_t panel_width;
  int64_t tile_rows;   // blocks should be multiples of this
  int64_t block_rows;  // and at most this
  size_t (*scratch_bytes)(int64_t depth);
  // Fills the scratch from a block of rows, for any number of panels. Null if the kernel reads rows in place.
  void (*prepare)(const Product&);
  void (*multiply)(const Product&, int64_t panel);
  // Of the prepared rows, for a kernel that skips zeros. Only `bench` asks.
  int64_t (*count_skipped_codes)(const Product&) = nullptr;
  int64_t code_step = kLanes;  // a row of codes is read up to a multiple of this
};

// How a window slides along one axis of an image.
struct Slide {
  int64_t input, output, kernel, stride, dilation, before;
};

// A whole convolution of the codes of flat images, [samples, down, across, channels], with one group or
// depthwise.
struct ImageProduct {
  const uint8_t* codes;
  const RowScale* scales;
  int64_t scale_step;  // 0 if the samples share a scale, or else 1
  int64_t samples, channels, columns;
  Slide down, across;
  const std::byte* weights;
  Epilogue epilogue;
  std::byte* scratch;
};

// A task is one part of the channels of one block of pixels.
struct ImagePlan {
  int64_t blocks, parts;
  size_t scratch_bytes;
  int64_t saved_multiply_adds = 0;  // against one for each weight and pixel of the result
};

// A kernel that shares work between neighbouring windows, and so reads images and not rows.
struct ImageKernel {
  ImagePlan (*plan)(const ImageProduct&, int threads);  // no blocks if rows must or should be multiplied
  void (*prepare)(const ImageProduct&, const ImagePlan&, int64_t block);  // as for products
  void (*convolve)(const ImageProduct&, const ImagePlan&, int64_t block, int64_t part);
};

// A weight matrix before packing. Each column's values start on a byte, and narrower ones fill it from its
// low end.
struct Matrix {
  const void* values;   // [columns, depth]
  const float* scales;  // [columns, runs], for a format that has runs
  int64_t columns, depth;
  const float* zero_points = nullptr;  // like the scales, if there are any
};

// A way to hold weights, with the GEMM that reads them. kernels/table.h lists them.
struct WeightFormat {
  const char* name;
  int bits;     // of a value in a Matrix. 32 is float
  int64_t run;  // steps of depth that share a scale inside the product; 0 if the epilogue scales each column
  int64_t most_depth;
  size_t (*pack)(const Matrix&, Buffer& packed);  // returns the size in `packed`
  ProductKernel product;
  ImageKernel images = {};   // where there is a faster way for some convolutions
  bool rounds_rows = false;  // whether it quantizes rows of floats itself
};

// A float format with fewer bits. Past `highest`, a value saturates or else becomes infinite.
struct FloatGrid {
  int mantissa_bits;
  float least_normal, highest;
  bool saturates;
};

// One head's part of a table of relative positions.
struct PositionTable {
  const float* rows;      // null if there is none
  const int64_t* row_at;  // row_at[query column - key column]
};

// One head of one sequence. Only unmasked keys are listed; a column is a token's place before packing.
struct Head {
  const float *queries, *keys, *values;
  float* output;
  int64_t query_stride, key_stride, value_stride, output_stride;
  int64_t depth, value_depth;
  const int32_t *query_columns, *key_rows, *key_columns;
  int64_t key_count;
  float scale;
  float soft_cap;                   // if not zero, scaled products become tanh(product / soft_cap) * soft_cap
  bool coarse;                      // for the int8 kernel
  bool halves;                      // for the float kernel: keys and values are rounded to float16
  int64_t reach_back, reach_ahead;  // a query sees keys at most this many columns before and after it
  const float* bias;  // bias[(query column - query_start) * bias_query_stride + key column * bias_key_stride]
  int64_t query_start;
  int64_t bias_query_stride, bias_key_stride;
  const float* distance_bias;  // distance_bias[query column - key column]
  PositionTable position_keys, position_queries;
  int64_t position_stride;
  int64_t least_distance, most_distance;  // that any key is behind any query
  std::byte* prepared;                    // for all the queries, on any thread, that have these keys
  std::byte* scratch;
};
constexpr int64_t kUnlimitedReach = int64_t{1} << 40;

// One call of a kernel attends for up to this many blocks of 16 queries.
constexpr int64_t kMostQueryBlocks = 4;

struct AttentionKernel {
  // These never shrink as a head's keys or distances grow in number.
  size_t (*prepared_bytes)(const Head&);
  size_t (*scratch_bytes)(const Head&);
  void (*prepare_keys)(const Head&);
  void (*prepare_values)(const Head&);
  void (*attend)(const Head&, int64_t first_query, int64_t query_count);
};

// One key head of one sequence in a KV cache. A page holds 16 tokens, in float32 or float16: keys as
// [depth][token], and values as [16 features][token][feature]. On the next cache line, any biases of the keys
// follow in float32, as [query head][token].
struct CachedHead {
  std::byte* memory;  // this head's part of page 0
  int64_t page_bytes;
  const int64_t* pages;
  int64_t key_count, depth, value_depth, biased_heads;
  bool halves;
  float scale, soft_cap;
};

// The rows to append to a head. The first becomes its key number `first_key`.
struct NewTokens {
  const float *keys, *values, *biases;  // the last are [query head, row]
  int64_t key_stride, value_stride, bias_stride, first_key;
};

struct CachedQuery {
  const float* features;
  float* output;
  float* scores;               // by key, in whole pages
  const float* distance_bias;  // distance_bias[-key]
  int64_t biased_head;
  int64_t first_key, end_key;  // those that it sees
};
constexpr int kCachedTileRows = 4;

// A tile is up to kCachedTileRows queries, whose first and last keys never fall from one to the next, and
// whose rows of scores are evenly spaced.
struct CachedAttentionKernel {
  void (*append)(const CachedHead&, const NewTokens&, int64_t first_key, int64_t end_key);
  // In place of the float kernel's `prepare_keys` and `prepare_values`.
  void (*prepare)(const CachedHead&, const Head&);
  void (*score)(const CachedHead&, const CachedQuery* tile, int64_t count, int64_t first_page,
                int64_t end_page);
  // Needs the scores of every page that the tile reaches. `weights` is room for a tile's, and may be theirs.
  void (*weigh)(const CachedHead&, const CachedQuery* tile, int64_t count, int64_t first_feature,
                int64_t end_feature, float* weights);
};

// The bits of the largest magnitudes below and above zero.
struct Extremes {
  uint32_t below, above;
};

struct Kernels {
  const char* name;

  const WeightFormat* weight_formats;
  int weight_format_count;
  // The sparse product is the faster for a matrix with fewer non-zero blocks than this.
  int64_t (*most_sparse_blocks)(int64_t columns, int64_t depth);
  // For a product of two activations: packs one of them into round_up(columns, panel_width) * depth floats.
  void (*pack_strided)(const float* values, int64_t columns, int64_t depth, int64_t column_stride,
                       int64_t depth_stride, float* packed);
  ProductKernel float_product;
  // A row of these is a pointer to each tap's pixel, or null for padding. The weights are [taps, columns], as
  // int32 or float, with the columns filled up to kDepthwiseStep.
  ProductKernel int8_depthwise, float_depthwise;
  ImageKernel stacked_depthwise, sliding_depthwise;  // on the same int8 weights, and tried in this order
  AttentionKernel int8_attention, float_attention;
  CachedAttentionKernel cached_attention;

  void (*rows)(const RowWork&, int64_t begin, int64_t end, float* scratch_row);
  void (*rotate)(const Rotation&, float* rows, int64_t row_count, int64_t stride);
  void (*hadamard)(float* row, int64_t width);
  // False if a value was NaN.
  bool (*quantize)(const float* input, RowScale scale, uint8_t* codes, int64_t count);
  Extremes (*extremes)(const float* input, int64_t count);
  void (*softmax)(const float* input, float* output, int64_t width);
  void (*activate)(Activation, const float* input, float* output, int64_t count);
  void (*dequantize)(const int8_t* codes, float scale, float* output, int64_t count);
  void (*round_floats)(const FloatGrid&, const float* input, float* output, int64_t count);

  // Runs the instruction that limits int8 products `rounds` times over, and returns the multiply-adds done.
  int64_t (*spin_at_limit)(int64_t rounds);
};

}  // namespace octavo
