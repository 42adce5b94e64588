// Exponentials and activations from FMA, division and bit operations alone, so that every CPU gives the same
// bits. The polynomials are minimax fits (iteratively reweighted least squares) with the stated errors.
#pragma once

constexpr float kLog2E = 1.44269504f;
constexpr float kInfinity = __builtin_inff();

// Adding this to a small float leaves the nearest integer, plus the exponent bias, in the low mantissa bits.
constexpr float kRounder = 12582912.0f + 127.0f;

template <size_t N>
OCTAVO_INLINE Floats polynomial(Floats x, const float (&highest_first)[N]) {
  Floats sum = splat(highest_first[0]);
  for (size_t i = 1; i < N; ++i) sum = fma(sum, x, splat(highest_first[i]));
  return sum;
}

// 2^x on [-0.5, 0.5], within 1e-7.
OCTAVO_INLINE Floats exp2_fraction(Floats x) {
  return polynomial(x, {0.00132647369f, 0.00967151657f, 0.0555073376f, 0.24022242f, 0.693146978f, 1.0f});
}

// 2^n from n + kRounder, for n in -126..127, and zero for -127.
OCTAVO_INLINE Floats exp2_whole(Floats rounded) { return as_floats(shift_left(as_ints(rounded), 23)); }

// 2^x for x in -127..127.
OCTAVO_INLINE Floats exp2_in_range(Floats x) {
  const Floats rounded = x + splat(kRounder);
  return exp2_fraction(x - (rounded - splat(kRounder))) * exp2_whole(rounded);
}

// e^x for x <= 0. It is exactly 1 at 0, and exactly 0 from -88 down, so masked scores weigh nothing.
OCTAVO_INLINE Floats decay(Floats x) { return exp2_in_range(max(splat(-127.0f), x * splat(kLog2E))); }

OCTAVO_INLINE Floats exp(Floats x) {
  constexpr float kLog2ERemainder = 1.92596299e-8f;
  x = min(splat(90.0f), max(splat(-110.0f), x));
  const Floats whole = (x * splat(kLog2E) + splat(kRounder)) - splat(kRounder);
  const Floats fraction = fma(x, splat(kLog2ERemainder), fma(x, splat(kLog2E), splat(0.0f) - whole));
  // Scaling in two halves lets the result overflow or become subnormal as it should.
  const Floats half = whole * splat(0.5f) + splat(kRounder);
  const Floats other_half = whole - (half - splat(kRounder)) + splat(kRounder);
  return exp2_fraction(fraction) * exp2_whole(half) * exp2_whole(other_half);
}

// The standard normal distribution's mass above x, for x in 0..kTailEnd, within 2e-7.
constexpr float kTailEnd = 6.0f;
OCTAVO_INLINE Floats normal_tail(Floats x) {
  return exp2_in_range(polynomial(x, {2.38614349e-05f, -0.00068933976f, 0.00782349881f, -0.0530276573f,
                                      -0.459041522f, -1.15112184f, -1.0f}));
}

OCTAVO_INLINE Floats gelu(Floats x) {
  const Floats distance = min(abs(x), splat(kTailEnd));
  return max(splat(0.0f), x) - distance * normal_tail(distance);
}

OCTAVO_INLINE Floats erf(Floats x) {
  const Floats tail = normal_tail(min(splat(kTailEnd), abs(x) * splat(1.41421356f)));
  return with_sign_of(fma(tail, splat(-2.0f), splat(1.0f)), x);
}

OCTAVO_INLINE Floats sigmoid(Floats x) {
  const Floats small = decay(splat(0.0f) - abs(x));
  return select(x < splat(0.0f), small, splat(1.0f)) / (splat(1.0f) + small);
}

OCTAVO_INLINE Floats tanh(Floats x) {
  const Floats small = decay(abs(x) * splat(-2.0f));
  const Floats far = with_sign_of((splat(1.0f) - small) / (splat(1.0f) + small), x);
  // Near zero, 1 - small cancels. This series is within 2e-8 of tanh(x) / x there.
  const Floats near =
      x * polynomial(x * x, {0.0172568946f, -0.0530529105f, 0.133259868f, -0.333331484f, 1.0f});
  return select(abs(x) < splat(0.5f), near, far);
}

// (1 + tanh(u)) / 2 is sigmoid(2u); the constants are 2 * sqrt(2 / pi) and 0.044715 times that.
OCTAVO_INLINE Floats gelu_tanh(Floats x) {
  return x * sigmoid(x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
}

// Calls work(function), so that its loop is compiled once for each activation.
template <class Work>
OCTAVO_INLINE void with_activation(Activation activation, const Work& work) {
  switch (activation) {
    case Activation::none:
      return work([](Floats x) OCTAVO_INLINE_LAMBDA { return x; });
    case Activation::relu:
      return work([](Floats x) OCTAVO_INLINE_LAMBDA { return max(splat(0.0f), x); });
    case Activation::gelu:
      return work([](Floats x) OCTAVO_INLINE_LAMBDA { return gelu(x); });
    case Activation::gelu_tanh:
      return work([](Floats x) OCTAVO_INLINE_LAMBDA { return gelu_tanh(x); });
    case Activation::silu:
      return work([](Floats x) OCTAVO_INLINE_LAMBDA { return x * sigmoid(x); });
    case Activation::sigmoid:
      return work([](Floats x) OCTAVO_INLINE_LAMBDA { return sigmoid(x); });
    case Activation::tanh:
      return work([](Floats x) OCTAVO_INLINE_LAMBDA { return tanh(x); });
    case Activation::erf:
      return work([](Floats x) OCTAVO_INLINE_LAMBDA { return erf(x); });
    case Activation::exp:
      return work([](Floats x) OCTAVO_INLINE_LAMBDA { return exp(x); });
  }
}

void activate(Activation activation, const float* input, float* output, int64_t count) {
  with_activation(activation, [&](auto function) {
    for_each_vector(count,
                    [=](int64_t at, auto lanes) { lanes.put(output + at, function(lanes.get(input + at))); });
  });
}
