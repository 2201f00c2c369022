// One thread's block of linear.cpp.
#pragma once

#include "linear_tiles.h"

namespace steerx::cpu {
namespace {

// At most kBlockRows x kBlockOutputs results.
template <typename T>
void linear_outputs(const LinearArgs& args, Span rows, Span outputs, float* scratch) {
  const int64_t chunks = divide_up(args.inputs, kBlockInputs), stride = args.weight_stride;
  const int64_t x_stride = padded_stride(smaller(args.inputs, kBlockInputs));
  const int64_t sums_stride = padded_stride(outputs.size);
  const T* x = static_cast<const T*>(args.x) + rows.begin * args.inputs;
  const T* weight = static_cast<const T*>(args.weight);
  float* sums = scratch + rows.size * x_stride;
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const Span inputs = piece(args.inputs, kTileFloats, chunks, chunk);
    for (int64_t row = 0; row < rows.size; ++row) {
      stage_row(x + row * args.inputs + inputs.begin, inputs.size, 1.0f, scratch + row * x_stride);
    }
    const bool more = chunk > 0;
    const Product product{scratch, x_stride, sums, sums_stride, rows.size, inputs.size, outputs.size, more};
    if (args.transposed) {
      multiply_transposed(product, weight + inputs.begin * stride + outputs.begin, stride);
    } else {
      multiply(product, weight + outputs.begin * stride + inputs.begin, stride);
    }
  }
  const T* bias = args.bias ? static_cast<const T*>(args.bias) + outputs.begin : nullptr;
  T* out = static_cast<T*>(args.out) + rows.begin * args.outputs + outputs.begin;
  for (int64_t row = 0; row < rows.size; ++row) {
    store_row(out + row * args.outputs, outputs.size, [=](int64_t i, auto read) {
      const Vec sum = load(sums + row * sums_stride + i);
      return bias ? sum + read(bias + i) : sum;
    });
  }
}

void linear_block(const LinearArgs& args, Span rows, Span outputs, float* scratch) {
  const int64_t chunks = divide_up(outputs.size, kBlockOutputs);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    Span some = piece(outputs.size, kTileFloats, chunks, chunk);
    some.begin += outputs.begin;
    with_dtype(args.dtype, [&](auto zero) { linear_outputs<decltype(zero)>(args, rows, some, scratch); });
  }
}

}  // namespace
}  // namespace steerx::cpu
