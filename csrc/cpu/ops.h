// The CPU ops: each shares its work among `threads` and calls the kernels of one instruction set.
#pragma once

#include "kernels.h"

namespace steerx::cpu {

void select_candidates(const Kernels& kernels, const SelectArgs& args, int threads);
void candidate_margins(const Kernels& kernels, const MarginsArgs& args, int threads);
void shift_logits(const Kernels& kernels, const ShiftArgs& args, int threads);
void head_shift(const Kernels& kernels, const HeadArgs& args, int threads);
void sae_encode(const Kernels& kernels, const SaeEncodeArgs& args, int threads);
void sae_decode(const Kernels& kernels, const SaeDecodeArgs& args, int threads);
void linear(const Kernels& kernels, const LinearArgs& args, int threads);
void sibling_attention(const Kernels& kernels, const AttentionArgs& args, int threads);

// For an output that is about to be written.
void prefer_huge_pages(void* memory, int64_t bytes);

}  // namespace steerx::cpu
