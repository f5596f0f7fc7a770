from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "moe_jax"


def test_only_the_mosaic_backend_names_its_gpu():
    lines = [
        (path.name, line.strip())
        for path in PACKAGE.rglob("*.py")
        if not path.is_relative_to(PACKAGE / "backends/mosaic")
        for line in path.read_text("utf-8").splitlines()
        if "hopper" in line.lower()
    ]

    assert lines == [("device.py", "def is_hopper(self) -> bool:")]  # Outside backends use it.
