"""Imports go one way, as docs/architecture.md draws them."""

import ast
import subprocess
import sys

import pytest
from support import ROOT

PACKAGE = ROOT / "d3gen"
# A package may import only from the layers before its own.
LAYERS = [
    {"errors"},
    {"utils"},
    {"records"},
    {"kernels", "answers", "power", "demo"},
    {"models"},
    {"engine", "problems"},
    {"config"},
    {"run"},
    {"evaluation", "export", "training"},
    {"bench"},
    {"doctor", "report"},
    {"api"},
    {"commands"},
    {"cli", "__init__"},
    {"__main__"},
]
RUN_LAYERS = [
    {"run.storage"},
    {"run.reading"},
    {"run.selection"},
    {"run.metrics"},
    {"run.job"},
    {"run.operations"},
    {"run.coordinator", "run.signals", "run.work_queue"},
    {"run.worker"},
    {"run.launch"},
]
# `Run` offers tables and notebook display as methods, and imports their implementation on first use.
UPWARD_IMPORTS = [(PACKAGE / "run" / "reading.py", "api.views.RunViews")]
WORKER_MODULES = set().union(*RUN_LAYERS[4:])
FORBIDDEN_IMPORTS = {
    "engine": {"answers", "power"},
    "export": WORKER_MODULES,
    "report": WORKER_MODULES,
    "training": WORKER_MODULES,
}
TORCH_FREE_MODULES = {
    "engine.scheduler",
    "export.exporter",
    "models.checkpoint",
    "report.html",
    "run.operations.status",
    "run.operations.verify",
}


def find_sources(module):
    """The source files of a module or package, named relative to `d3gen`."""
    path = PACKAGE.joinpath(*module.split("."))
    return [*path.rglob("*.py"), *path.parent.glob(f"{path.name}.py")]


def find_imports(module):
    """(source file, imported name relative to `d3gen`) for every internal import of a module or package."""
    for path in find_sources(module):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = (prefix + alias.name for alias in node.names)
                yield from (
                    (path, name.removeprefix("d3gen.")) for name in names if name.startswith("d3gen.")
                )


def find_violations(module, forbidden_modules):
    prefixes = tuple(f"{name}." for name in forbidden_modules)
    imports = [item for item in find_imports(module) if item not in UPWARD_IMPORTS]
    return [(path, name) for path, name in imports if f"{name}.".startswith(prefixes)]


def test_every_named_module_exists():
    modules = set().union(
        *LAYERS, *RUN_LAYERS, FORBIDDEN_IMPORTS, *FORBIDDEN_IMPORTS.values(), TORCH_FREE_MODULES
    )
    assert not [module for module in modules if not find_sources(module)]


def test_every_top_level_module_has_a_layer():
    modules = {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    assert modules == set().union(*LAYERS)


@pytest.mark.parametrize("layers", [LAYERS, RUN_LAYERS], ids=["d3gen", "run"])
def test_each_package_imports_only_from_earlier_layers(layers):
    assert find_violations(
        max(layers[-3]) if layers is LAYERS else "run.worker", set().union(*layers[:-3])
    ), "allowed imports must be visible"
    for index, layer in enumerate(layers):
        for module in layer:
            assert not find_violations(module, set().union(*layers[index:]) - {module})


@pytest.mark.parametrize("module", FORBIDDEN_IMPORTS)
def test_forbidden_imports_are_absent(module):
    assert not find_violations(module, FORBIDDEN_IMPORTS[module])


def test_modules_that_run_no_model_do_not_import_torch():
    script = f"""
import importlib, sys, d3gen.cli
for module in {sorted(TORCH_FREE_MODULES)}:
    importlib.import_module("d3gen." + module)
d3gen.cli.build_app()
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
