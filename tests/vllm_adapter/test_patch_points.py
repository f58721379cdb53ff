"""Reports what an upgrade of vLLM has changed among the internals that groundsteer depends on."""

import ast
import json
import re
from pathlib import Path

import pytest

import groundsteer
from groundsteer.vllm_adapter.patch_points import PATCH_POINTS
from tests import patch_points

PACKAGE_DIRECTORY = Path(groundsteer.__file__).parent
SCHEDULER = "vllm.v1.core.sched.scheduler"
NAMEDTUPLE_MEMBERS = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
# Attributes that groundsteer adds to vLLM's objects, and whose names unrelated vLLM classes also use.
ADDED_ATTRIBUTES = {"_checked"}


def find_nodes(tree, node_type):
    return [node for node in ast.walk(tree) if isinstance(node, node_type)]


def list_vllm_imports(tree):
    """Return (module, alias) for each name that `tree` imports from vLLM."""
    imports = [node for node in find_nodes(tree, ast.ImportFrom) if node.module.split(".")[0] == "vllm"]
    return [(node.module, alias) for node in imports for alias in node.names]


def list_defined_members(tree):
    """Return the names of the functions, classes, variables and attributes of `self` that `tree` defines."""
    names = {node.name for node in find_nodes(tree, patch_points.DEFINITION_NODES)}
    names |= {node.id for node in find_nodes(tree, ast.Name) if isinstance(node.ctx, ast.Store)}
    return names | {
        node.attr
        for node in find_nodes(tree, ast.Attribute)
        if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def find_private_vllm_names(source):
    """Return the private names that `source` reads, imports, overrides or looks up by string in vLLM."""
    tree = ast.parse(source)
    imports = list_vllm_imports(tree)
    attributes = [
        node for node in find_nodes(tree, ast.Attribute) if not ast.unparse(node).startswith("torch.")
    ]
    names = {node.attr for node in attributes} - list_defined_members(tree) - NAMEDTUPLE_MEMBERS
    names |= {alias.name for _, alias in imports}

    # A member that a subclass defines is vLLM's if a base class in vLLM defines it too.
    imported = {alias.asname or alias.name: (module, alias.name) for module, alias in imports}
    for class_node in find_nodes(tree, ast.ClassDef):
        members = set(filter(is_private, list_defined_members(class_node)))
        for base in class_node.bases:
            root, *path = ast.unparse(base).partition("[")[0].split(".")
            if root in imported:
                qualified_name = ".".join([*imported[root], *path])
                for ancestor in patch_points.list_ancestors(*qualified_name.rsplit(".", 1)):
                    names |= {name for name in members if patch_points.find_member(ancestor, name)}

    # A string counts if vLLM defines a function or assigns an attribute of that name.
    strings = {node.value for node in find_nodes(tree, ast.Constant) if isinstance(node.value, str)}
    for string in filter(is_private, strings - names - ADDED_ATTRIBUTES):
        sources = map(patch_points.read_source, patch_points.list_modules())
        if any(f"def {string}(" in text or re.search(rf"self\.{string}\b", text) for text in sources):
            names.add(string)
    return set(filter(is_private, names))


def test_patch_points_exist_and_match_the_reviewed_fingerprints():
    fingerprints = patch_points.compute_fingerprints()
    assert [name for name, fingerprint in fingerprints.items() if fingerprint is None] == []
    assert fingerprints == json.loads(patch_points.FINGERPRINT_FILE.read_text())


@pytest.mark.parametrize(
    ("owner", "name", "old", "new"),
    [
        (f"{SCHEDULER}.Scheduler", "_preempt_request", "def _preempt_request(", "def _preempt_request(x,"),
        ("vllm.v1.request.Request", "_output_token_ids", "_token_ids: list[int] = []", "_token_ids = ()"),
        (
            "vllm.compilation.decorators",
            "do_not_compile",
            "self.do_not_compile = ",
            "self.do_not_compile = not ",
        ),
        (
            "vllm.multimodal.cache.factories",
            "LruKeyReplicatedSenderCache",
            "def touch_sender_cache_item(",
            "def touch_sender_cache_item(x,",
        ),
    ],
    ids=["method", "attribute", "attribute assigned by a decorator", "imported class"],
)
def test_fingerprint_changes_with_the_definition(monkeypatch, owner, name, old, new):
    read_source, original = patch_points.read_source, patch_points.compute_fingerprint(owner, name)
    monkeypatch.setattr(patch_points, "read_source", lambda module: read_source(module).replace(old, new))
    assert patch_points.compute_fingerprint(owner, name) not in (original, None)

    # A comment that mentions a removed name is not a definition.
    monkeypatch.setattr(
        patch_points,
        "read_source",
        lambda module: f"# {name}\n" + read_source(module).replace(name, "renamed"),
    )
    assert patch_points.compute_fingerprint(owner, name) is None


def test_every_name_imported_from_vllm_exists():
    def is_exported(module, name):
        is_submodule = patch_points.find_module_file(f"{module}.{name}")
        is_reexported = any(name == bound_name for *_, bound_name in patch_points.list_imports(module))
        return is_submodule or is_reexported or patch_points.find_global(module, name)[1]

    missing = [
        f"{path.name}: {module}.{alias.name}"
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        for module, alias in list_vllm_imports(ast.parse(path.read_text()))
        if not is_exported(module, alias.name)
    ]
    assert missing == []


def test_every_registered_name_is_used_by_its_module():
    unused = [
        f"{point.used_by}: {name}"
        for point in PATCH_POINTS
        for name in point.names
        if not re.search(rf"\b{name}\b", (PACKAGE_DIRECTORY / point.used_by).read_text())
    ]
    assert unused == []


def test_every_private_vllm_name_is_registered():
    registered = {(point.used_by, name) for point in PATCH_POINTS for name in point.names}
    used = {
        (path.relative_to(PACKAGE_DIRECTORY).as_posix(), name)
        for path in [*PACKAGE_DIRECTORY.glob("vllm_adapter/**/*.py"), *PACKAGE_DIRECTORY.glob("api/*.py")]
        if path.name != "patch_points.py"
        for name in find_private_vllm_names(path.read_text())
    }
    assert used and used - registered == set()


@pytest.mark.parametrize(
    "source",
    [
        "scheduler._preempt_request(request)",
        "getattr(scheduler, '_preempt_request')",
        f"from {SCHEDULER} import _preempt_request",
        "from vllm.v1.core.sched.async_scheduler import AsyncScheduler\n"
        "class Subclass(AsyncScheduler):\n"
        "    def _preempt_request(self): self._helper()\n"
        "    def _helper(self): ...",
    ],
    ids=["attribute", "string", "import", "override"],
)
def test_private_name_is_detected(source):
    assert find_private_vllm_names(source) == {"_preempt_request"}
