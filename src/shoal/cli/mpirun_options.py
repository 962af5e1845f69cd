"""Translating mpirun's option names for `shoal run`, and rejecting the unsupported ones with advice.

The translation runs before the option parser, which would read `-np` as `-n p` and `-mca` as `-m -c -a`.
"""

from collections import deque
from collections.abc import Collection, Sequence
from itertools import pairwise

# Options of Open MPI and Hydra. Both accept one leading dash or two, so the keys omit them.
_OPTION_ALIASES = {
    **dict.fromkeys(["n", "np"], "-n"),
    **dict.fromkeys(["tag-output", "prepend-rank", "l"], "--tag-output"),
    **dict.fromkeys(["H", "host", "hosts"], "--hosts"),
    **dict.fromkeys(["f", "hostfile", "machinefile"], "--hostfile"),
    **dict.fromkeys(["N", "ppn", "perhost", "npernode"], "--nproc-per-node"),
    "bind-to": "--bind-to",
    "wdir": "--wdir",
    "wd": "--wdir",
}
_IGNORED_OPTIONS = {"oversubscribe", "allow-run-as-root", "use-hwthread-cpus", "genvall", "envall"}
_ENV_OPTIONS = {"genv", "env"}
_ADVICE_BY_OPTION = {
    name: advice
    for names, advice in {
        "rankfile npersocket pernode": "use --hosts, --nproc-per-node and --bind-to",
        "map-by rank-by cpu-set cpu-list cpus-per-proc report-bindings": "use --bind-to or taskset(1)",
        "mca gmca": "remove the option, or with --real-mpi4py pass the parameter as -x OMPI_MCA_NAME=VALUE",
        "output output-filename outfile-pattern errfile-pattern": "use --tag-output or --log-dir",
        "timeout": "run the program under timeout(1), or set SHOAL_TIMEOUT to limit each wait for a rank",
    }.items()
    for name in names.split()
}


def translate_arguments(arguments: Sequence[str], options_with_value: Collection[str]) -> list[str]:
    """Rewrite mpirun's options in `arguments`, up to the program. Raise `ValueError` for an unsupported one."""
    remaining = deque(arguments)
    translated = []
    while remaining and remaining[0].startswith("-") and remaining[0] != "--":
        option, equals, value = remaining.popleft().partition("=")
        name = option.lstrip("-")
        if name in _ADVICE_BY_OPTION:
            raise ValueError(f"mpirun's option {option} is not supported: {_ADVICE_BY_OPTION[name]}")
        if name in _IGNORED_OPTIONS:
            continue
        if equals and (name in _OPTION_ALIASES or name in _ENV_OPTIONS):
            remaining.appendleft(value)
            equals = value = ""
        if name in _ENV_OPTIONS:
            translated += ["-x", _pop_assignment(option, remaining)]
            continue
        option = _OPTION_ALIASES.get(name, option)
        translated.append(option + equals + value)
        if option in options_with_value and not equals and remaining:
            translated.append(remaining.popleft())
    if any(first == ":" and second in ("-n", "-np", "--np") for first, second in pairwise(remaining)):
        raise ValueError("mpirun's `PROGRAM : -n N PROGRAM` is not supported: use one script that branches on $RANK")
    return [*translated, *remaining]


def _pop_assignment(option: str, remaining: deque[str]) -> str:
    """Remove `NAME VALUE` or `NAME=VALUE` from the front of `remaining`, and return it as `NAME=VALUE`."""
    if remaining and "=" in remaining[0]:
        return remaining.popleft()
    if len(remaining) < 2:
        raise ValueError(f"{option} requires NAME VALUE")
    return f"{remaining.popleft()}={remaining.popleft()}"
