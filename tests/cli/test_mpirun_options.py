import pytest

from shoal.cli.mpirun_options import translate_arguments

OPTIONS_WITH_VALUE = {"-n", "-x", "--log-dir", "--bind-to", "--wdir", "--hosts", "--hostfile", "--nproc-per-node"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-np 2 job.py -np 3 --host a", "-n 2 job.py -np 3 --host a"),
        ("--np=2 -l -m module", "-n 2 --tag-output -m module"),
        ("-n2 -oversubscribe -bind-to core job.py", "-n2 --bind-to core job.py"),
        ("-genv A 1 -env B=2 -x C=3 job.py", "-x A=1 -x B=2 -x C=3 job.py"),
        ("--log-dir -np --log-dir=-f -- -H", "--log-dir -np --log-dir=-f -- -H"),
        ("-H a,b -ppn 2 -machinefile=hosts job.py", "--hosts a,b --nproc-per-node 2 --hostfile hosts job.py"),
        ("-n 2 cut -d : -f 1", "-n 2 cut -d : -f 1"),
    ],
)
def test_options_are_translated_up_to_the_program(arguments, expected):
    assert translate_arguments(arguments.split(), OPTIONS_WITH_VALUE) == expected.split()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-npersocket 2 job.py", "-npersocket .* --nproc-per-node"),
        ("-map-by core job.py", "-map-by .* --bind-to"),
        ("-n 1 server.py : -n 3 worker.py", "PROGRAM : -n N"),
        ("-genv A", "-genv requires NAME VALUE"),
    ],
)
def test_an_unsupported_option_is_named_with_its_alternative(arguments, message):
    with pytest.raises(ValueError, match=message):
        translate_arguments(arguments.split(), OPTIONS_WITH_VALUE)
