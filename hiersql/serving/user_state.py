"""The per-user fields of a scorer: recorded in its stored tree, so that `erase` needs no class to clear them."""

from dataclasses import fields
from typing import Any

import numpy as np
from scipy.sparse import issparse

from hiersql.models.type_tags import is_built_in
from hiersql.utils.errors import HiersqlError


def get_user_state(scorer: Any, stored_names: list[str]) -> dict[str, Any] | None:
    """Return the name of the field of user keys, and those of `stored_names` that have a row per key."""
    roles = {
        field.name: field.metadata.get("per_user") for field in fields(scorer) if field.name in stored_names
    }
    class_name = type(scorer).__name__
    if invalid_roles := set(roles.values()) - {"keys", "rows", None}:
        raise HiersqlError(f"{class_name} declares per_user={invalid_roles.pop()!r}. Use 'keys' or 'rows'.")
    key_names = [name for name, role in roles.items() if role == "keys"]
    row_names = [name for name, role in roles.items() if role == "rows"]
    # The naming convention of format 1 still holds for custom scorers.
    follows_convention = (
        not is_built_in(type(scorer)) and "user_keys" in roles and key_names in ([], ["user_keys"])
    )
    if follows_convention:
        key_names = ["user_keys"]
    if len(key_names) > 1 or (row_names and not key_names):
        raise HiersqlError(
            f"{class_name} needs exactly one field with per_user='keys', and has {len(key_names)}."
        )
    keys: Any = getattr(scorer, key_names[0]) if key_names else None
    if not _is_key_array(keys):
        if keys is not None and roles[key_names[0]]:
            raise HiersqlError(
                f"{class_name}.{key_names[0]} has per_user='keys', so it must be an array of user keys."
            )
        return None
    for name in row_names:
        if getattr(scorer, name) is not None and _count_rows(getattr(scorer, name)) not in (0, len(keys)):
            raise HiersqlError(
                f"{class_name}.{name} has per_user='rows', so it must be a numeric array, a CSR matrix or a list "
                f"with a row for each of the {len(keys):,} keys."
            )
    if follows_convention:
        row_names += [name for name, role in roles.items() if role is None and _is_conventional_name(name)]
    return {
        "keys": key_names[0],
        "rows": [name for name in row_names if _count_rows(getattr(scorer, name)) == len(keys)],
    }


def clear_users(node: dict[str, Any], arrays: dict[int, np.ndarray], user_keys: np.ndarray) -> bool:
    """Clear the rows of `user_keys` in one stored scorer, in place. Return whether it had any.

    The rows remain, empty and with the key 0, so that no shape changes.
    """
    if not (state := node.get("user_state")):
        return False
    stored_keys = arrays[node["fields"][state["keys"]]["array"]]
    is_erased = np.isin(stored_keys, user_keys)
    stored_keys[is_erased] = 0
    for name in state["rows"]:
        _clear_rows(node["fields"][name], arrays, is_erased)
    return bool(is_erased.any())


def _is_key_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1 and not value.dtype.hasobject


def _is_conventional_name(name: str) -> bool:
    return name == "ratings" or (name.startswith("user_") and name != "user_keys")


def _count_rows(value: Any) -> int | None:
    """Return the row count, or None for a value whose rows cannot be cleared."""
    if issparse(value) or (isinstance(value, np.ndarray) and value.ndim and not value.dtype.hasobject):
        return value.shape[0]
    if isinstance(value, list) and all(item is None or isinstance(item, str | int | float) for item in value):
        return len(value)
    return None


def _clear_rows(tree: Any, arrays: dict[int, np.ndarray], is_erased: np.ndarray) -> None:
    # The migration of format 1 records a custom scorer's fields by name alone, so shapes may differ.
    match tree:
        case {"array": number} if arrays[number].shape[:1] == is_erased.shape:
            arrays[number][is_erased] = 0
        case {"csr": parts, "shape": [row_count, _]} if row_count == len(is_erased):
            data, indices, indptr = (part["array"] for part in parts)
            lengths = np.diff(arrays[indptr])
            mask = np.repeat(~is_erased, lengths)
            arrays[data], arrays[indices] = arrays[data][mask], arrays[indices][mask]
            arrays[indptr][1:] = np.cumsum(lengths * ~is_erased)
        case list():
            for index in np.flatnonzero(is_erased):
                tree[index] = None
