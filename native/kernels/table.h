// An instruction set's table of kernels. It comes after common.h and that set's own int8 product and `Runs`.
#pragma once

// Convolutions' weights are like any others, unless the instruction set has a better way for them.
#ifndef OCTAVO_OWN_FILTER_FORMAT
constexpr WeightFormat kFilterFormat = {"int8 filters",        8,           0, kMaxInt8Depth,
                                        pack_bytes<pack_int8>, kInt8Product};
#endif
#ifndef OCTAVO_STACKED_DEPTHWISE
constexpr ImageKernel kStackedDepthwise = {};
#endif

// runtime/lowering/weight_formats.py says which number formats each one serves.
constexpr WeightFormat kWeightFormats[] = {
    {"float", 32, 0, INT64_MAX, pack_float, kFloatProduct},
    {"int8", 8, 0, kMaxInt8Depth, pack_bytes<pack_int8>, kInt8Product},
    kFilterFormat,
    {"sparse int8", 8, 0, kMaxInt8Depth, pack_bytes<pack_sparse>, kSparseProduct},
    {"int6", 8, 0, kMaxInt8Depth, pack_int6, kInt6Product},
    runs_format<Runs, 4, false>("int4"),
    runs_format<Runs, 8, false>("int8 runs"),
    runs_format<Runs, 4, true>("int4 from floats"),
    runs_format<Runs, 8, true>("int8 from floats"),
};

constexpr Kernels kernel_table(const char* name) {
  return {name,
          kWeightFormats,
          sizeof kWeightFormats / sizeof(WeightFormat),
          most_sparse_blocks,
          pack_strided,
          kFloatProduct,
          kDepthwise<uint8_t>,
          kDepthwise<float>,
          kStackedDepthwise,
          kSlidingDepthwise,
          Attention<Int8Attention<AttentionProducts<kPairsSaturate>>>::kKernel,
          Attention<FloatAttention>::kKernel,
          kCachedAttention,
          rows,
          rotate,
          hadamard,
          quantize,
          extremes,
          softmax,
          activate,
          dequantize,
          round_floats,
          spin_at_limit};
}
