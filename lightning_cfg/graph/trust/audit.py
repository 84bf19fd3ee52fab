"""The audit: resolve every name in a graph, and reject what is neither allowlisted nor trusted."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from lightning_cfg.errors import GraphError, TrustError
from lightning_cfg.graph.nodes import (
    NAMING_KINDS,
    Graph,
    Node,
    NodePath,
    format_node_path,
    get_distinct_nodes,
)
from lightning_cfg.graph.trust.default_policy import find_default_violation, find_shadowed_method
from lightning_cfg.reflection import allowlist
from lightning_cfg.reflection.codes import format_blocker
from lightning_cfg.reflection.registry import registry
from lightning_cfg.reflection.stored_names import (
    MAIN_MODULE,
    find_stored_name,
    get_qualified_name,
    import_lazy_modules,
    resolve_name,
    split_module_name,
)

#: The type of ``trusted=``: classes, functions, modules and dotted names.
TrustedEntries = Iterable[Any]

_MAX_LISTED_PROBLEMS = 40


class AuditProblem(NamedTuple):
    """The reason why the node at ``path`` cannot be built."""

    path: NodePath
    message: str
    #: The entry of ``trusted=`` that would resolve the problem, if there is one.
    trusted_entry: str | None = None


class AuditResult(NamedTuple):
    """The object that each name resolves to, and the problem of each node that cannot be built."""

    symbols: dict[str, Any]
    problems: dict[Node, AuditProblem]

    @property
    def trusted_entries(self) -> list[str]:
        """The value of ``trusted=`` that resolves every problem that trust can resolve."""
        return sorted({problem.trusted_entry for problem in self.problems.values() if problem.trusted_entry})

    def raise_for_problems(self, subject: str, remedy: str = "") -> None:
        """Raise one error that lists every problem in ``subject``, and ends with ``remedy``."""
        if not self.problems:
            return
        first_problems = {problem.message: problem for problem in reversed(self.problems.values())}
        lines = [
            f"  {format_node_path(problem.path)}: {problem.message}"
            for problem in reversed(first_problems.values())
        ]
        if len(lines) > _MAX_LISTED_PROBLEMS:
            lines[_MAX_LISTED_PROBLEMS:] = [f"  ... and {len(lines) - _MAX_LISTED_PROBLEMS} more"]
        if self.trusted_entries:
            lines.append(f"If you trust the file and that code, pass trusted={self.trusted_entries!r}.")
        message = "\n".join([f"Cannot build {subject}:", *lines, remedy]).rstrip()
        if not self.trusted_entries:
            raise GraphError(message)
        error = TrustError(message)
        error.trusted_entries = self.trusted_entries
        raise error


class TrustPolicy:
    """The classes, functions, modules and dotted names that the caller allows beyond the allowlist."""

    def __init__(self, trusted: TrustedEntries) -> None:
        if isinstance(trusted, str | ModuleType) or callable(trusted):
            trusted = [trusted]
        if not isinstance(trusted, Iterable):
            raise TrustError(
                f"trusted must be a list, got {trusted!r}. Name what to trust, as in trusted=['my_project']."
            )
        self._trusted_prefixes: set[str] = set()
        self._objects_by_name = {
            get_qualified_name(cls): cls for cls in (*registry.classes, *registry.decomposers)
        }
        for entry in trusted:
            name = entry.__name__ if inspect.ismodule(entry) else entry
            name = name if isinstance(name, str) else get_qualified_name(name)
            if not name:
                raise TrustError(f"trusted must list classes, functions, modules or names, got {entry!r}.")
            self._trusted_prefixes.add(name)
            if callable(entry):
                self._objects_by_name[name] = entry

    def audit_graph(self, graph: Graph, symbols: Mapping[str, Any] | None = None) -> AuditResult:
        """Check every node of ``graph``. ``symbols`` holds names that are already resolved."""
        nodes = get_distinct_nodes(graph.root)
        resolved = dict(symbols or {})
        names = {node.head for node in nodes if node.kind in NAMING_KINDS} - resolved.keys()
        # Import everything before resolving, because one import can load the modules of other names.
        import_errors = {
            name: self._import_module(self._get_import_name(name, graph.main)) for name in sorted(names)
        }
        resolved.update({name: self._resolve_symbol(name, graph.main) for name in names})

        problems = {}
        results_by_key: dict[Any, AuditProblem | None] = {}
        for node, path in nodes.items():
            if node.kind == "opaque":
                reason = format_blocker(node.children[0].head)
                problems[node] = AuditProblem(path, f"{node.head} is not stored: {reason}.")
            elif node.kind == "tensor" and (name := find_shadowed_method(nn.Parameter, map(str, node.keys))):
                problems[node] = AuditProblem(path, f"an attribute would replace the tensor's method {name}.")
            elif node.kind in NAMING_KINDS and resolved[node.head] is None:
                problems[node] = self._describe_missing_name(
                    path, self._get_import_name(node.head, graph.main), import_errors[node.head]
                )
            elif node.kind in NAMING_KINDS:
                # Only the check of an object depends on its children.
                cache_key = node if node.kind == "object" else (node.kind, node.head, node.keys, node.roles)
                if cache_key not in results_by_key:
                    results_by_key[cache_key] = self._check_node(node, resolved[node.head], path)
                if problem := results_by_key[cache_key]:
                    problems[node] = problem._replace(path=path)
        return AuditResult(resolved, problems)

    def is_trusted(self, target: Any) -> bool:
        """Return whether the caller trusts ``target``, by where it is defined and not how a file names it."""
        return (
            self._is_trusted_name(get_qualified_name(target))
            or find_stored_name(target) in self._trusted_prefixes
        )

    def _is_trusted_name(self, name: str) -> bool:
        return any(name == prefix or name.startswith(f"{prefix}.") for prefix in self._trusted_prefixes)

    def _get_import_name(self, name: str, main: str | None) -> str:
        """Return ``name``, with ``__main__`` replaced by the script's module name if that is importable."""
        if main and name.startswith(f"{MAIN_MODULE}."):
            renamed = main + name.removeprefix(MAIN_MODULE)
            if (
                self._is_trusted_name(renamed)
                or resolve_name(renamed) is not None
                or resolve_name(name) is None
            ):
                return renamed
        return name

    def _import_module(self, name: str) -> str | None:
        """Import the module that defines ``name``, if that is allowed. Return the error text on failure."""
        if name in self._objects_by_name or resolve_name(name) is not None:
            return None
        try:
            import_lazy_modules(name)
            if self._is_trusted_name(name) and MAIN_MODULE not in name.split(".") and "<locals>" not in name:
                pkgutil.resolve_name(name)
            elif module := allowlist.get_importable_module(name):
                importlib.import_module(module)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    def _resolve_symbol(self, name: str, main: str | None) -> Any:
        import_name = self._get_import_name(name, main)
        resolved = (
            self._objects_by_name.get(name)
            or self._objects_by_name.get(import_name)
            or resolve_name(import_name)
        )
        module, attributes = split_module_name(import_name)
        if resolved is None and module and self._is_trusted_name(import_name):
            with suppress(Exception):  # Already reported by `_import`. Finds a package's lazy attributes.
                resolved = pkgutil.resolve_name(f"{module}:{'.'.join(attributes)}")
        if resolved is None and name.startswith(f"{MAIN_MODULE}."):
            qualname = name.removeprefix(f"{MAIN_MODULE}.")
            resolved = next(
                (item for item in self._objects_by_name.values() if item.__qualname__ == qualname), None
            )
        return resolved

    def _describe_missing_name(self, path: NodePath, name: str, import_error: str | None) -> AuditProblem:
        if "<locals>" in name:
            return AuditProblem(
                path, f"{name} was defined inside a function. Put the class itself in trusted=[...]."
            )
        if import_error or self._is_trusted_name(name) or allowlist.get_importable_module(name):
            cause = import_error or "its module no longer has it"
            return AuditProblem(path, f"{name} cannot be found ({cause}). Install it, unless it has moved.")
        module = name.rpartition(".")[0]
        if split_module_name(name)[0] == module:
            return AuditProblem(
                path, f"{name} cannot be found: {module} is imported, but does not define it."
            )
        # Suggest the user's entire package, but only one module of a framework.
        package = module if allowlist.is_framework_name(name) else name.split(".")[0]
        return AuditProblem(
            path, f"{name} is not imported. Run `import {module}` first, or trust it.", package
        )

    def _check_node(self, node: Node, target: Any, path: NodePath) -> AuditProblem | None:
        if mismatch := self._find_kind_mismatch(node, target):
            return AuditProblem(path, f"{node.head} {mismatch}.")
        if self.is_trusted(target) or node.head in self._trusted_prefixes or node.kind == "composed":
            return None
        violation = find_default_violation(node, target)
        if violation is None:
            return None
        defined_name = find_stored_name(target) or get_qualified_name(target) or node.head
        alias = "" if defined_name == node.head else f" (really {defined_name})"
        return AuditProblem(path, f"{node.head}{alias} is not trusted, and {violation}.", defined_name)

    def _find_kind_mismatch(self, node: Node, target: Any) -> str | None:
        """Return why ``node`` cannot be built from ``target`` even with trust, or None."""
        is_module = isinstance(target, type) and issubclass(target, nn.Module)
        if node.kind == "module" and not is_module:
            return "is not a subclass of nn.Module"
        if node.kind == "object" and (is_module or not isinstance(target, type) or issubclass(target, type)):
            return "is not an ordinary class"
        if node.kind == "composed" and not (isinstance(target, type) and target in registry.decomposers):
            return "was saved by a Decomposer. Register that Decomposer first"
        if isinstance(target, ModuleType):
            return "is a Python module"
        return None
