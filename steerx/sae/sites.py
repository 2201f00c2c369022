"""From other tools' names for a place in a model to a Site."""

import re

from steerx.hf.structure import Site

# TransformerLens's names, then the paths of transformers' modules.
_OUTPUT = re.compile(
    r"blocks\.(\d+)\.hook_(?:resid_post|out)|(?:\w+\.)*(?:layers|h|blocks)[._](\d+)(?:\.output)?"
)
_INPUT = re.compile(r"blocks\.(\d+)\.hook_(?:resid_pre|in)")
_OTHER_TOWER = re.compile(r"vision|visual|audio|encoder")
_OUTSIDE_BLOCKS = ("embed_tokens", "embed_in", "wte", "norm", "ln_f", "final_layer_norm")


def site_of(hook: str) -> Site:
    if (match := _OUTPUT.fullmatch(hook)) and not _OTHER_TOWER.search(hook):
        return Site("block_output", int(match[1] or match[2]))
    if match := _INPUT.fullmatch(hook):
        block = int(match[1])
        return Site("block_output", block - 1) if block else Site("block_input", 0)
    raise ValueError(f"the site {hook!r} is not supported: only the residual stream between blocks is")


def is_hook(folder_name: str) -> bool:
    """Whether a folder is named after a place in a model, supported or not."""
    inside_block = re.search(r"(?:layers|\bh|blocks)[._]\d+\.\w", folder_name)
    return bool(inside_block or _OUTPUT.fullmatch(folder_name) or folder_name in _OUTSIDE_BLOCKS)


def resolve_site(hook: str | None, layer: int | None) -> Site:
    """The site of the checkpoint's hook or, without one, of the caller's layer."""
    if hook is None:
        if layer is None:
            raise ValueError("neither its files nor its folder's name tell the layer; pass layer=")
        return Site("block_output", layer)
    site = site_of(hook)
    if layer is not None and site != Site("block_output", layer):
        raise ValueError(f"layer={layer} contradicts its site {hook!r}")
    return site
