#include "steps/sampling.h"

#include <algorithm>
#include <cmath>

#include "engine/platform.h"
#include "engine/run_error.h"
#include "steps/scalar_math.h"

namespace octavo {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();
constexpr int64_t kBlock = 64;

bool is_better(const ScoredToken& a, const ScoredToken& b) {
  return a.second > b.second || (a.second == b.second && a.first < b.first);
}

// Calls take(id, score) for each score above `floor`, which `take` may raise. Most blocks have none.
template <class Take>
void for_each_above(TokenScores scores, const float& floor, const Take& take) {
  for (int64_t first = 0; first < scores.count; first += kBlock) {
    const int64_t count = std::min(kBlock, scores.count - first);
    const float* block = scores.data + first;
    int32_t any = count < kBlock;
    if (const float limit = floor; !any) {
      for (int64_t at = 0; at < kBlock; ++at) any |= -static_cast<int32_t>(!(block[at] <= limit));
    }
    for (int64_t at = 0; any && at < count; ++at) {
      if (block[at] <= floor) continue;
      require(std::isfinite(block[at]), "a score is not finite");
      take(first + at, block[at]);
    }
  }
}

// The sum of exp((score - highest) / temperature), in a fixed order.
double total_weight(const Kernels& kernels, TokenScores scores, float highest, float temperature) {
  constexpr int64_t kRun = 64 * kLanes;
  const float inverse = 1 / temperature;
  double total = 0;
  for (int64_t first = 0; first < scores.count; first += kRun) {
    const int64_t count = std::min(kRun, scores.count - first), whole = round_up(count, kLanes);
    float weights[kRun], sums[kLanes] = {};
    for (int64_t at = 0; at < count; ++at)
      weights[at] = std::max((scores.data[first + at] - highest) * inverse, -80.f);
    kernels.activate(Activation::exp, weights, weights, count);
    std::fill(weights + count, weights + whole, 0.0f);
    for (int64_t at = 0; at < whole; at += kLanes) {
      for (int64_t lane = 0; lane < kLanes; ++lane) sums[lane] += weights[at + lane];
    }
    for (const float sum : sums) total += sum;
  }
  return total;
}

// SplitMix64's output function.
uint64_t scrambled(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

double uniform(uint64_t seed, uint64_t position) {
  return static_cast<double>(scrambled(scrambled(seed) + (position + 1) * 0x9E3779B97F4A7C15) >> 11) *
         0x1p-53;
}

std::vector<ScoredToken> some_top_tokens(TokenScores scores, int64_t count) {
  std::vector<ScoredToken> best = top_tokens(scores, count);
  require(!best.empty(), "every token is ruled out");
  return best;
}

}  // namespace

std::vector<ScoredToken> top_tokens(TokenScores scores, int64_t count) {
  require(count >= 1, "at least one token must be asked for");
  std::vector<ScoredToken> heap;  // with the worst on top
  float floor = kNever;
  for_each_above(scores, floor, [&](int64_t id, float score) {
    if (static_cast<int64_t>(heap.size()) == count) {
      std::pop_heap(heap.begin(), heap.end(), is_better);
      heap.pop_back();
    }
    heap.emplace_back(id, score);
    std::push_heap(heap.begin(), heap.end(), is_better);
    if (static_cast<int64_t>(heap.size()) == count) floor = heap[0].second;
  });
  std::sort_heap(heap.begin(), heap.end(), is_better);
  return heap;
}

float log_sum_exp(const Kernels& kernels, TokenScores scores) {
  const platform::StandardFloatMode float_mode;
  const float highest = some_top_tokens(scores, 1)[0].second;
  return static_cast<float>(highest + wide_logarithm(total_weight(kernels, scores, highest, 1)));
}

int64_t draw_token(const Kernels& kernels, TokenScores scores, const Sampling& sampling, uint64_t position) {
  const platform::StandardFloatMode float_mode;
  const float temperature = sampling.temperature;
  require(std::isnormal(temperature) && temperature > 0, "the temperature is out of range");
  const bool has_top_k = sampling.top_k > 0 && sampling.top_k < scores.count, has_top_p = sampling.top_p < 1;
  const std::vector<ScoredToken> best = some_top_tokens(scores, has_top_k ? sampling.top_k : 1);
  const float highest = best[0].second;

  float floor = std::nextafter(best.back().second, kNever);  // which keeps the last token's ties
  double total = 0;
  if (!has_top_k) {
    // Tokens that are each below an even share of what top-p drops are all dropped, and need no sorting.
    total = has_top_p ? total_weight(kernels, scores, highest, temperature) : 0;
    const double least = std::max({(1 - sampling.top_p) * total / scores.count, sampling.min_p, 1e-30}) / 2;
    floor = std::nextafter(static_cast<float>(highest + temperature * wide_logarithm(least)), kNever);
  }
  std::vector<ScoredToken> tokens;
  for_each_above(scores, floor, [&](int64_t id, float score) { tokens.emplace_back(id, score); });
  if (has_top_p) std::sort(tokens.begin(), tokens.end(), is_better);
  std::vector<float> weights;
  for (const auto& [id, score] : tokens) weights.push_back((score - highest) / temperature);
  kernels.activate(Activation::exp, weights.data(), weights.data(), weights.size());
  for (size_t at = 0; has_top_k && at < weights.size(); ++at) total += weights[at];

  double above = 0, kept = 0;
  for (float& weight : weights) {
    const bool is_dropped =
        (has_top_p && above && above >= sampling.top_p * total) || weight < sampling.min_p;
    above += weight;
    kept += weight = is_dropped ? 0 : weight;
  }
  double left = uniform(sampling.seed, position) * kept;
  for (size_t at = 0; at < weights.size(); ++at) {
    if ((left -= weights[at]) < 0) return tokens[at].first;
  }
  return best[0].first;  // only rounding leaves something over
}

}  // namespace octavo
