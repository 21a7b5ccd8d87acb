"""Reads the package's source: who imports whom, and who changes whose attributes."""

import ast
import importlib.util
import re
from pathlib import Path

# The methods by which a list, a set, a dict or a deque is changed.
MUTATORS = {
    *("add", "append", "appendleft", "clear", "difference_update", "discard", "extend", "insert"),
    *("pop", "popleft", "remove", "setdefault", "sort", "update"),
}
CONTAINER = re.compile(r"'(list|set|dict|deque|defaultdict|Counter|Weak\w+)'", re.IGNORECASE)
DISPLAYS = (ast.List, ast.Set, ast.Dict, ast.ListComp, ast.SetComp, ast.DictComp)
NONE = ast.Constant(None)


def modules_in(package):
    """Map each module's dotted name to its syntax tree. A package's own module keeps its `__init__`."""
    modules = {}
    for path in sorted(Path(package).rglob("*.py")):
        name = ".".join(path.relative_to(Path(package).parent).with_suffix("").parts)
        modules[name] = ast.parse(path.read_text(encoding="utf-8"))
    return modules


def imports_in(module, tree):
    """Yield the whole dotted names that a module imports: at the top, in a function, or only for annotations."""
    package = module.rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def import_graph(modules):
    """Map each module to those of `modules` that it imports."""
    graph = {}
    for module, tree in modules.items():
        graph[module] = set()
        for name in imports_in(module, tree):
            owner = name.rpartition(".")[0]
            candidates = (name, f"{name}.__init__", owner, f"{owner}.__init__")
            graph[module].update([each for each in candidates if each in modules][:1])
    return graph


def modules_in_cycles(graph):
    """List the modules that import themselves by way of others."""
    in_cycles = []
    for start in graph:
        reached = set()
        pending = list(graph[start])
        while pending:
            module = pending.pop()
            if module not in reached:
                reached.add(module)
                pending += graph[module]
        if start in reached:
            in_cycles.append(start)
    return in_cycles


def is_own(attribute):
    return isinstance(attribute.value, ast.Name) and attribute.value.id in ("self", "cls")


def attributes_declared_in(tree):
    """Collect the names of the attributes that the classes of a module have."""
    names = set()
    for cls in ast.walk(tree):
        if not isinstance(cls, ast.ClassDef):
            continue
        names.update(node.target.id for node in cls.body if isinstance(node, ast.AnnAssign))
        for node in ast.walk(cls):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node):
                names.add(node.attr)
    return names


def containers_declared_in(tree):
    """Collect the names of the attributes that are declared as a list, a set, a dict or the like."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.AnnAssign):
            targets = [node.target]
            is_container = CONTAINER.search(ast.dump(node.annotation))
        elif isinstance(node, ast.Assign):
            targets = node.targets
            is_container = isinstance(node.value, DISPLAYS) or CONTAINER.search(
                ast.dump(getattr(node.value, "func", NONE))
            )
        else:
            continue
        if is_container:
            names.update(getattr(target, "attr", None) or getattr(target, "id", None) for target in targets)
    return names


def changed_attribute(node, containers):
    """Return the attribute that a node assigns to, or whose container it changes. Return None if there is none."""
    if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
        return node
    if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return node.value if isinstance(node.value, ast.Attribute) else None
    if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in MUTATORS:
        target = node.func.value
        return target if getattr(target, "attr", None) in containers else None
    return None


def foreign_writes(modules, open_to_all=()):
    """List the places where a module changes an attribute that only another module's class declares."""
    declared = {module: attributes_declared_in(tree) for module, tree in modules.items()}
    containers = set()
    for module, tree in modules.items():
        containers |= containers_declared_in(tree) & declared[module]
    owned = set().union(*declared.values()) - set(open_to_all)
    found = []
    for module, tree in modules.items():
        for node in ast.walk(tree):
            attribute = changed_attribute(node, containers)
            if attribute is not None and not is_own(attribute) and attribute.attr in owned - declared[module]:
                found.append(f"{module}:{attribute.lineno} changes .{attribute.attr}")
    return found
