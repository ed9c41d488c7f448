import ast
import os
import subprocess
import sys
import zipfile
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import surgseg
from surgseg.inference.results import read_summary

ROOT = Path(__file__).parent.parent
LAYERS = [
    ["__main__"],
    ["cli"],
    ["experiments", "adaptation", "evaluation"],
    ["inference", "training"],
    ["registry", "data"],
    ["models"],
    ["ood"],
    ["nets", "metrics", "context", "transforms"],
    ["compat", "annotations"],
    ["zoo"],
    ["media", "trials"],
    ["utils"],
]
"""A package imports only from the layers below its own."""


def run_python(code, **options):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture(scope="module")
def import_graph():
    """The surgseg modules that each one imports, including imports in functions and under TYPE_CHECKING."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "surgseg").rglob("*.py")
    }
    del paths["surgseg"]  # it defines constants, and exports the public names lazily
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                submodules = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in paths else node.module for name in submodules}
    return {module: imported & paths.keys() for module, imported in graph.items()}


def test_imports_follow_layers(import_graph):
    depths = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}
    for module, imported_modules in import_graph.items():
        package = module.split(".")[1]
        for imported_package in {name.split(".")[1] for name in imported_modules} - {package}:
            assert depths[imported_package] > depths[package], f"{module} imports surgseg.{imported_package}"


def test_imports_have_no_cycle(import_graph):
    assert set(TopologicalSorter(import_graph).static_order()) == set(import_graph)  # a cycle raises CycleError


@pytest.mark.parametrize(
    "code",
    [
        "import surgseg.context as c; c.ContextInferencer('suturing')",
        "import surgseg.cli; surgseg.cli.build_parser().format_help()",
        "import surgseg.cli; surgseg.cli.main(['zoo'])",
    ],
)
def test_lightweight_entry_point_does_not_import_torch(code):
    assert run_python(f"{code}; import sys; print('torch' in sys.modules)").endswith("False\n")


def test_wheel_runs_demo_offline(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    assert wheel.stat().st_size < 70e6
    assert not (tmp_path / "site/zoo").exists()
    code = """
import sys
def block_network(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        print("NETWORK")
        raise OSError
sys.addaudithook(block_network)
import surgseg.cli
assert surgseg.cli.main(["demo"]) == 0
print(surgseg.ZOO, [name for name in sys.modules if "openvino_telemetry" in name])
"""
    output = run_python(code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert "synthetic" in output
    assert "NETWORK" not in output
    assert output.endswith(f"{tmp_path}/site/surgseg/zoo []\n")
    assert read_summary(tmp_path / "demo")["agreement"]["paper"] > 0.7


def test_version_option_prints_package_version():
    assert surgseg.__version__ in run_python("import surgseg.cli; surgseg.cli.main(['--version'])")
