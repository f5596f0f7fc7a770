"""Have PEFT make the adapters in adapters/, each for a checkpoint in fixtures/.

    python -m tests.checkpoints.make_adapter_fixtures [CASE...]    # needs transformers and peft

    adapter_config.json, adapter_model.safetensors
    expected.safetensors    x, token_ids and the adapted block's y; its `base` as metadata

The cases that begin with "old_" need peft 0.18.1, and are made only when they are named.
"""

import shutil
import sys
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints.make_fixtures import CASES, FIXTURES, build, compute, moe_parts

FOLDER = Path(__file__).parent / "adapters"
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
PROJECTIONS = ["gate_proj", "up_proj", "down_proj"]

# The base, PEFT's settings, and the names of the matrices if each expert is to have its own.
ADAPTERS = {
    "stacks": ("granitemoe", {"target_parameters": STACKS}),
    "old_stacks": ("granitemoe", {"target_parameters": STACKS}),
    "square_stack": ("granitemoe", {"target_parameters": STACKS[:1], "r": 1}),
    "down_stack": ("mixtral", {"target_parameters": STACKS[1:], "use_rslora": True}),
    "interleaved": ("gpt_oss", {"target_parameters": STACKS}),
    "inputs_first": (
        "llama4",
        {"target_parameters": STACKS, "target_modules": r".*shared_expert\..*_proj"},
    ),
    "no_gate": (
        "nemotron_h",
        {
            "target_parameters": ["experts.up_proj", "experts.down_proj"],
            "target_modules": ["shared_experts.up_proj"],
        },
    ),
    "joined_shared": ("granitemoeshared", {"target_modules": ["input_linear", "output_linear"]}),
    "patterns": (
        "qwen2_moe",
        {
            "target_modules": ["q_proj", *PROJECTIONS],
            "rank_pattern": {r"shared_expert\.gate_proj": 1, "layers.3.mlp.experts.down_proj": 3},
            "alpha_pattern": {"shared_expert.(up|down)_proj": 7.5, "layers.2.mlp.down_proj": 1},
            "use_rslora": True,
        },
    ),
    "matrices": (
        "qwen2_moe",
        {
            "target_modules": PROJECTIONS,
            "rank_pattern": {"experts.1.up_proj": 3, "down_proj": 1},
            "alpha_pattern": {r"experts\.1\d\..*": 8},
        },
        PROJECTIONS,
    ),
    "some_matrices": ("mixtral", {"target_modules": r".*experts\.[0-7]\.w3"}, ["w1", "w3", "w2"]),
}


class OneByOne(torch.nn.ModuleList):
    """Experts as transformers 4 held them, with a linear module for each matrix."""

    def __init__(self, stacked, names):
        super().__init__()
        self.names = names
        for gate_up, down in zip(stacked.gate_up_proj, stacked.down_proj, strict=True):
            self.append(torch.nn.ModuleDict())
            for name, weight in zip(names, [*gate_up.chunk(2), down], strict=True):
                self[-1][name] = torch.nn.Linear(*weight.shape[::-1], bias=False)
                self[-1][name].weight.copy_(weight)

    def forward(self, x, ids, weights):
        y = torch.zeros_like(x)
        for number, expert in enumerate(self):
            gate, up, down = (expert[name] for name in self.names)
            share = (weights * (ids == number)).sum(-1, keepdim=True)
            y += share * down(torch.nn.functional.silu(gate(x)) * up(x))
        return y


def layer_alone(name, one_by_one):
    """A model whose other layers are empty, and whose block has the fixture's weights."""
    case, model = CASES[name], build(CASES[name])
    first = next(iter(moe_parts(model)[case.layer]))
    layers = model.get_submodule(first.partition(f".{case.layer}.")[0])
    for number in set(range(len(layers))) - {case.layer}:
        layers[number] = torch.nn.Identity()
    layers.to_empty(device="cpu").float()
    files = [FIXTURES / name / f"{file}.safetensors" for file in ("stacked", "model")]
    weights = load_file(next(filter(Path.exists, files)))
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    if one_by_one:
        block = model.get_submodule(first)
        block.experts = OneByOne(block.experts, one_by_one)
        model.config.model_type = "llama"  # Or PEFT would look for stacks.
    return model.eval()


@torch.no_grad()
def make(folder, base, settings, one_by_one=None):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": [], **settings})
    model = peft.get_peft_model(layer_alone(base, one_by_one), config)
    for name, factor in model.named_parameters():
        if "lora_" in name:
            factor.copy_(0.3 * torch.randn_like(factor))
    model.save_pretrained(folder)
    (folder / "README.md").unlink()

    case, expected = CASES[base], load_file(FIXTURES / base / "expected.safetensors")
    parts = moe_parts(model.get_base_model())[case.layer]
    expected["y"] = compute(case, parts, expected["x"], expected["token_ids"])
    save_file(expected, folder / "expected.safetensors", {"base": base})


if __name__ == "__main__":
    for name in sys.argv[1:] or [name for name in ADAPTERS if not name.startswith("old_")]:
        print(name, flush=True)
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        make(FOLDER / name, *ADAPTERS[name])
