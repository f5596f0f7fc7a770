"""Take the few files that are used from SGLang's wheel, and import them without the rest.

The wheel is 46 MiB. This makes a small copy that serves as well:

    python -m benchmarks.peers.sglang.wheel sglang-1.0.1-*.whl trimmed.whl
"""

import argparse
import functools
import importlib.util
import io
import sys
import zipfile
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from moe_jax.files import is_stream, user_path, write_whole

VERSION = "1.0.1"
TUNING = "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config"
KERNELS = "sglang.kernels.ops.moe.fused_moe_triton_kernels"
_MODULES = ("sglang.kernels.numerics", "sglang.kernels.ops.quantization.fp8_utils")
CONFIG_DIR = "sglang/srt/layers/moe/moe_runner/triton_utils/configs"


def _source_path(module: str) -> str:
    return module.replace(".", "/") + ".py"


def _used_members(wheel: zipfile.ZipFile) -> list[str]:
    names = wheel.namelist()
    metadata = f"sglang-{VERSION}.dist-info/"
    if not any(name.startswith(metadata) for name in names):
        raise ValueError(f"{wheel.filename} is not a wheel of sglang {VERSION}")
    sources = [_source_path(module) for module in (*_MODULES, TUNING, KERNELS)]
    prefixes = (*sources, CONFIG_DIR, metadata + "METADATA", metadata + "licenses")
    return [name for name in names if name.startswith(prefixes)]


def trim(wheel: zipfile.ZipFile, target: Path) -> None:
    members, content = _used_members(wheel), io.BytesIO()
    if not is_stream(target) and target.exists() and target.stat().st_size:
        with zipfile.ZipFile(target) as old:
            if set(old.namelist()) != set(members):
                raise ValueError(f"{target} exists, and is no trimmed wheel")
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in members:
            archive.writestr(name, wheel.read(name))
    write_whole(target, content.getvalue())


def unpack(path: Path, root: Path) -> None:
    with zipfile.ZipFile(path) as wheel:
        wheel.extractall(root, _used_members(wheel))


def _install_stand_ins(pdl: bool) -> None:
    """Answer the kernel modules' imports as a Hopper machine with default settings would."""

    def yes() -> bool:
        return True

    def no() -> bool:
        return False

    settings = SimpleNamespace(deterministic=SimpleNamespace(enable_deterministic_inference=False))
    stand_ins: dict[str, dict[str, Any]] = {
        "kernels.arch": {},
        "kernels.jit.utils": {"is_arch_support_pdl": lambda: pdl},
        "kernels.ops.quantization.fp8_kernel": {},
        "kernels.ops.quantization.int8_kernel": {},
        "srt.batch_invariant_ops": {"is_batch_invariant_mode_enabled": no},
        "srt.environ": {"envs": SimpleNamespace(SGLANG_USE_AITER=SimpleNamespace(get=no))},
        "srt.layers.moe.utils": {"get_moe_padding_size": lambda use_aiter: 0},
        "srt.runtime_context": {"get_exec": lambda: settings},
        "srt.utils": {"is_cuda": yes, "is_sm90_supported": yes, "is_hip": no, "is_xpu": no},
    }

    def unused(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.Mock(side_effect=NotImplementedError(f"no stand-in for SGLang's {name}"))

    for name, attributes in stand_ins.items():
        module = ModuleType(f"sglang.{name}")
        vars(module).update(attributes, __getattr__=unused)
        sys.modules[module.__name__] = module


@functools.cache
def load(root: Path, pdl: bool) -> None:
    """Import SGLang's kernel and tuning modules from an unpacked wheel, and nothing else."""
    _install_stand_ins(pdl)
    for name in (*_MODULES, TUNING, KERNELS):
        spec = importlib.util.spec_from_file_location(name, root / _source_path(name))
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=f"Trim the wheel of sglang {VERSION}.")
    parser.add_argument("wheel", type=Path)
    parser.add_argument("target", type=Path)
    args = parser.parse_args()
    try:
        with zipfile.ZipFile(user_path(args.wheel)) as wheel:
            trim(wheel, user_path(args.target))
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        parser.error(f"cannot trim {args.wheel}: {error}")


if __name__ == "__main__":
    main()
