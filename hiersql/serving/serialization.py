"""A fitted model as a JSON tree and numbered arrays, and back. Nothing stored is imported or run.

A scorer's node has `fields`, and `user_state` if it has per-user fields. A built-in scorer is identified by `tag`
and `version`, and a custom one by `class` and `module`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass
from io import BytesIO
from json import loads
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from hiersql.models import get_model_class
from hiersql.models.base import Fitted, Model, TrainedModel
from hiersql.models.type_tags import TYPE_TAGS, get_scorer_class, get_type_tag, is_built_in
from hiersql.serving.user_state import get_user_state
from hiersql.utils.errors import HiersqlError, NotFoundError

Tree = Any


def to_npy(array: np.ndarray) -> bytes:
    buffer = BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def from_npy(npy: bytes) -> np.ndarray:
    return np.load(BytesIO(npy), allow_pickle=False)


def encode_scorer(scorer: Any, arrays: list[np.ndarray], table_fields: tuple[str, ...] = ()) -> Tree:
    """Return the tree of `scorer` without its `table_fields`, and append its arrays to `arrays`."""
    scorer_class = type(scorer)
    if not is_dataclass(scorer):
        raise HiersqlError(f"{scorer_class.__name__} cannot be stored. Make it a dataclass.")
    names = [field.name for field in fields(scorer) if field.init and field.name not in table_fields]
    node: dict[str, Any] = {"class": scorer_class.__name__, "module": scorer_class.__module__}
    if is_built_in(scorer_class):
        tag = get_type_tag(scorer_class)
        node = {"tag": tag, "version": TYPE_TAGS[tag].version}
    node["fields"] = {name: _encode_value(getattr(scorer, name), arrays) for name in names}
    if user_state := get_user_state(scorer, names):
        node["user_state"] = user_state
    return node


def _encode_value(value: Any, arrays: list[np.ndarray]) -> Tree:
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return {"objects": _encode_value(value.tolist(), arrays)}
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"array": len(arrays) - 1}
    if issparse(value):
        matrix = value.tocsr()
        return {
            "csr": _encode_value([matrix.data, matrix.indices, matrix.indptr], arrays),
            "shape": list(matrix.shape),
        }
    if isinstance(value, list):
        return [_encode_value(element, arrays) for element in value]
    if isinstance(value, tuple):
        return {"tuple": _encode_value(list(value), arrays)}
    if isinstance(value, dict):
        return {"dict": _encode_value([list(pair) for pair in value.items()], arrays)}
    if isinstance(value, Model):
        return {"model": value.name, "params": value.model_dump_json()}
    if isinstance(value, TrainedModel):
        return {"trained": _encode_value([value.model, value.scorer, value.popularity], arrays)}
    if isinstance(value, Fitted):
        return encode_scorer(value, arrays)
    raise HiersqlError(
        f"A fitted model holds a {type(value).__name__}, which cannot be stored. "
        "Keep arrays, sparse matrices, text, numbers, and lists or dicts of those."
    )


def decode_value(tree: Tree, arrays: Mapping[int, np.ndarray]) -> Any:
    match tree:
        case [*children]:
            return [decode_value(child, arrays) for child in children]
        case {"array": number}:
            return arrays[number]
        case {"objects": children}:
            return np.array(decode_value(children, arrays), object)
        case {"csr": parts, "shape": shape}:
            return csr_array(tuple(decode_value(parts, arrays)), shape=tuple(shape))
        case {"tuple": children}:
            return tuple(decode_value(children, arrays))
        case {"dict": pairs}:
            return dict(decode_value(pairs, arrays))
        case {"model": name, "params": params}:
            return get_model_class(name)(**loads(params))
        case {"trained": parts}:
            return TrainedModel(*decode_value(parts, arrays))
        case {"fields": _}:
            if (scorer_class := find_scorer_class(tree)) is None:
                raise NotFoundError(
                    f"The class {tree['class']} is not loaded. Import the module that defines it."
                )
            return decode_scorer(scorer_class, tree, arrays)
    return tree


def decode_scorer(
    scorer_class: type[Any],
    tree: Tree,
    arrays: Mapping[int, np.ndarray],
    table_values: Mapping[str, Any] | None = None,
) -> Fitted:
    """Build a scorer from its `tree`, and from the `table_values` of the fields that are stored as rows."""
    values = dict(table_values or {})
    class_fields = [field for field in fields(scorer_class) if field.init]
    class_names, stored_names = {field.name for field in class_fields}, values.keys() | tree["fields"].keys()
    if "tag" in tree:
        mismatched_names = class_names ^ stored_names
    else:
        # A custom class may have dropped fields since, or added some with a default.
        required_names = {
            field.name for field in class_fields if field.default is field.default_factory is MISSING
        }
        mismatched_names = required_names - stored_names
    if mismatched_names:
        raise HiersqlError(
            f"The stored scorer {tree.get('tag') or tree['class']!r} and the class {scorer_class.__name__} differ in "
            f"the fields {', '.join(sorted(mismatched_names))}. Train the recommender again."
        )
    values |= {
        name: decode_value(value, arrays) for name, value in tree["fields"].items() if name in class_names
    }
    return scorer_class(**{name: value for name, value in values.items() if name in class_names})


def find_scorer_class(tree: Tree) -> type[Fitted] | None:
    """Return the class of a stored scorer, or None for a custom class that is not imported."""
    if "tag" in tree:
        return get_scorer_class(tree["tag"], tree["version"])
    matches = [
        subclass
        for subclass in _iter_subclasses(Fitted)
        if subclass.__name__ == tree["class"] and not is_built_in(subclass)
    ]
    # The module only breaks a tie, so that a class may move.
    return max(reversed(matches), key=lambda subclass: subclass.__module__ == tree["module"], default=None)


def iter_scorer_nodes(tree: Tree) -> Iterator[dict[str, Any]]:
    """Yield each scorer in `tree`, nested ones too."""
    if isinstance(tree, dict):
        if "fields" in tree:
            yield tree
        tree = list(tree.get("fields", tree).values())
    if isinstance(tree, list):
        for child in tree:
            yield from iter_scorer_nodes(child)


def _iter_subclasses(parent: type[Any]) -> Iterator[type[Fitted]]:
    for child in parent.__subclasses__():
        yield child
        yield from _iter_subclasses(child)
