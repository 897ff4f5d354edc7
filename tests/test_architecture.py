import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import mapper
from mapper.kernel import kernel

ROOT = Path(__file__).parents[1]
# From the top down, as the architecture's own table lists them.
PACKAGES = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (".".join(filter(None, [getattr(node, "module", ""), name.name])) for name in node.names)


def level(parts):
    return PACKAGES.index(parts[0]) if parts[0] in PACKAGES else len(PACKAGES)


def test_a_package_imports_only_from_those_below_it():
    source = ROOT / "mapper"
    assert sorted(PACKAGES) == sorted(file.parent.name for file in source.glob("*/__init__.py"))
    upward = [
        (str(file), name)
        for file in set(source.rglob("*.py")) - set(source.glob("__*.py"))
        for name in imported(file)
        if name.startswith("mapper.") and level(name.split(".")[1:]) < level(file.relative_to(source).parts)
    ]
    assert not upward


def test_every_public_function_has_a_signature_that_tools_can_read():
    functions = list(filter(inspect.isfunction, (getattr(mapper, name) for name in mapper.__all__)))
    assert mapper.map in functions
    assert all(inspect.signature(function).parameters for function in functions)


def test_the_gpu_check_needs_no_library_for_lidar_or_rasters():
    absent = ["distributed", "fsspec", "laspy", "pydantic", "pyproj", "rasterio", "shapely", "xarray"]
    collect = ["--collect-only", "-p", "no:zarr", "tests/gpu", "tests/test_network_parity.py"]
    script = (
        f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); sys.path[:0] = ['tests', 'benchmarks']; "
        f"assert not pytest.main({collect}); import gpu_speed"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_kernel_runs_where_it_cannot_be_cached():
    assert kernel(eval("lambda x: 2 * x"))(21) == 42
