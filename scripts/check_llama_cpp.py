"""Check that llama.cpp, given an exported control vector, moves the logits as steerx's hook does.

    python scripts/check_llama_cpp.py PATH/TO/llama-debug

It writes a tiny random Llama as a GGUF model. Nothing is downloaded.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from steerx import SteeringVector

TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
WIDTH, DEPTH, HEADS = 64, 4, 4
STRENGTH = 3.0
TOLERANCE = 0.01  # of the vector's effect


def write_model(model: LlamaForCausalLM, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(model.config.max_position_embeddings)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(DEPTH)
    writer.add_feed_forward_length(model.config.intermediate_size)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(model.config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, DEPTH)
    for name, weight in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring features, not halves
            weight = weight.view(HEADS, 2, -1, WIDTH).transpose(1, 2).reshape(WIDTH, WIDTH)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run_llama_cpp(program: str, folder: Path, *options: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The prompt's ids ``[1, T]`` and the last position's logits."""
    command = [program, "-m", folder / "model.gguf", "-p", "Hello", "-t", "1", "-fa", "off"]
    command += ["-ctk", "f32", "-ctv", "f32", "--save-logits", "--logits-output-dir", folder, *options]
    subprocess.run(command, check=True, capture_output=True)
    ids = np.fromfile(folder / "llamacpp-model-tokens.bin", np.int32)
    logits = np.fromfile(folder / "llamacpp-model.bin", np.float32)
    return torch.from_numpy(ids).long()[None], torch.from_numpy(logits)


@torch.no_grad()
def main(program: str, folder: Path) -> bool:
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": HEADS}
    config = LlamaConfig(vocab_size=len(TOKENS), intermediate_size=128, initializer_range=0.1, **sizes)
    model = LlamaForCausalLM(config).eval()
    write_model(model, folder / "model.gguf")
    ids, their_plain = run_llama_cpp(program, folder)
    our_plain, agree = model(ids).logits[0, -1], True
    print(f"no vector: logits differ by {(their_plain - our_plain).abs().max():.1e}")
    for blocks in ([1], [2], [DEPTH - 1], [1, 2, 3]):
        vector = SteeringVector({block: torch.randn(WIDTH) / WIDTH**0.5 for block in blocks})
        vector.save(folder / "vector.gguf", strength=STRENGTH)
        _, theirs = run_llama_cpp(program, folder, "--control-vector", str(folder / "vector.gguf"))
        with vector.apply(model, STRENGTH):
            ours = model(ids).logits[0, -1]
        effect, error = (ours - our_plain).abs().max(), (theirs - ours).abs().max()
        print(f"blocks {blocks}: logits move by {effect:.2f} and differ by {error:.1e}")
        agree &= bool(error < TOLERANCE * effect)
    return agree


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(sys.argv[1], Path(scratch)) else "llama.cpp and steerx disagree")
