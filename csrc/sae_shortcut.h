// The eager route for sae_decode, in the manner of shortcut.h: one token's rows take microseconds to add up.
#pragma once

#include "shortcut.h"

namespace steerx::shortcut {

// For ids of shape [slots], [tokens, slots] or [batch, tokens, slots].
inline py::object sae_decode(py::handle launch, py::handle ids_tensor, py::handle values_tensor,
                             py::handle counts_tensor, py::handle size, py::handle weight_tensor,
                             py::handle bias) {
  const Torch& t = torch();
  const Plain ids(ids_tensor), values(values_tensor), counts(counts_tensor), weight(weight_tensor);
  if (ids.rank < 1 || !weight.leads(2) || !weight.contiguous) return py::none();
  const auto like_ids = [&](const Plain& other, int rank, py::handle dtype) {
    return other.rank == rank && std::equal(&ids.sizes[0], &ids.sizes[0] + rank, &other.sizes[0]) &&
           other.contiguous && other.dtype.is(dtype) && other.device.equal(weight.device);
  };
  const int64_t latents = weight.sizes[0], width = weight.sizes[1], slots = ids.sizes[ids.rank - 1];
  const bool fits = like_ids(ids, ids.rank, t.int64) && like_ids(values, ids.rank, t.float32) &&
                    like_ids(counts, ids.rank - 1, t.int32) && size.equal(py::int_(latents)) &&
                    (bias.is_none() || Plain(bias).is({width}, weight.dtype, weight));
  if (!fits) return py::none();
  const int64_t batch = ids.rank > 1 ? ids.sizes[0] : 1, tokens = ids.rank > 2 ? ids.sizes[1] : 1;
  if (batch == 0 || tokens == 0) return py::none();
  py::object out = ids.rank == 1   ? empty(weight.dtype, weight, width)
                   : ids.rank == 2 ? empty(weight.dtype, weight, batch, width)
                                   : empty(weight.dtype, weight, batch, tokens, width);
  static const py::handle name = Torch::intern("sae_decode");
  launch(name, py::make_tuple(ids_tensor, values_tensor, counts_tensor, batch * tokens, slots, weight_tensor,
                              bias, weight.dtype_code(), latents, width, out));
  return out;
}

}  // namespace steerx::shortcut
