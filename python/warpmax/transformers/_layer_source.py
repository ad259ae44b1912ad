"""What a model's own code does with the inputs of attention, read from its source."""

import ast
import functools
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import NamedTuple

REGISTRY = "ALL_ATTENTION_FUNCTIONS"
FLASH_QUESTION = "is_flash_attention_requested"
OFFSET_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class Uses(NamedTuple):
    keywords: tuple[str, ...]  # that the eager function names, or looks up in `**kwargs`
    attributes: tuple[str, ...]  # that the eager function reads from the layer
    passed: tuple[str, ...]  # keywords that the layer spells out when it calls attention


@functools.cache
def uses_of(layer_class: type) -> Uses:
    keywords: set[str] = set()
    attributes: set[str] = set()
    passed: set[str] = set()
    for method in methods_that_look_attention_up(layer_class):
        passed.update(_passed_by(method))
        for eager in _eager_functions(method):
            _read(eager, keywords, attributes)
    return Uses(tuple(sorted(keywords)), tuple(sorted(attributes)), tuple(sorted(passed)))


@functools.cache
def methods_that_look_attention_up(layer_class: type) -> list[FunctionType]:
    """Of base classes too, as an override may call them."""
    members = [member for base in layer_class.__mro__ for member in vars(base).values()]
    methods = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    return [m for m in methods if inspect.isfunction(m) and REGISTRY in m.__code__.co_names]


def _eager_functions(method: FunctionType) -> Iterator[FunctionType]:
    """transformers does not tell us the function that we replace, so it is found by its form."""
    for name in method.__code__.co_names:
        function = method.__globals__.get(name)
        if inspect.isfunction(function):
            parameters = list(inspect.signature(function).parameters)
            if len(parameters) > 4 and ("eager" in name or parameters[0] == "module"):
                yield inspect.unwrap(function)


def _read(eager: FunctionType, keywords: set[str], attributes: set[str]) -> None:
    named, rest = _parameters(eager)
    keywords.update(named[5:])  # after the layer, q, k, v and the mask
    pending, seen = [(eager, named[0], rest)], set()
    while pending:
        seen.add(visit := pending.pop())
        function, layer, rest = visit
        for node in _nodes(function):
            keywords.update(_keys_read(node, rest))
            attributes.update(_attributes_read(node, layer))
            pending += {*_helpers(node, function, layer, rest, keywords)} - seen


def _helpers(
    node: ast.AST, caller: FunctionType, layer: str, rest: str, keywords: set[str]
) -> Iterator[tuple[FunctionType, str, str]]:
    """The function that `node` hands the layer or `**kwargs` to, and their names there."""
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name):
        return
    helper = caller.__globals__.get(node.func.id)
    if not inspect.isfunction(helper):
        return
    named, own_rest = _parameters(helper)
    bound = [*zip(named, node.args, strict=False), *((k.arg, k.value) for k in node.keywords)]
    names = {value.id: name for name, value in bound if isinstance(value, ast.Name)}
    if rest in names and names[rest] is None:
        keywords.update(set(named) - {name for name, _ in bound})
        names[rest] = own_rest
    if layer in names or rest in names:
        yield inspect.unwrap(helper), names.get(layer) or "", names.get(rest) or ""


def _keys_read(node: ast.AST, rest: str) -> list[str]:
    match node:
        case (
            ast.Subscript(ast.Name(owner), ast.Constant(str(key)))
            | ast.Call(ast.Attribute(ast.Name(owner)), [ast.Constant(str(key)), *_])
            | ast.Compare(ast.Constant(str(key)), _, [ast.Name(owner)])
        ) if owner == rest:
            return [key]
    return []


def _attributes_read(node: ast.AST, layer: str) -> list[str]:
    match node:
        case ast.Attribute(ast.Name(owner), name) | ast.Call(
            ast.Name("getattr" | "hasattr"), [ast.Name(owner), ast.Constant(str(name)), *_]
        ) if owner == layer:
            return [name]
    return []


def _passed_by(method: FunctionType) -> set[str]:
    _, others = _attention_calls(list(_nodes(method)))
    return {keyword.arg for call in others for keyword in call.keywords if keyword.arg}


def gives_offsets_to_flash(method: object) -> bool:
    """Whether its only question about flash attention is whether to add offsets to its one call."""
    if not inspect.isfunction(method) or not inspect.isfunction(method := inspect.unwrap(method)):
        return False
    if not {REGISTRY, FLASH_QUESTION} <= set(method.__code__.co_names):
        return False
    nodes = list(_nodes(method))
    questions = [node for node in nodes if isinstance(node, ast.Name) and node.id == FLASH_QUESTION]
    tests = [ast.unparse(node.test) for node in nodes if isinstance(node, ast.If)]
    for_flash, others = _attention_calls(nodes)
    if len(questions) != 1 or f"{FLASH_QUESTION}(self.config)" not in tests or len(for_flash) != 1:
        return False
    given = {ast.unparse(k) if k.arg is None else k.arg for k in for_flash[0].keywords}
    added = {name for name in given if not name.startswith("**")} - _passed_by(method)
    passes_on = f"**{_parameters(method)[1]}" in given
    return bool(others) and passes_on and added == set(OFFSET_KEYWORDS)


def _attention_calls(nodes: list[ast.AST]) -> tuple[list[ast.Call], list[ast.Call]]:
    """Those that run only for flash attention, and the others."""
    aliases = {
        ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
        for node in nodes
        if isinstance(node, ast.Assign | ast.AnnAssign) and REGISTRY in ast.unparse(node)
    }
    for_flash = {inner for node in nodes for inner in _flash_branch(node)}
    calls = [
        node
        for node in nodes
        if isinstance(node, ast.Call)
        and ((called := ast.unparse(node.func)) in aliases or REGISTRY in called)
    ]
    return [c for c in calls if c in for_flash], [c for c in calls if c not in for_flash]


def _flash_branch(node: ast.AST) -> list[ast.AST]:
    match node:
        case ast.If(ast.Call(ast.Name(name)), body) if name == FLASH_QUESTION:
            return [inner for statement in body for inner in ast.walk(statement)]
    return []


def _parameters(function: FunctionType) -> tuple[list[str], str]:
    """The named ones, and the name of `**kwargs`."""
    found = inspect.getfullargspec(inspect.unwrap(function))
    return found.args + found.kwonlyargs, found.varkw or ""


def _nodes(function: FunctionType) -> Iterator[ast.AST]:
    try:
        source = inspect.getsource(function)
    except OSError:
        return iter(())  # as at a prompt; the signature is still read
    # Not `dedent`, which a string with an unindented line defeats.
    return ast.walk(ast.parse(f"if True:\n{source}" if source[0].isspace() else source))
