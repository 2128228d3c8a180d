"""Generates the blocking API: for each class `AsyncX`, a class `X` that waits for its methods.

Only signatures and docstrings are copied, so each behaviour has one implementation.
"""

import ast
import re
from pathlib import Path

HEADER = """\
# Generated from the Async classes when the wheel was built.
# mypy: disable-error-code="no-any-return"
from coppice._facade import Facade
"""
SPECIAL = {
    "__aenter__": "__enter__",
    "__aexit__": "__exit__",
    "__aiter__": "__iter__",
    "__anext__": "__next__",
}


def generate(package: Path) -> str:
    imports: set[str] = set()
    classes: list[ast.ClassDef] = []
    for path in sorted(package.glob("*.py")):
        body = ast.parse(path.read_text("utf-8")).body
        found = [c for c in body if isinstance(c, ast.ClassDef) and c.name.startswith("Async")]
        classes += found
        imports.update(f"from coppice.{path.stem} import {c.name}" for c in found)
        for node in body if found else []:
            if isinstance(node, ast.Import):
                imports.add(ast.unparse(node))
            elif isinstance(node, ast.ImportFrom):
                imports.update(f"from {node.module} import {ast.unparse(n)}" for n in node.names)
    classes.sort(key=lambda definition: len(definition.bases))
    return "\n".join([HEADER, *sorted(imports), *map(facade, classes)]) + "\n"


def plain(text: str) -> str:
    text = re.sub(r"\bAsync(?=[A-Z])", "", text)
    return re.sub(r"\basync (?=with|for)|\bawait ", "", text)


def facade(definition: ast.ClassDef) -> str:
    base = plain(ast.unparse(definition.bases[0])) if definition.bases else "Facade"
    lines = [
        f"\nclass {plain(definition.name)}({base}, wraps={definition.name}):",
        f"    {plain(ast.get_docstring(definition) or '')!r}",
        f"    _async: {definition.name}",
    ]
    for node in definition.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            # Of the constructors, only the client's is public.
            constructor = node.name == "__init__" and definition.name == "AsyncClient"
            if constructor or node.name in SPECIAL or not node.name.startswith("_"):
                lines += [f"    {line}" for line in method(definition.name, node)]
    return "\n".join(lines)


def method(owner: str, node: ast.FunctionDef | ast.AsyncFunctionDef) -> list[str]:
    given = node.args
    arguments = [f"self._unwrap({argument.arg})" for argument in given.args[1:]]
    arguments += [f"*{given.vararg.arg}"] if given.vararg else []
    arguments += [f"{argument.arg}=self._unwrap({argument.arg})" for argument in given.kwonlyargs]
    arguments += [f"**{given.kwarg.arg}"] if given.kwarg else []
    call = f"self._async.{node.name}({', '.join(arguments)})"
    is_property = "property" in map(ast.unparse, node.decorator_list)
    if is_property:
        body = f"return self._wrap(self._async.{node.name})"
    elif node.name == "__init__":
        body = f"self._async = {owner}({', '.join(arguments)})"
    elif isinstance(node, ast.AsyncFunctionDef):
        body = f"return self._wait(lambda: {call})"
    else:
        body = f"return self._wrap({call})"
    assert node.returns, f"{owner}.{node.name} has no return type"
    signature = plain(f"({ast.unparse(given)}) -> {ast.unparse(node.returns)}")
    return [
        *(["@property"] if is_property else []),
        f"def {SPECIAL.get(node.name, node.name)}{signature}:",
        f"    {plain(ast.get_docstring(node) or '')!r}",
        f"    {body}",
    ]
