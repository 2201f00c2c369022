// Compiled once for each instruction set: with STEERX_AVX512, with STEERX_AVX2, and with neither.
//
// Everything included here must have internal linkage, so no standard library templates: the linker keeps
// one copy of a shared inline function, and it could be the AVX-512 one.
#include "attention_simd.h"
#include "candidate_margins_simd.h"
#include "head_shift_simd.h"
#include "kernels.h"
#include "linear_simd.h"
#include "sae_simd.h"
#include "select_candidates_simd.h"
#include "shift_logits_simd.h"

#if defined(STEERX_AVX512)
#define STEERX_KERNELS steerx_avx512_kernels
#elif defined(STEERX_AVX2)
#define STEERX_KERNELS steerx_avx2_kernels
#else
#define STEERX_KERNELS steerx_portable_kernels
#endif

namespace steerx::cpu {
namespace {

constexpr Kernels make_table() {
  Kernels table{};
  table.group_maxima = group_maxima;
  table.widen_padded = widen_padded;
  table.count_above = count_above;
  table.collect_above = collect_above;
  table.total_mass = total_mass;
  table.dot_products = dot_products;
  table.head_values = head_values;
  table.ban = ban;
  table.sae_collect = sae_collect;
  table.sae_sum = sae_sum;
  table.values_to_shifts = values_to_shifts;
  table.linear_block = linear_block;
  table.attend_to_prefix = attend_to_prefix;
  table.merge_attention = merge_attention;
  return table;
}

// A constant, so that loading the library runs none of this file's instructions.
constexpr Kernels kTable = make_table();

}  // namespace
}  // namespace steerx::cpu

const steerx::cpu::Kernels* STEERX_KERNELS() { return &steerx::cpu::kTable; }
