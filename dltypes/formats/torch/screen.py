"""Decide whether a .pt2 can be loaded without running code that it brings along.

`torch.export.load` unpickles, evaluates SymPy expressions, imports modules that argument trees
name, resolves dotted names to callables, and pastes names and guards into Python source that it
then runs. Each of these is held against a list of what ordinary exports contain.
"""

from __future__ import annotations

import ast
import pickletools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dltypes.errors import SpecError, excerpt
from dltypes.formats import reading
from dltypes.formats.archive import Archive, open_archive
from dltypes.formats.blob import parse_json, untrusted
from dltypes.formats.torch import pt2
from dltypes.symbolic.expression import ExporterGrammar, syntax_tree

_MEMBER = re.compile(
    r"archive_format|archive_version|byteorder|\.data/(version|serialization_id)|extra/.+"
    r"|models/[\w.-]+\.json|data/sample_inputs/[\w.-]+\.pt"
    r"|data/(weights|constants)/((weight|tensor)_\d+|[\w.-]+_config\.json|[\w.-]+\.pt)"
)
_PICKLED_GLOBAL = re.compile(
    r"collections OrderedDict|(builtins|__builtin__) (set|complex)"
    r"|torch\._utils _rebuild_(tensor_v[23]|parameter|parameter_with_state)"
    r"|torch\._tensor _rebuild_from_type_v2|torch\.nn\.parameter Parameter"
    r"|torch\.storage UntypedStorage|torch ([A-Za-z0-9]+Storage|Tensor|Size|device)"
    r"|torch (b?float|u?int|complex)\d\w*"
)
_INDIRECT_OPCODES = ("STACK_GLOBAL", "INST", "OBJ", "EXT1", "EXT2", "EXT4")
_TARGET = re.compile(
    r"torch\.ops\.(aten|prims|quantized_decomposed|onnx|onnx_symbolic)"
    r"\.(?!from_file\.|save\.|_print\.)((?!__)\w+|__[ir]?(and|or|xor|lshift|rshift)__)\.(?!__)\w+"
    r"|torch\.ops\.higher_order\.(cond|while_loop|scan|associative_scan|map_impl|flex_attention"
    r"|wrap_with_set_grad_enabled|wrap_with_autocast|hints_wrapper|out_dtype|invoke_subgraph)"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|eq|ne|ge|gt|le|lt"
    r"|and_|or_|not_|lshift|rshift)"
    r"|math\.(ceil|floor|trunc)|torch\._?sym_[a-z0-9]+"
    r"|torch\._C\._set_grad_enabled|torch\.amp\.autocast_mode\._(enter|exit)_autocast"
    r"|torch\._functorch\.predispatch\.(_(add|remove)_batch_dim|_vmap_(in|de)crement_nesting"
    r"|lazy_load_decompositions)"
)
_FUNCTION = re.compile(
    "|".join(ExporterGrammar.functions)
    + r"|Symbol|Float|Rational|Abs|And|Or|Not|Eq|Ne|(E|Une)quality|(Strict)?(Less|Greater)Than"
    r"|(Floor|Ceil|Trunc|Round)ToInt|(Trunc)?ToFloat|(Int|Float)TrueDiv|FloatPow|RoundDecimal"
    r"|[LR]Shift|Where|Piecewise|ExprCondPair|floor|ceiling|round|int|float|OpaqueUnaryFn_[a-z0-9]+"
    r"|BitwiseFn_bitwise_(and|or|xor)|IsNonOverlappingAndDenseIndicator"
    r"|math\.[a-z0-9]+|torch\._?sym_[a-z0-9]+|L\[.*\.(size|stride|storage_offset)"
)
_SYNTAX = (
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Subscript, ast.Name),
    *(ast.keyword, ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load, ast.Tuple),
)
_FACTORIES = ("list", "dict", "set", "int", "float", "tuple", "str")
# Text that cannot end the string literal that torch pastes it into.
_PLAIN = re.compile(r"""[^'"\\\x00-\x1f]*""")


def screen(path: Path) -> None:
    """Raise unless the archive holds only what ordinary exports do."""
    with reading(path), open_archive(path) as archive:
        try:
            risk = next(_risks(archive), None)
        except (LookupError, TypeError, ValueError, AttributeError):
            risk = "a structure that dltypes cannot screen"
        if risk:
            custom = "for a custom op, import its library and pass the program to convert_model"
            raise untrusted(risk, custom if "the op `torch.ops." in risk else "")


def container_types(path: Path) -> dict[str, list[str] | None]:
    """The classes that the program's argument trees name, with the fields of each namedtuple."""
    found: dict[str, list[str] | None] = {}
    with open_archive(path) as archive:
        for model in pt2.model_names(archive):
            module = pt2.program_json(archive, model)["graph_module"]
            for _, key, value in _strings(module["module_call_graph"], ()):
                if key in ("in_spec", "out_spec"):
                    tree = _strings(parse_json(value, key), ())
                    found |= {name: None for _, field, name in tree if field == "type"}
            tuples = module.get("treespec_namedtuple_fields") or {}
            found |= {name: entry["field_names"] for name, entry in tuples.items()}
    return found


def _risks(archive: Archive) -> Iterator[str]:
    root = pt2.root_of(archive)
    yield from _ambiguous_names(archive)
    for name in archive.names:
        if not name.startswith(f"{root}/") or not _MEMBER.fullmatch(name[len(root) + 1 :]):
            yield f"the member `{excerpt(name)}`"
        elif name.endswith(".pt") and not name.startswith(f"{root}/extra/"):
            yield from _pickle_risks(archive, name)
    for model in pt2.model_names(archive):
        for name, member, payload in pt2.payloads(archive, model):
            yield from _json_risks({name: payload})
            if payload["use_pickle"]:
                yield from _pickle_risks(archive, member)
        yield from _json_risks(pt2.program_json(archive, model))


def _ambiguous_names(archive: Archive) -> Iterator[str]:
    # torch's zip reader ignores case, and need not pick the same one of two members as Python's.
    if len({name.lower() for name in archive.names}) < len(archive.names):
        yield "two members of the same name"


def _pickle_risks(archive: Archive, member: str) -> Iterator[str]:
    if not archive.size(member):
        return
    if archive.head(member, 4) != b"PK\x03\x04":
        yield f"a bare pickle in `{member}`"
        return
    inner = archive.inner(member)
    yield from _ambiguous_names(inner)
    for name in (name for name in inner.names if name.lower().endswith(".pkl")):
        if not name.endswith("/data.pkl"):
            yield f"TorchScript in `{member}`"
        for opcode, argument, _ in pickletools.genops(inner.read(name)):
            unlisted = opcode.name == "GLOBAL" and not _PICKLED_GLOBAL.fullmatch(str(argument))
            if unlisted or opcode.name in _INDIRECT_OPCODES:
                called = excerpt(str(argument or opcode.name).replace(" ", "."))
                yield f"a pickle that calls `{called}` in `{member}`"
            # The keys of example inputs end up in generated source too.
            text = (
                argument.decode("latin-1") if isinstance(argument, bytes | bytearray) else argument
            )
            if isinstance(text, str) and not _PLAIN.fullmatch(text):
                yield f"quotes or control characters in `{excerpt(text)}`"


def _strings(value: Any, trail: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str, str]]:
    """Each string in a JSON value: the keys above it, its own key (empty for a key), and itself."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield trail, "", key
            yield from _strings(child, (*trail, key))
    elif isinstance(value, list):
        for child in value:
            yield from _strings(child, trail)
    elif isinstance(value, str):
        yield trail[:-1], trail[-1] if trail else "", value


def _json_risks(document: Any) -> Iterator[str]:
    for trail, key, text in _strings(document, ()):
        if key in ("target", "as_operator"):
            if not _TARGET.fullmatch(text):
                yield f"the op `{excerpt(text)}`"
        elif key in ("expr_str", "guards_code"):
            if not _is_arithmetic(text, is_guard=key == "guards_code"):
                yield f"the expression `{excerpt(text)}`"
        elif key in ("in_spec", "out_spec"):
            tree = parse_json(text, key)
            yield from _tree_risks(tree, is_pasted=key == "in_spec")
            if key == "in_spec":
                keywords = parse_json(tree[1]["children_spec"][1]["context"], key)
                yield from _json_risks({"forward_arg_names": list(map(str, keywords))})
        elif key in ("name", "as_name", "forward_arg_names"):
            if text and not text.isidentifier():
                yield f"the name `{excerpt(text)}`"
        elif not _is_inert(trail, key) and not _PLAIN.fullmatch(text):
            yield f"quotes or control characters in `{excerpt(text)}`"


def _is_inert(trail: tuple[str, ...], key: str) -> bool:
    """Metadata is never run, and an op's string argument is written with `repr`."""
    is_argument = key in ("as_string", "as_strings") and trail[-3:] == ("nodes", "inputs", "arg")
    return is_argument or trail[-2:] in (("nodes", "metadata"), ("graph_module", "metadata"))


def _tree_risks(tree: Any, is_pasted: bool) -> Iterator[str]:
    for _, key, text in _strings(tree, ()):
        if key == "context" and text.lstrip().startswith(("[", "{", '"')):
            yield from _tree_risks(parse_json(text, "an argument tree"), is_pasted)
        elif (
            text == "__enum__"
            or (key == "default_factory_module" and text != "builtins")
            or (key == "default_factory_name" and text not in _FACTORIES)
        ):
            yield "an argument tree that imports a module"
        elif is_pasted and not _PLAIN.fullmatch(text):
            yield f"quotes or control characters in `{excerpt(text)}`"


def _is_arithmetic(text: str, is_guard: bool) -> bool:
    if '"' in text or not text.isprintable() or "__" in re.sub(r"'[^']*'", "", text):
        return False
    try:
        tree = syntax_tree(text, ExporterGrammar.max_length)
    except SpecError:
        return False
    # SymPy evaluates a string that it is handed, except as a symbol's name or a float's digits.
    labels = {
        node.args[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and node.args
        and ast.unparse(node.func) in ("Symbol", "Float")
    }
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=function):
                allowed = _FUNCTION.fullmatch(ast.unparse(function)) is not None
            case ast.Constant(value=str(value)):
                is_label = node in labels and re.fullmatch(r"[\w.+-]+", value) is not None
                allowed = is_label or (is_guard and _PLAIN.fullmatch(value) is not None)
            case ast.Attribute():
                allowed = is_guard
            case _:
                allowed = isinstance(node, (ast.Constant, *_SYNTAX))
        if not allowed:
            return False
    return True
