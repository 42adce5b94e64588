// Picks tokens from one row of scores, with the same result on every CPU. These are no steps: they have no
// graph.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "kernels/api.h"

namespace octavo {

struct TokenScores {
  const float* data;
  int64_t count;
};

using ScoredToken = std::pair<int64_t, float>;

// The `count` highest scores that are above minus infinity, best first. The lower id wins a tie.
std::vector<ScoredToken> top_tokens(TokenScores scores, int64_t count);

// What a softmax takes off each score: a token's log-probability is its score less this.
float log_sum_exp(const Kernels& kernels, TokenScores scores);

// transformers' filters, which act in this order. A `top_k` of 0 keeps every token.
struct Sampling {
  float temperature;
  int64_t top_k;
  double top_p, min_p;
  uint64_t seed;
};

// A random token, which depends on nothing but the arguments. `position` numbers a sequence's draws.
int64_t draw_token(const Kernels& kernels, TokenScores scores, const Sampling& sampling, uint64_t position);

}  // namespace octavo
