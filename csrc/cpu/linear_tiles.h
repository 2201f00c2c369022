// sums += x @ weight.T for a few dozen rows of floats, on weights that are read once and in place.
//
// The weights are taken a panel at a time. The first tile of rows reads the panel from the matrix and leaves
// it, as floats, in the L1 cache for the other tiles. All tiles together prefetch a later panel, so the
// memory traffic is spread evenly under the arithmetic. A panel is a sequence of steps of four vectors:
//
//   weight [outputs, inputs]   4 outputs x kLanes inputs a step; the lanes are added up at the end
//   weight [inputs, outputs]   4 * kLanes outputs x 1 input a step
//
// In either layout the order of a sum does not depend on the number of rows.
#pragma once

#include <utility>

#include "linear.h"
#include "simd.h"

#define STEERX_UNROLL _Pragma("GCC unroll 8")

namespace steerx::cpu {
namespace {

constexpr int kTileRows = kRegisters == 32 ? 6 : 3;  // 3 x 4 sums, 3 inputs and a weight are 16 registers
constexpr int kStepFloats = 4 * kLanes;

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// Each row of x has zeros up to a multiple of 2 * kLanes, and each row of sums has room for whole tiles.
struct Product {
  const float* x;  // [rows, inputs]
  int64_t x_stride;
  float* sums;  // [rows, outputs]
  int64_t sums_stride;
  int64_t rows;
  int64_t inputs;
  int64_t outputs;
  bool accumulate;  // or overwrite
};

// Walks over rows of `length` bytes. An address past the matrix is harmless, as it is only a hint.
struct Prefetcher {
  uintptr_t row;
  int64_t length;
  int64_t stride;
  int64_t pace;
  int64_t offset = 0;

  STEERX_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(row + offset), 0, 2);
    offset += pace;
    if (__builtin_expect(offset >= length, 0)) offset = 0, row += stride;
  }
};

// Given fma(), GCC spills a sum or loads each input four times, which costs a quarter of the speed.
STEERX_INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(STEERX_AVX2) || (defined(STEERX_AVX512) && defined(__AVX512F__))
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fma(a, b, sum);
#endif
}

using Quad = float __attribute__((vector_size(16)));

// In each group of four lanes, picks lanes `Picks` of a and b, numbered 0 to 3 and 4 to 7.
template <int... Picks, int... Lane>
STEERX_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  constexpr int kPicks[] = {(Picks / 4 * kLanes + Picks % 4)...};
#ifdef __clang__
  return __builtin_shufflevector(a, b, (Lane / 4 * 4 + kPicks[Lane % 4])...);
#else
  return __builtin_shuffle(a, b, IntVec{(Lane / 4 * 4 + kPicks[Lane % 4])...});
#endif
}

// The reduce_add of four vectors.
STEERX_INLINE Quad reduce_add_each(const Vec (&v)[4]) {
  constexpr std::make_integer_sequence<int, kLanes> kAll{};
  const Vec ab = shuffle<0, 4, 1, 5>(v[0], v[1], kAll) + shuffle<2, 6, 3, 7>(v[0], v[1], kAll);
  const Vec cd = shuffle<0, 4, 1, 5>(v[2], v[3], kAll) + shuffle<2, 6, 3, 7>(v[2], v[3], kAll);
  const Vec all = shuffle<0, 1, 4, 5>(ab, cd, kAll) + shuffle<2, 3, 6, 7>(ab, cd, kAll);
  Quad sum{all[0], all[1], all[2], all[3]};
  STEERX_UNROLL for (int i = 4; i < kLanes; i += 4) sum += Quad{all[i], all[i + 1], all[i + 2], all[i + 3]};
  return sum;
}

enum class Read { kMatrix, kMatrixAndCopy, kCopy };

// Prefetches in every two steps. A tile that is alone covers the cache lines that it reads.
template <typename T>
constexpr int prefetches(Read read) {
  return read == Read::kCopy ? 1 : divide_up(sizeof(T) * kStepFloats, read == Read::kMatrix ? 32 : 64);
}

template <typename T>
struct Panel {
  const T* weight;
  int64_t stride;
  int64_t steps;  // even
  float* copy;    // [steps, kStepFloats]
  Prefetcher ahead;
};

template <bool Transposed, Read How, int Rows, typename T>
STEERX_INLINE void accumulate_tile(Vec (&sums)[Rows][4], const float* x, int64_t x_stride, Panel<T>& panel) {
  constexpr int kPrefetches = prefetches<T>(How);
  const int64_t step_stride = Transposed ? panel.stride : kLanes;
  const int64_t vector_stride = Transposed ? kLanes : panel.stride;
  const T* weight = panel.weight;
  float* copy = panel.copy;
  Prefetcher ahead = panel.ahead;
  for (int64_t pairs = panel.steps / 2; pairs > 0; --pairs) {
    STEERX_UNROLL for (int i = 0; i < kPrefetches; ++i) ahead.advance();
    STEERX_UNROLL for (int step = 0; step < 2; ++step) {
      Vec inputs[Rows];
      STEERX_UNROLL for (int r = 0; r < Rows; ++r) {
        inputs[r] = Transposed ? broadcast(x[r * x_stride]) : load(x + r * x_stride);
      }
      STEERX_UNROLL for (int v = 0; v < 4; ++v) {
        const Vec weights = How == Read::kCopy ? load(copy + v * kLanes) : load(weight + v * vector_stride);
        STEERX_UNROLL for (int r = 0; r < Rows; ++r) add_product(sums[r][v], inputs[r], weights);
        if (How == Read::kMatrixAndCopy) store(copy + v * kLanes, weights);
      }
      x += Transposed ? 1 : kLanes, weight += step_stride, copy += kStepFloats;
    }
  }
  panel.ahead.row = ahead.row, panel.ahead.offset = ahead.offset;
}

// Multiplies the rows from `begin` to `end`, a multiple of Rows.
template <bool Transposed, Read How, int Rows, typename T>
__attribute__((noinline)) void multiply_tiles(const Product& product, int64_t begin, int64_t end,
                                              Panel<T>& panel) {
  const int64_t stride = product.sums_stride;
  const bool accumulate = product.accumulate;
  for (int64_t row = begin; row < end; row += Rows) {
    float* out = product.sums + row * stride;
    Vec sums[Rows][4];
    STEERX_UNROLL for (int r = 0; r < Rows; ++r) {
      STEERX_UNROLL for (int v = 0; v < 4; ++v) {
        sums[r][v] = Transposed && accumulate ? load(out + r * stride + v * kLanes) : Vec{};
      }
    }
    accumulate_tile<Transposed, How>(sums, product.x + row * product.x_stride, product.x_stride, panel);
    STEERX_UNROLL for (int r = 0; r < Rows; ++r) {
      if constexpr (Transposed) {
        STEERX_UNROLL for (int v = 0; v < 4; ++v) store(out + r * stride + v * kLanes, sums[r][v]);
      } else {
        Quad totals = reduce_add_each(sums[r]);
        if (accumulate) totals += load_bytes<Quad>(out + r * stride);
        memcpy(out + r * stride, &totals, sizeof totals);
      }
    }
  }
}

// The rows from `begin` on: whole tiles, then a shorter one.
template <bool Transposed, Read How, int Rows = kTileRows, typename T>
STEERX_INLINE void multiply_rows(const Product& product, int64_t begin, Panel<T>& panel) {
  const int64_t end = product.rows - (product.rows - begin) % Rows;
  if (begin < end) multiply_tiles<Transposed, How, Rows>(product, begin, end, panel);
  if constexpr (Rows > 1) multiply_rows<Transposed, How, Rows - 1>(product, end, panel);
}

// Copies a panel at the matrix's edge, with zeros for what it lacks.
template <bool Transposed, typename T>
void copy_edge(const Product& product, const Panel<T>& panel) {
  const int64_t lines = Transposed ? product.inputs : product.outputs;
  const int64_t length = Transposed ? product.outputs : product.inputs;
  for (int64_t step = 0; step < panel.steps; ++step) {
    for (int v = 0; v < 4; ++v) {
      const int64_t line = Transposed ? step : v, at = (Transposed ? v : step) * kLanes;
      Vec weights{};
      if (line < lines && at < length) {
        const T* from = panel.weight + line * panel.stride + at;
        weights = at + kLanes <= length ? load(from) : load_partial(from, length - at);
      }
      store(panel.copy + step * kStepFloats + v * kLanes, weights);
    }
  }
}

template <bool Transposed, typename T>
STEERX_INLINE void multiply_panel(const Product& product, Panel<T> panel) {
  const bool whole = product.inputs * product.outputs == panel.steps * kStepFloats;
  if (whole && product.rows <= kTileRows) return multiply_rows<Transposed, Read::kMatrix>(product, 0, panel);
  if (whole) {
    multiply_tiles<Transposed, Read::kMatrixAndCopy, kTileRows>(product, 0, kTileRows, panel);
  } else {
    copy_edge<Transposed>(product, panel);
  }
  Panel<float> copied{panel.copy, 0, panel.steps, panel.copy, panel.ahead};
  multiply_rows<Transposed, Read::kCopy>(product, whole ? kTileRows : 0, copied);
}

// The bytes between prefetches at which the tiles of `rows` rows cover one panel.
template <typename T>
int64_t prefetch_pace(int64_t rows) {
  if (rows <= kTileRows) return 64;
  const int64_t count = prefetches<T>(Read::kMatrixAndCopy) + divide_up(rows, kTileRows) - 1;
  return smaller(64, divide_up(2 * kStepFloats * sizeof(T), count));
}

// For weight [outputs, inputs], with at most kBlockInputs inputs.
template <typename T>
void multiply(const Product& product, const T* weight, int64_t stride) {
  constexpr int64_t kItem = sizeof(T);
  alignas(64) float copy[4 * kBlockInputs];
  const int64_t steps = round_up(product.inputs, 2 * kLanes) / kLanes, pace = prefetch_pace<T>(product.rows);
  const int64_t lead = 4 * divide_up(1024, product.inputs * kItem);  // in outputs: 4 KiB or a panel
  Product part = product;
  for (int64_t output = 0; output < product.outputs; output += 4) {
    part.sums = product.sums + output, part.outputs = smaller(4, product.outputs - output);
    const uintptr_t next = reinterpret_cast<uintptr_t>(weight) + (output + lead) * stride * kItem;
    const Prefetcher ahead{next, product.inputs * kItem, stride * kItem, pace};
    multiply_panel<false, T>(part, {weight + output * stride, stride, steps, copy, ahead});
  }
}

// For weight [inputs, outputs].
template <typename T>
void multiply_transposed(const Product& product, const T* weight, int64_t stride) {
  constexpr int64_t kItem = sizeof(T), kMaxSteps = 64;
  alignas(64) float copy[kMaxSteps * kStepFloats];
  // Each step reads from another row. Few rows wait on memory, which serves fewer streams faster.
  const int64_t depth = product.rows <= 2 * kTileRows ? 16 : kMaxSteps, pace = prefetch_pace<T>(product.rows);
  Product part = product;
  for (int64_t input = 0; input < product.inputs; input += depth, part.accumulate = true) {
    part.x = product.x + input, part.inputs = smaller(depth, product.inputs - input);
    for (int64_t output = 0; output < product.outputs; output += kStepFloats) {
      part.sums = product.sums + output, part.outputs = smaller(kStepFloats, product.outputs - output);
      const T* first = weight + input * stride + output;
      const int64_t lead = output + kStepFloats < product.outputs ? kStepFloats : depth * stride - output;
      const uintptr_t next = reinterpret_cast<uintptr_t>(first) + lead * kItem;
      const Prefetcher ahead{next, kStepFloats * kItem, stride * kItem, pace};
      multiply_panel<true, T>(part, {first, stride, round_up(part.inputs, 2), copy, ahead});
    }
  }
}

// A row of Product::x: `size` values times `scale`, then zeros.
template <typename T>
STEERX_INLINE void stage_row(const T* from, int64_t size, float scale, float* to) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) store(to + i, load(from + i) * scale);
  for (; i < size; ++i) to[i] = to_float(from[i]) * scale;
  for (; i % (2 * kLanes) != 0; ++i) to[i] = 0.0f;
}

// to[i] = value(i, read) for a vector at a time, where read(pointer) loads only lanes below `size`.
template <typename T, typename Value>
STEERX_INLINE void store_row(T* to, int64_t size, Value value) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) store(to + i, value(i, [](const T* from) { return load(from); }));
  if (i == size) return;
  store_partial(to + i, value(i, [=](const T* from) { return load_partial(from, size - i); }), size - i);
}

}  // namespace
}  // namespace steerx::cpu
