"""The order in which `MPI_Type_get_contents` lists the arguments of each datatype constructor."""

from typing import Any

# For each combiner (constructor name), the integer arguments and the address arguments. `#name` means `len(name)`.
_ARGUMENT_ORDERS = {
    "DUP": ("", ""),
    "CONTIGUOUS": ("count", ""),
    "VECTOR": ("count blocklength stride", ""),
    "HVECTOR": ("count blocklength", "stride"),
    "INDEXED": ("#displacements blocklengths displacements", ""),
    "HINDEXED": ("#displacements blocklengths", "displacements"),
    "INDEXED_BLOCK": ("#displacements blocklength displacements", ""),
    "HINDEXED_BLOCK": ("#displacements blocklength", "displacements"),
    "STRUCT": ("#displacements blocklengths", "displacements"),
    "SUBARRAY": ("#sizes sizes subsizes starts order", ""),
    "DARRAY": ("size rank #gsizes gsizes distribs dargs psizes order", ""),
    "RESIZED": ("", "lb extent"),
    "F90_INTEGER": ("r", ""),
    "F90_REAL": ("p r", ""),
    "F90_COMPLEX": ("p r", ""),
}


def flatten_arguments(combiner: str, arguments: dict[str, Any]) -> tuple[list[int], list[int]]:
    """Return the integers and the addresses among the keyword `arguments` of the constructor for `combiner`."""
    integer_names, address_names = _ARGUMENT_ORDERS[combiner]
    return _concatenate_values(integer_names, arguments), _concatenate_values(address_names, arguments)


def _concatenate_values(names: str, arguments: dict[str, Any]) -> list[int]:
    values: list[int] = []
    for name in names.split():
        value = len(arguments[name[1:]]) if name.startswith("#") else arguments[name]
        values += value if isinstance(value, list) else [int(value)]
    return values
