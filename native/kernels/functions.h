// Exponentials and activations from FMA, division and bit operations alone, so that every CPU gives the same
// bits. The polynomials are minimax fits (iteratively reweighted least squares) with the stated errors.
// V is Floats, or a bundle of them.
#pragma once

constexpr float kLog2E = 1.44269504f;
constexpr float kInfinity = __builtin_inff();

// Adding this to a small float leaves the nearest integer, plus the exponent bias, in the low mantissa bits.
constexpr float kRounder = 12582912.0f + 127.0f;

template <class V, size_t N>
OCTAVO_INLINE V polynomial(const V& x, const float (&highest_first)[N]) {
  V sum = fma(splat(highest_first[0]), x, splat(highest_first[1]));
  OCTAVO_UNROLL for (size_t i = 2; i < N; ++i) sum = fma(sum, x, splat(highest_first[i]));
  return sum;
}

// 2^x on [-0.5, 0.5], within 1e-7.
template <class V>
OCTAVO_INLINE V exp2_fraction(V x) {
  return polynomial(x, {0.00132647369f, 0.00967151657f, 0.0555073376f, 0.24022242f, 0.693146978f, 1.0f});
}

// 2^n from n + kRounder, for n in -126..127, and zero for -127.
template <class V>
OCTAVO_INLINE V exp2_whole(V rounded) {
  return as_floats(shift_left(as_ints(rounded), 23));
}

// 2^x for x in -127..127.
template <class V>
OCTAVO_INLINE V exp2_in_range(V x) {
  const V rounded = x + splat(kRounder);
  return exp2_fraction(x - (rounded - splat(kRounder))) * exp2_whole(rounded);
}

// e^x for x <= 0. It is exactly 1 at 0, and exactly 0 from -88 down, so masked scores weigh nothing.
template <class V>
OCTAVO_INLINE V decay(V x) {
  return exp2_in_range(max(splat(-127.0f), x * splat(kLog2E)));
}

template <class V>
OCTAVO_INLINE V exp(V x) {
  constexpr float kLog2ERemainder = 1.92596299e-8f;
  x = min(splat(90.0f), max(splat(-110.0f), x));
  const V whole = (x * splat(kLog2E) + splat(kRounder)) - splat(kRounder);
  const V fraction = fma(x, splat(kLog2ERemainder), fma(x, splat(kLog2E), splat(0.0f) - whole));
  // Scaling in two halves lets the result overflow or become subnormal as it should.
  const V half = whole * splat(0.5f) + splat(kRounder);
  const V other_half = whole - (half - splat(kRounder)) + splat(kRounder);
  return exp2_fraction(fraction) * exp2_whole(half) * exp2_whole(other_half);
}

// The standard normal distribution's mass above x, for x in 0..kTailEnd, within 2e-7.
constexpr float kTailEnd = 6.0f;
template <class V>
OCTAVO_INLINE V normal_tail(V x) {
  return exp2_in_range(polynomial(x, {2.38614349e-05f, -0.00068933976f, 0.00782349881f, -0.0530276573f,
                                      -0.459041522f, -1.15112184f, -1.0f}));
}

template <class V>
OCTAVO_INLINE V gelu(V x) {
  const V distance = min(abs(x), splat(kTailEnd));
  return max(splat(0.0f), x) - distance * normal_tail(distance);
}

template <class V>
OCTAVO_INLINE V erf(V x) {
  const V tail = normal_tail(min(splat(kTailEnd), abs(x) * splat(1.41421356f)));
  return with_sign_of(fma(tail, splat(-2.0f), splat(1.0f)), x);
}

template <class V>
OCTAVO_INLINE V sigmoid(V x) {
  const V small = decay(splat(0.0f) - abs(x));
  return select(x < splat(0.0f), small, splat(1.0f)) / (splat(1.0f) + small);
}

template <class V>
OCTAVO_INLINE V tanh(V x) {
  const V small = decay(abs(x) * splat(-2.0f));
  const V far = with_sign_of((splat(1.0f) - small) / (splat(1.0f) + small), x);
  // Near zero, 1 - small cancels. This series is within 2e-8 of tanh(x) / x there.
  const V near = x * polynomial(x * x, {0.0172568946f, -0.0530529105f, 0.133259868f, -0.333331484f, 1.0f});
  return select(abs(x) < splat(0.5f), near, far);
}

// (1 + tanh(u)) / 2 is 1 / (1 + 2^t), with t = -2u / ln 2. At t = 128 the power is infinite, which gives
// zero.
template <class V>
OCTAVO_INLINE V gelu_tanh(V x) {
  const V t =
      min(splat(128.0f), max(splat(-127.0f), x * fma(x * x, splat(-0.102943240f), splat(-2.30220820f))));
  const V rounded = t + splat(kRounder);
  return x / fma(exp2_fraction(t - (rounded - splat(kRounder))), exp2_whole(rounded), splat(1.0f));
}

// GELU and SiLU for a result that is about to be rounded to 8 bits: within 4e-4, in 9 and 12 operations
// where the exact ones take about 20.
//
// Each is x * P(x) with P(x) + P(-x) = 1, and so max(x, 0) + m * P(m) at m = -|x|. P(m) falls off too fast
// for a short polynomial, but its square root, or for SiLU its 16th root, is close to a quartic. That is
// exactly 0 at `end`, so further out the result is exactly max(x, 0). graph/ops/elementwise.py has the same
// numbers.
struct CoarseTail {
  float end;
  float root[5];
  bool is_16th_root;
};

// In the order of Activation, from coarse_gelu on.
constexpr CoarseTail kCoarseTails[] = {
    {-3.75f, {-0.006622504f, -0.052420743f, -0.08084153f, 0.27320266f, 0.7065949f}, false},
    {-3.75f, {-0.0061309678f, -0.049194455f, -0.07485847f, 0.27623418f, 0.7067594f}, false},
    {-14.0f, {-6.672093e-05f, -0.0013040155f, -0.007931824f, 0.029865382f, 0.9576855f}, true},
};

template <class V>
OCTAVO_INLINE V coarse_activation(V x, const CoarseTail& tail) {
  const V m = max(splat(tail.end), as_floats(as_ints(x) | splat(INT32_MIN)));
  V power = polynomial(m, tail.root);
  power = power * power;
  if (tail.is_16th_root) {
    OCTAVO_UNROLL for (int i = 0; i < 3; ++i) power = power * power;
  }
  // The integer maximum is the cheaper one. It may lose a NaN, but m has that too.
  return fma(m, power, as_floats(max(as_ints(x), splat(int32_t{0}))));
}

// Calls work(function), so that its loop is compiled once for each activation.
template <class Work>
OCTAVO_INLINE void with_inlined_activation(Activation activation, const Work& work) {
  switch (activation) {
    case Activation::none:
      return work([](auto x) OCTAVO_INLINE_LAMBDA { return x; });
    case Activation::relu:
      return work([](auto x) OCTAVO_INLINE_LAMBDA { return max(splat(0.0f), x); });
    case Activation::gelu:
      return work([](auto x) OCTAVO_INLINE_LAMBDA { return gelu(x); });
    case Activation::gelu_tanh:
      return work([](auto x) OCTAVO_INLINE_LAMBDA { return gelu_tanh(x); });
    case Activation::silu:
      return work([](auto x) OCTAVO_INLINE_LAMBDA { return x * sigmoid(x); });
    case Activation::sigmoid:
      return work([](auto x) OCTAVO_INLINE_LAMBDA { return sigmoid(x); });
    case Activation::tanh:
      return work([](auto x) OCTAVO_INLINE_LAMBDA { return tanh(x); });
    case Activation::erf:
      return work([](auto x) OCTAVO_INLINE_LAMBDA { return erf(x); });
    case Activation::exp:
      return work([](auto x) OCTAVO_INLINE_LAMBDA { return exp(x); });
    case Activation::hardswish:
      return work([](auto x) OCTAVO_INLINE_LAMBDA {
        return x * min(splat(1.0f), max(splat(0.0f), fma(x, splat(1.0f / 6), splat(0.5f))));
      });
    case Activation::coarse_gelu:
    case Activation::coarse_gelu_tanh:
    case Activation::coarse_silu: {  // these share one loop, which keeps the build short
      const CoarseTail tail =
          kCoarseTails[static_cast<int>(activation) - static_cast<int>(Activation::coarse_gelu)];
      return work([tail](auto x) OCTAVO_INLINE_LAMBDA { return coarse_activation(x, tail); });
    }
  }
}

#ifdef OCTAVO_CALL_ACTIVATIONS
OCTAVO_NOINLINE Floats activated(Activation activation, const Floats& x) {
  Floats result = x;
  with_inlined_activation(activation, [&](auto function) { result = function(x); });
  return result;
}

template <int N>
OCTAVO_INLINE Bundle<Floats, N> activated(Activation activation, const Bundle<Floats, N>& x) {
  return bundle_of<N>([&](int i) { return activated(activation, x.part[i]); });
}
#endif

template <class Work>
OCTAVO_INLINE void with_activation(Activation activation, const Work& work) {
#ifdef OCTAVO_CALL_ACTIVATIONS
  work([activation](const auto& x) { return activation == Activation::none ? x : activated(activation, x); });
#else
  with_inlined_activation(activation, work);
#endif
}

void activate(Activation activation, const float* input, float* output, int64_t count) {
  with_activation(activation, [&](auto function) {
    for_each_vector(count,
                    [=](int64_t at, auto lanes) { lanes.put(output + at, function(lanes.get(input + at))); });
  });
}
