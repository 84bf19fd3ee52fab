"""Traverse the registered modules of a model in linear time, without recursion."""

from collections.abc import Callable, Iterator

from torch import nn

from lightning_cfg.params.wrappers import unwrap_module


def visit_modules[T](
    root: nn.Module,
    root_name: str,
    root_parent: T,
    visit: Callable[[T, str, nn.Module], T | None],
    wrappers: list[nn.Module] | None = None,
) -> None:
    """Call ``visit(parent, name, module)`` on ``root`` and on its registered descendants, in pre-order.

    Args:
        root: The first module to visit.
        root_name: The ``name`` argument for ``root``.
        root_parent: The ``parent`` argument for ``root``.
        visit: Returns the ``parent`` argument for the module's children, or None to skip them. It must return
            None for a module that it has already visited, because a model can contain a cycle.
        wrappers: Receives each wrapper. ``visit`` gets the module inside a wrapper, under the wrapper's name.
    """
    stack: list[tuple[T, Iterator[tuple[str, nn.Module | None]]]] = [(root_parent, iter([(root_name, root)]))]
    while stack:
        parent, siblings = stack[-1]
        for name, module in siblings:
            if module is None:
                continue
            children = module.__dict__["_modules"]  # Faster than attribute access on a module.
            if len(children) == 1 and (inner := unwrap_module(module)) is not module:
                while wrappers is not None and module is not inner:
                    wrappers.append(module)
                    (module,) = module.children()
                module, children = inner, inner._modules
            if (result := visit(parent, name, module)) is not None and children:
                stack.append((result, iter(children.items())))
                break
        else:
            stack.pop()


def iter_modules(model: nn.Module, *, remove_duplicate: bool = True) -> Iterator[tuple[str, nn.Module]]:
    """Iterate over dotted paths and modules as ``named_modules`` does, with wrappers removed from both.

    Args:
        model: The root module, whose path is ``""``.
        remove_duplicate: If false, a shared module is also listed under each of its other names. Its
            descendants are listed only under the first.
    """
    entries: list[tuple[str, nn.Module]] = []
    visited_ids: set[int] = set()

    def add_entry(parent_path: str, name: str, module: nn.Module) -> str | None:
        path = f"{parent_path}.{name}" if parent_path else name
        is_new = id(module) not in visited_ids
        if is_new or not remove_duplicate:
            visited_ids.add(id(module))
            entries.append((path, module))
        return path if is_new else None

    visit_modules(model, "", "", add_entry)
    return iter(entries)
