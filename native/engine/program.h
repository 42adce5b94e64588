// A program is an immutable list of steps over tensors whose shapes are expressions in the input sizes.
// Python builds it once. Each call evaluates the sizes, checks them against the memory it has, and runs.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "engine/pool.h"
#include "engine/run_error.h"
#include "engine/tuning.h"
#include "kernels/api.h"

namespace octavo {

constexpr int kMaxRank = 8;

using SizeId = size_t;
using TensorId = size_t;
using OptionalTensor = std::optional<TensorId>;

// `boolean` is a byte that is 0 or 1, and `bytes` holds quantized rows.
enum class DType { float32, int64, boolean, bytes };
size_t item_bytes(DType dtype);

// `constant` is the number a, `symbol` the a-th input size, and `tokens` the count of packed tokens.
// The others combine the earlier sizes a and b.
// A scale is floor(a * b) in floats of that width, where b has the bits of a double.
enum class SizeOp { constant, symbol, tokens, add, multiply, floor_divide, min, max, scale32, scale64 };

enum class Storage { input, output, constant, slot };

// Always contiguous, with the last axis fastest.
struct Tensor {
  std::byte* data;
  DType dtype;
  int rank;
  int64_t shape[kMaxRank];
  int64_t size;

  template <class T>
  T* as() const {
    require(sizeof(T) == item_bytes(dtype), "a tensor has the wrong type");
    return reinterpret_cast<T*>(data);
  }
  int64_t count(int first_axis, int end_axis) const;
  int64_t width() const { return rank ? shape[rank - 1] : 1; }
  int64_t rows() const { return count(0, rank - 1); }
};

// Which tokens of a [batch, length] input have rows in the packed tensors.
struct TokenLayout {
  std::vector<int64_t> offsets;  // each sequence's first row, and then the total
  std::vector<int32_t> columns;  // each row's place in its sequence
  int64_t length = 0;

  int64_t batch() const { return static_cast<int64_t>(offsets.size()) - 1; }
};

struct Memory {
  std::byte* data;
  size_t bytes;
};

class Program;

// One run of a program. A thread reuses its Call, so that a steady stream of calls allocates nothing.
class Call {
 public:
  const Kernels& kernels() const;
  const Tuning& tuning() const;
  Team& team() const { return *team_; }
  int64_t size(SizeId id) const { return sizes_.at(id); }
  Tensor tensor(TensorId id) const;

  // Brings the sizes that depend on the number of packed tokens up to date with `layout`.
  void evaluate_sizes();

  TokenLayout layout;
  std::vector<int32_t> indices;  // for a step's own lists
  std::vector<int64_t> offsets;
  std::vector<Extremes> extremes;
  // Set by a step that finds a way, for these operands, to do fewer than its operator is defined by.
  int64_t saved_multiply_adds = 0;
  bool counts_savings = false;  // if not, a step need not count those that take time to count

 private:
  friend class Program;
  Tensor describe(TensorId id) const;
  void give_slot(TensorId id);

  const Program* program_ = nullptr;
  Team* team_ = nullptr;
  const std::vector<int64_t>* symbols_ = nullptr;
  std::vector<int64_t> sizes_;
  std::vector<Memory> buffers_;
  int64_t tile_rows_ = 0;  // in a chain's tile, each tensor with two axes or more is so many of its rows
};

struct Step {
  std::function<void(Call&)> run;
};

// Steps [first_step, end_step), each of which computes a row from the same row of its operands. Their vectors
// and scalars serve all rows. There is one tensor for each buffer that they touch: `inner` ones are needed by
// no other step, and so never exist whole.
struct Chain {
  size_t first_step, end_step;
  SizeId rows;
  std::vector<TensorId> inner, outer;
};

struct RunOptions {
  int threads, cpus;         // as for a TeamLease
  size_t memory = SIZE_MAX;  // a call whose intermediates need more throws std::bad_alloc before it uses them
  double* seconds = nullptr;  // each step's time is added to these
  StopCheck stop_check = nullptr;
  int64_t work = 0;                        // as for a TeamLease
  int64_t* saved_multiply_adds = nullptr;  // each step's are added to these
};

class Program {
 public:
  explicit Program(const Kernels& kernels, Tuning tuning = {});

  SizeId add_size(SizeOp op, int64_t a, int64_t b);
  // Tensors that share a buffer are views of the same elements.
  TensorId add_tensor(DType dtype, std::vector<SizeId> shape, size_t buffer);
  // Buffers are numbered in the order of these calls. `index` counts within one kind of storage.
  void add_buffer(Storage storage, size_t index);
  size_t add_constant(Memory memory);
  // `writes` are the tensors that need memory before the step runs.
  void add_step(std::string label, Step step, std::vector<TensorId> writes);
  // After the steps and the buffers. No two outer buffers may share a slot.
  void add_chain(Chain chain);

  size_t step_count() const { return steps_.size(); }

  void run(const std::vector<int64_t>& symbols, const std::vector<Memory>& inputs,
           const std::vector<Memory>& outputs, const RunOptions& options) const;

 private:
  friend class Call;

  struct SizeRule {
    SizeOp op;
    int64_t a, b;
  };
  struct TensorRule {
    DType dtype;
    std::vector<SizeId> shape;
    size_t buffer;
  };
  struct Place {
    Storage storage;
    size_t index;
    bool is_inner = false;  // to a chain
  };
  struct Entry {
    std::string label;
    Step step;
    std::vector<TensorId> writes;

    template <class Work>
    void naming_errors(const Work& work) const {
      try {
        work();
      } catch (const RunError& error) {
        throw RunError(label + ": " + error.what());
      }
    }
  };

  void check_memory(const Call& call, size_t memory) const;
  const Place& place_of(TensorId id) const { return buffers_.at(tensors_.at(id).buffer); }
  // None if the chain should run a step at a time.
  int64_t count_tiles(const Chain& chain, const Call& call) const;
  void run_chain(const Chain& chain, int64_t tiles, Call& call, double* seconds) const;

  const Kernels& kernels_;
  Tuning tuning_;
  std::vector<SizeRule> sizes_;
  std::vector<TensorRule> tensors_;
  std::vector<Place> buffers_;
  std::vector<Memory> constants_;
  std::vector<Entry> steps_;
  std::vector<Chain> chains_;
};

int64_t floor_divide(int64_t a, int64_t b);

}  // namespace octavo
