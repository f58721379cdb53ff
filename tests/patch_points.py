"""Locates the registered patch points in vLLM's source, without importing vLLM.

`python -m tests.patch_points` records the installed version's fingerprints as reviewed.
"""

import ast
import hashlib
import json
from functools import cache, lru_cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

from groundsteer.vllm_adapter.patch_points import PATCH_POINTS

FINGERPRINT_FILE = Path(__file__).with_suffix(".json")
SITE_PACKAGES = Path(find_spec("vllm").origin).parent.parent
FUNCTION_NODES = ast.FunctionDef | ast.AsyncFunctionDef
DEFINITION_NODES = FUNCTION_NODES | ast.ClassDef
ASSIGNMENT_NODES = ast.Assign | ast.AnnAssign | ast.AugAssign | ast.TypeAlias


def find_module_file(module):
    """Return the source file of a vLLM module, or None."""
    path = SITE_PACKAGES.joinpath(*module.split("."))
    candidates = (path / "__init__.py", path.with_suffix(".py")) if module.split(".")[0] == "vllm" else ()
    return next((file for file in candidates if file.is_file()), None)


def read_source(module):
    file = find_module_file(module)
    return file.read_text() if file else ""


@cache
def list_modules():
    paths = (file.relative_to(SITE_PACKAGES) for file in sorted(SITE_PACKAGES.glob("vllm/**/*.py")))
    return [".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in paths]


parse_source = lru_cache(maxsize=32)(ast.parse)


def walk_scope(scope):
    """Yield the nodes of a module or class body, including conditional ones, but not of nested scopes."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, DEFINITION_NODES | ast.expr):
            yield from walk_scope(node)


def list_imports(module):
    """Yield (source module, imported name, bound name) for each top-level `from ... import`."""
    for node in walk_scope(parse_source(read_source(module))):
        if isinstance(node, ast.ImportFrom):
            is_package = find_module_file(module).name == "__init__.py"
            package = module if is_package else module.rpartition(".")[0]
            source_module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((source_module, alias.name, alias.asname or alias.name) for alias in node.names)


def find_assignments(nodes, target_type, name):
    """Return the statements among `nodes` that assign `name`, as an ast.Name or an ast.Attribute."""
    return [
        node
        for node in nodes
        if isinstance(node, ASSIGNMENT_NODES)
        and any(
            isinstance(target, target_type)
            and isinstance(target.ctx, ast.Store)
            and ast.unparse(target).rpartition(".")[2] == name
            for target in ast.walk(node)
        )
    ]


def find_in_scope(scope, name):
    """Return the statements of a module or class body that define `name`, including overloads."""
    nodes = list(walk_scope(scope))
    definitions = [node for node in nodes if isinstance(node, DEFINITION_NODES) and node.name == name]
    return definitions + find_assignments(nodes, ast.Name, name)


def find_global(module, name):
    """Return (defining module, statements) for a module's global, following imports."""
    if statements := find_in_scope(parse_source(read_source(module)), name):
        return module, statements
    for source_module, imported_name, bound_name in list_imports(module):
        if bound_name in (name, "*"):
            definition = find_global(source_module, name if bound_name == "*" else imported_name)
            if definition[1]:
                return definition
    return module, []


def find_member(scope, name):
    """Return the statements that define `name` in `scope`, or that assign an attribute of that name."""
    return find_in_scope(scope, name) + find_assignments(ast.walk(scope), ast.Attribute, name)


def find_definition(owner, name):
    """Return (defining module, statements) for `name` in `owner`, a module or a class."""
    if find_module_file(owner):
        module, statements = find_global(owner, name)
        return module, statements or find_member(parse_source(read_source(owner)), name)
    module, classes = find_global(*owner.rsplit(".", 1))
    return module, [statement for node in classes for statement in find_member(node, name)]


def list_ancestors(module, class_name):
    """Yield the `ast.ClassDef` of a vLLM class and of its base classes in vLLM."""
    module, statements = find_global(module, class_name)
    for node in statements:
        if isinstance(node, ast.ClassDef):
            yield node
            for base in node.bases:
                yield from list_ancestors(module, ast.unparse(base).partition("[")[0])


def find_bindings(module, name):
    """Return (importer, bound name) for each vLLM module that copies `module.name` when it is imported."""
    bindings = set()
    for importer in list_modules():
        source = read_source(importer)
        if name in source or "import *" in source:
            for source_module, imported_name, bound_name in list_imports(importer):
                if source_module == module and imported_name in (name, "*"):
                    binding = importer, name if bound_name == "*" else bound_name
                    bindings |= {binding} | find_bindings(*binding)
    return bindings


def compute_fingerprint(owner, name):
    """Hash the source lines that define `name` in `owner`, with decorators. Return None if there are none."""
    module, statements = find_definition(owner, name)
    source_lines, lines = read_source(module).splitlines(), []
    for node in statements:
        first_line = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        lines += source_lines[first_line - 1 : node.end_lineno]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:12] if lines else None


def compute_fingerprints():
    return {
        f"{point.owner}.{name}": compute_fingerprint(point.owner, name)
        for point in PATCH_POINTS
        for name in point.names
    }


if __name__ == "__main__":
    FINGERPRINT_FILE.write_text(json.dumps(compute_fingerprints(), indent=2, sort_keys=True) + "\n")
