"""Methods that call an entry point (a compiled function) directly. A Python frame costs 25% of a small collective."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from shoal.kernels import layout, native

if TYPE_CHECKING:

    class FrontendBase:
        _comm: Any
        _is_native_enabled: bool
        _is_async: bool

else:
    FrontendBase = native.create_python_type(layout.FrontendStruct, "frontend_", attribute_prefix="_")

_MethodType = native.create_method_type(layout.NativeMethod, "bind_native_method")


class _CallRecorder:
    """A fake communicator. A call of any method stores its `name` and `arguments`, and returns this object."""

    name: str
    arguments: tuple[Any, ...]

    def __getattr__(self, name: str) -> Callable[..., "_CallRecorder"]:
        def record_call(*arguments: Any) -> _CallRecorder:
            self.name, self.arguments = name, arguments
            return self

        return record_call


def create_native_method[F: Callable[..., Any]](
    function: F,
    attribute_name: str,
    wrap_request: Callable[[Any], Any] | None = None,
    handle_class: type | None = None,
    entry_names: Mapping[str, str] | None = None,
    entry_prefix: str = "queue_",
) -> F:
    """Return a native equivalent of a method whose body is one call, `self.ATTRIBUTE_NAME.run_NAME(...)`.

    The body may return the result of that call, or `wrap_request(result)`. Each argument of the call must be a constant
    or a parameter of `function`, and each parameter must occur once or twice.

    `self` is a `FrontendBase`, or an instance of `handle_class` whose first slot refers to one. The method calls the
    entry point `run_NAME` of that object's `_comm`, or `start_NAME` if its `_is_async` is set. `function` runs only if
    the arguments do not fit its signature, or if `_is_native_enabled` is not set. The entry point's full name is
    `entry_prefix` followed by the name in the body, or by that name's value in `entry_names` (see `kernels.native`).

    The body may also be `if not self.ATTRIBUTE_NAME.try_NAME(...): ...`. `function` runs if that call returns False.
    """
    _, *parameters = inspect.signature(function).parameters.values()
    # Trace the body once, with each `inspect.Parameter` as the value of that parameter.
    recorder = _CallRecorder()
    result = function(SimpleNamespace(**{attribute_name: recorder}), *parameters)
    arguments = recorder.arguments
    entry_name = entry_prefix + (entry_names[recorder.name] if entry_names else recorder.name)
    parameter_names = [parameter.name for parameter in parameters]
    defaults = [argument.default if isinstance(argument, inspect.Parameter) else argument for argument in arguments]

    method, entry_points = _MethodType(), native.load_entry_points()
    method._returns_none = result is None
    method._can_decline = recorder.name.startswith("try_")
    if result is not None and result is not recorder:
        method._convert_result = wrap_request
    if handle_class:
        method._handle_type = handle_class
    method._attributes, method._function, method._frontend_type = {}, function, FrontendBase
    method._keepalive = parameter_names, defaults
    fields: Any = layout.NativeMethod.from_address(id(method))
    fields.vectorcall = entry_points["call_native_method"]
    fields.entry_points = entry_points[entry_name], entry_points[entry_name.replace("run_", "start_")]
    fields.parameter_count, fields.parameter_names = len(parameter_names), tuple(map(id, parameter_names))
    fields.argument_count, fields.default_arguments = len(defaults), tuple(map(id, defaults))
    for index, parameter in enumerate(parameters):
        positions = [position for position, argument in enumerate(arguments) if argument is parameter]
        assert len(positions) in (1, 2), f"{function.__name__} uses {parameter.name} {len(positions)} times"
        fields.first_argument_indices[index], fields.last_argument_indices[index] = positions[0], positions[-1]
        fields.required_mask |= (parameter.default is parameter.empty) << index
    method.__annotations__ = function.__annotations__  # since Python 3.14, `update_wrapper` does not copy these
    return functools.update_wrapper(method, function)  # type: ignore[return-value]
