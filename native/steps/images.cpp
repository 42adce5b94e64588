// The steps around convolutions: quantizing an image, and pooling.

#include <cmath>
#include <cstring>

#include "steps/window.h"

namespace octavo {
namespace {

constexpr size_t kPoolBytes = 64;

// Keeps so many bytes of channels in registers across a window.
template <class T, class Combine>
void pool_stretch(Geometry::Stretch stretch, int64_t count, int64_t channels, const T* image, T* to, T start,
                  Combine combine) {
  constexpr int64_t kWidth = kPoolBytes / sizeof(T);
  for (int64_t window = 0; window < count; ++window) {
    for (int64_t first = 0; first < channels; first += kWidth, to += kWidth) {
      T held[kWidth];
      std::fill_n(held, kWidth, start);
      for (int64_t line = 0; line < stretch.lines; ++line) {
        const T* from =
            image +
            (stretch.first + window * stretch.between_windows + line * stretch.between_lines) * channels +
            first;
        for (int64_t tap = 0; tap < stretch.line_length; ++tap, from += channels) {
          for (int64_t at = 0; at < kWidth; ++at) held[at] = combine(held[at], from[at]);
        }
      }
      std::copy_n(held, kWidth, to);
    }
  }
}

template <class T, class Combine>
void pool(Call& call, const Window& window, const Tensor& input, const Tensor& output, T start,
          Combine combine) {
  const Geometry geometry(window, input, output);
  const int64_t channels = geometry.channels;
  require(output.width() == channels, "the result does not fit the operand");
  const T* image = input.as<T>();
  T* results = output.as<T>();
  call.team().for_ranges(
      output.rows(), channels * std::min<int64_t>(geometry.taps, 1 << 16),
      [&](int64_t begin, int64_t end, int) {
        Geometry::Pixel pixel = geometry.pixel(begin);
        for (int64_t index = begin, done; index < end; index += done, geometry.advance(pixel, done)) {
          const Geometry::Stretch stretch = geometry.stretch_from(pixel);
          if (stretch.count && channels * sizeof(T) % kPoolBytes == 0) {
            done = std::min(stretch.count, end - index);
            pool_stretch(stretch, done, channels, image, results + index * channels, start, combine);
            continue;
          }
          done = 1;
          T* __restrict to = results + index * channels;
          std::fill_n(to, channels, start);
          geometry.for_taps(pixel, [=](int64_t place, int64_t run) {
            for (int64_t tap = place; place >= 0 && tap < place + run; ++tap) {
              const T* __restrict from = image + tap * channels;
              for (int64_t at = 0; at < channels; ++at) to[at] = combine(to[at], from[at]);
            }
          });
        }
      });
}

// Apart, so that the compiler knows that its stores change none of its bounds.
void spread(const uint8_t* from, int64_t count, int64_t stride, uint8_t* to) {
  _Pragma("GCC unroll 4") for (int64_t at = 0; at < count; ++at) to[at * stride] = from[at];
}

}  // namespace

RowScale* ImageCodes::scales_for(const Call& call, int64_t samples) const {
  const Tensor tensor = call.tensor(scales);
  require(tensor.dtype == DType::bytes && tensor.size == samples * static_cast<int64_t>(sizeof(RowScale)),
          "an image needs a scale for each sample");
  require(!fixed || (fixed->zero_point >= 0 && fixed->zero_point <= 255), "a zero point must be a code");
  return reinterpret_cast<RowScale*>(tensor.data);
}

Step quantize_image_step(TensorId input_id, bool planar, ImageCodes output) {
  return {[=](Call& call) {
    constexpr int64_t kChunk = 4096;
    const Tensor input = call.tensor(input_id), result = call.tensor(output.codes);
    require(result.rank >= 2 && input.size == result.size, "the result does not fit the operand");
    const int64_t samples = result.shape[0];
    RowScale* scales = output.scales_for(call, samples);
    std::fill_n(scales, samples, output.fixed.value_or(RowScale{1, 0}));
    if (result.size == 0) return;
    if (!output.fixed) {
      const std::vector<Extremes>& extremes = find_extremes(call, input, samples);
      std::transform(extremes.begin(), extremes.begin() + samples, scales,
                     [](Extremes each) { return scale_that_holds(each); });
    }
    const float* values = input.as<float>();
    uint8_t* codes = result.as<uint8_t>();
    const int64_t planes = planar ? result.width() : 1, length = result.size / samples / planes;
    const int64_t chunk = std::max<int64_t>(kLanes, kChunk / planes / kLanes * kLanes),
                  chunks = divide_up(length, chunk);
    std::vector<int32_t>& is_clean = call.indices;
    is_clean.assign(samples * chunks, 1);
    call.team().for_each(samples * chunks, [&](int64_t index, int) {
      const int64_t sample = index / chunks, first = index % chunks * chunk,
                    count = std::min(chunk, length - first);
      uint8_t* to = codes + (sample * length + first) * planes;
      uint8_t line[kChunk];
      for (int64_t plane = 0; plane < planes; ++plane) {
        const float* from = values + (sample * planes + plane) * length + first;
        is_clean[index] &= call.kernels().quantize(from, scales[sample], planar ? line : to, count);
        if (planar) spread(line, count, planes, to + plane);
      }
    });
    for (int64_t index = 0; index < samples * chunks; ++index) {
      if (!is_clean[index]) scales[index / chunks] = {NAN, 0};
    }
  }};
}

Step pool_step(Image input, Window window, bool largest, Image output) {
  check_window(window);
  require(input.index() == output.index() && (largest || std::holds_alternative<TensorId>(input)),
          "only the largest of codes can be found");
  return {[=](Call& call) {
    if (const ImageCodes* from = std::get_if<ImageCodes>(&input)) {
      const ImageCodes& to = std::get<ImageCodes>(output);
      const Tensor result = call.tensor(to.codes);
      pool<uint8_t>(call, window, call.tensor(from->codes), result, 0,
                    [](uint8_t a, uint8_t b) { return std::max(a, b); });
      const int64_t samples = result.shape[0];
      std::copy_n(from->scales_for(call, samples), samples, to.scales_for(call, samples));
      return;
    }
    const Tensor image = call.tensor(std::get<TensorId>(input)),
                 result = call.tensor(std::get<TensorId>(output));
    if (largest) {
      pool<float>(call, window, image, result, -INFINITY,
                  [](float a, float b) { return ((a > b) | (a != a)) ? a : b; });
    } else {
      pool<float>(call, window, image, result, 0.0f, [](float a, float b) { return a + b; });
    }
  }};
}

}  // namespace octavo
