// Rotary positions, in place.
#pragma once

// Reads floats that are one or two apart.
template <class Lanes>
OCTAVO_INLINE Floats get_every(int64_t step, const float* from, Lanes lanes) {
  if (step == 1) return lanes.get(from);
  float values[kLanes] = {};
  for (int64_t lane = 0; lane < lanes.count; ++lane) values[lane] = from[2 * lane];
  return load(values);
}

template <class Lanes>
OCTAVO_INLINE void put_every(int64_t step, float* to, Floats value, Lanes lanes) {
  if (step == 1) return lanes.put(to, value);
  float values[kLanes];
  store(values, value);
  for (int64_t lane = 0; lane < lanes.count; ++lane) to[2 * lane] = values[lane];
}

void rotate(const Rotation& shared, float* rows, int64_t row_count, int64_t stride) {
  const Rotation rotation = shared;  // a copy, which no store can alias
  const bool by_pair = rotation.entries == rotation.pairs;
  const int64_t step = rotation.interleaved ? 2 : 1, to_b = rotation.interleaved ? 1 : rotation.pairs;
  const int64_t entry_step = by_pair ? 1 : step, to_b_entry = by_pair ? 0 : to_b;
  for (int64_t row = 0; row < row_count; ++row) {
    for_each_vector(rotation.pairs, [&](int64_t pair, auto lanes) OCTAVO_INLINE_LAMBDA {
      const auto entries = [&](const float* table, int64_t offset) OCTAVO_INLINE_LAMBDA {
        return get_every(entry_step, table + row * rotation.entries + pair * entry_step + offset, lanes);
      };
      const Floats a_cosine = entries(rotation.cosines, 0), b_cosine = entries(rotation.cosines, to_b_entry);
      const Floats a_sine = entries(rotation.sines, 0), b_sine = entries(rotation.sines, to_b_entry);
      for (int64_t head = 0; head < rotation.heads; ++head) {
        float* features = rows + row * stride + head * rotation.depth + pair * step;
        const Floats a = get_every(step, features, lanes), b = get_every(step, features + to_b, lanes);
        put_every(step, features, a * a_cosine - b * a_sine, lanes);
        put_every(step, features + to_b, b * b_cosine + a * b_sine, lanes);
      }
    });
  }
}
