// Runs a chain of row-local steps a tile of rows at a time. A thread takes its tile through all of them, so
// the values between them stay in its cache, and the team meets once and not after each.
#include <atomic>
#include <chrono>
#include <exception>

#include "engine/program.h"
#include "engine/weights.h"

namespace octavo {

void Program::add_chain(Chain chain) {
  require(chain.first_step < chain.end_step && chain.end_step <= steps_.size() &&
              (chains_.empty() || chains_.back().end_step <= chain.first_step),
          "chains must be runs of steps, in order");
  for (const TensorId id : chain.inner) buffers_.at(tensors_.at(id).buffer).is_inner = true;
  chains_.push_back(std::move(chain));
}

int64_t Program::count_tiles(const Chain& chain, const Call& call) const {
  const int64_t tile_rows = std::min(tuning_.block_rows, weight_format(kernels_, "int8").product.block_rows);
  const int64_t threads = call.team().size(), rows = call.size(chain.rows);
  if (rows < tuning_.least_chain_rows * threads) return 0;
  // No cache would hold more, and each thread keeps its tile's memory.
  constexpr int64_t kMostTileValues = 1 << 20;
  for (const TensorId id : chain.inner) {
    if (call.describe(id).width() > kMostTileValues / tile_rows) return 0;
  }
  return round_up(divide_up(rows, tile_rows), threads);
}

void Program::run_chain(const Chain& chain, int64_t tiles, Call& call, double* seconds) const {
  using Clock = std::chrono::steady_clock;
  constexpr int64_t kRowsTogether = 8;  // kernels are fastest on multiples of this
  const int64_t rows = call.size(chain.rows), groups = divide_up(rows, kRowsTogether);
  const size_t steps = chain.end_step - chain.first_step;
  const auto start = Clock::now();
  std::vector<double> busy(seconds ? tiles * steps : 0);
  std::atomic<bool> failed{false};
  std::exception_ptr failure;

  const auto run_tile = [&](int64_t index, int seat) {
    const auto first_row = [&](int64_t tile) {
      return std::min(rows, tile * groups / tiles * kRowsTogether);
    };
    thread_local Team alone;
    thread_local Call tile;
    tile.program_ = this;
    tile.team_ = &alone;
    tile.sizes_ = call.sizes_;
    tile.buffers_.resize(buffers_.size());
    tile.tile_rows_ = first_row(index + 1) - first_row(index);
    if (tile.tile_rows_ == 0) return;
    for (const TensorId id : chain.outer) {
      const TensorRule& rule = tensors_.at(id);
      const Memory all = call.buffers_[rule.buffer];
      const size_t row_bytes = all.bytes / rows;
      tile.buffers_[rule.buffer] =
          rule.shape.size() > 1 ? Memory{all.data + first_row(index) * row_bytes, tile.tile_rows_ * row_bytes}
                                : all;
    }
    for (size_t step = 0; step < steps; ++step) {
      if (seat == 0) call.team().stop_if_asked();  // a tile is far longer than other tasks
      if (call.team().is_stopping()) return;
      const auto began = seconds ? Clock::now() : start;
      const Entry& entry = steps_[chain.first_step + step];
      entry.naming_errors([&] {
        for (const TensorId id : entry.writes) {
          if (place_of(id).is_inner) tile.give_slot(id);
        }
        entry.step.run(tile);
      });
      if (seconds) busy[index * steps + step] = std::chrono::duration<double>(Clock::now() - began).count();
    }
  };
  call.team().for_each(tiles, [&](int64_t index, int seat) {
    try {
      run_tile(index, seat);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);

  // The steps share the chain's time as they shared its threads' work.
  double all = 0;
  for (const double part : busy) all += part;
  const double taken = std::chrono::duration<double>(Clock::now() - start).count();
  for (size_t at = 0; at < busy.size() && all > 0; ++at)
    seconds[chain.first_step + at % steps] += busy[at] / all * taken;
}

}  // namespace octavo
