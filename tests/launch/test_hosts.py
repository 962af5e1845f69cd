import pytest

from shoal.launch.cluster.hosts import HostError, assign_ranks, read_hosts, resolve_slot_counts


def list_slot_counts(hosts):
    return [(host.name, host.slot_count) for host in hosts]


@pytest.mark.parametrize(
    ("host_list", "expected"),
    [
        ("a:8,b:8", [("a", 8), ("b", 8)]),
        ("me@a.example:2, 10.0.0.2,", [("me@a.example", 2), ("10.0.0.2", None)]),
        ("a,b,a,a:2,c:0", [("a", 4), ("b", None)]),
    ],
)
def test_a_host_list_specifies_each_hosts_slot_count(host_list, expected):
    assert list_slot_counts(read_hosts(host_list, None)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# Open MPI\na slots=4 max_slots=8\n\nb slots = 2  # small\nc max-slots=3", [("a", 4), ("b", 2), ("c", 3)]),
        ("a:4\r\nb:2 binding=none user=me\r\nc\r\n", [("a", 4), ("me@b", 2), ("c", None)]),
        ("a\na\nb\nb\nb\n", [("a", 2), ("b", 3)]),
    ],
    ids=["Open MPI", "MPICH", "PBS"],
)
def test_a_hostfile_specifies_each_hosts_slot_count(tmp_path, text, expected):
    (tmp_path / "hosts").write_text(text)
    assert list_slot_counts(read_hosts(None, tmp_path / "hosts")) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nb slots=many", "line 2 of .* has slots=many, expected an integer"),
        ("a slot=8", "has slot=8, expected slots=8"),
        ("a 8", "has '8' after the host"),
        ("a:-1", "has the entry 'a:-1'"),
        ("-v", "has the entry '-v'"),
        ("[fd00::1]:2", "IPv6 addresses are not supported"),
        ("# empty", "lists no host"),
    ],
)
def test_an_invalid_hostfile_is_rejected_with_the_cause(tmp_path, text, message):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(HostError, match=message):
        read_hosts(None, tmp_path / "hosts")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_a_hostfile_may_have_any_common_encoding(tmp_path, encoding):
    (tmp_path / "hosts").write_text("a\tslots=2 # é\r\nb\r\n", encoding)
    assert list_slot_counts(read_hosts(None, tmp_path / "hosts")) == [("a", 2), ("b", None)]


def test_slurm_needs_an_allocation(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_NODELIST", raising=False)
    with pytest.raises(HostError, match="SLURM_JOB_NODELIST is unset"):
        read_hosts("slurm", None)


@pytest.mark.parametrize(
    ("host_list", "rank_count", "expected"),
    [
        ("a:2,b:3", None, [[0, 1], [2, 3, 4]]),
        ("a:2,b:2,c:2", 3, [[0, 1], [2], []]),
        ("a,b", None, [[0], [1]]),
        ("a,b", 5, [[0, 1, 2], [3, 4]]),
        ("a,b:1,c", 5, [[0, 1], [2], [3, 4]]),
        ("a,b,c", 2, [[0], [1], []]),
    ],
)
def test_ranks_fill_the_hosts_in_order_and_the_remaining_hosts_are_spares(host_list, rank_count, expected):
    slot_counts = resolve_slot_counts(read_hosts(host_list, None), rank_count)
    assert list(map(list, assign_ranks(slot_counts, rank_count))) == expected


def test_more_ranks_than_slots_are_rejected():
    with pytest.raises(HostError, match="-n 5 exceeds the 4 slots"):
        assign_ranks([2, 2], 5)
