// Functions that the C library computes differently from system to system. These work in double, from exactly
// rounded operations alone, and are rounded to float at the end.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

namespace octavo {

constexpr double kLn2 = 0.6931471805599453;

// Halves go to the even neighbour. MinGW's nearbyint follows the x87's rounding mode, which a call does not
// reset.
inline float nearest_integer(float x) {
  constexpr float kRounder = 0x1p23f;  // from here on, every float is whole
  return std::fabs(x) < kRounder ? std::copysign(std::fabs(x) + kRounder - kRounder, x) : x;
}

// For a finite x above zero: log(m) = 2 atanh((m - 1) / (m + 1)).
inline double wide_logarithm(double x) {
  int exponent;
  double mantissa = std::frexp(x, &exponent);
  if (mantissa < 0.75) mantissa *= 2, --exponent;
  const double ratio = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (int odd = 21; odd >= 1; odd -= 2) series = series * ratio * ratio + 1.0 / odd;
  return 2 * ratio * series + exponent * kLn2;
}

inline float logarithm(float x) {
  if (x == 1) return 0;  // as nearly all are in log(1 + relu(x))
  if (x == 0) return -std::numeric_limits<float>::infinity();
  if (x < 0) return std::numeric_limits<float>::quiet_NaN();
  return std::isfinite(x) ? static_cast<float>(wide_logarithm(x)) : x;
}

inline float power(float x, float y) {
  // The standard fixes these results exactly.
  if (x == 0 || !std::isfinite(x) || !std::isfinite(y)) return std::pow(x, y);
  if (x < 0 && y != std::floor(y)) return std::numeric_limits<float>::quiet_NaN();
  const double exponent = std::clamp(y * wide_logarithm(std::fabs(x)), -200.0, 200.0);
  const double whole = std::floor(exponent / kLn2 + 0.5), rest = exponent - whole * kLn2;
  double series = 1;
  for (int term = 13; term >= 1; --term) series = 1 + series * rest / term;
  const double magnitude = std::ldexp(series, static_cast<int>(whole));
  return static_cast<float>(x < 0 && std::fmod(y, 2.0f) != 0 ? -magnitude : magnitude);
}

// x / 2 pi, less its whole turns. Each part of 1 / 2 pi has 28 bits, so its product with a float is exact.
inline double turns_of(float x) {
  constexpr double kParts[] = {0x1.45f3068p-3,   0x1.727220ap-29,  0x1.29fc274p-58, 0x1.7d1f534p-86,
                               0x1.bb81b68p-115, 0x1.14acc9ep-141, 0x1.0e41070p-172};
  const auto fraction = [](double value) {
    constexpr double kRounder = 0x1.8p52;
    return std::fabs(value) < 0x1p51 ? value - (value + kRounder - kRounder) : std::remainder(value, 1.0);
  };
  double turns = 0;
  for (const double part : kParts) turns = fraction(turns + fraction(x * part));
  return turns;
}

// For -0.5 to 0.5 turns.
inline float sine_of_turns(double turns) {
  if (std::fabs(turns) > 0.25) turns = std::copysign(0.5, turns) - turns;
  const double angle = turns * 6.283185307179586, square = angle * angle;
  double series = 1;
  for (int odd = 17; odd >= 3; odd -= 2) series = 1 - series * square * (1.0 / (odd * (odd - 1)));
  return static_cast<float>(angle * series);
}

inline float sine(float x) { return x == 0 ? x : sine_of_turns(turns_of(x)); }
inline float cosine(float x) { return sine_of_turns(0.25 - std::fabs(turns_of(x))); }

}  // namespace octavo
