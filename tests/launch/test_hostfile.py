"""Hostfiles as people save them, and the placement that follows from them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdgluon.errors import UsageError
from hvdgluon.launch import JobSpec
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.hostfile import HostEntry, parse_hosts, read_hosts
from hvdgluon.launch.plan import describe_placement

ENTRIES = st.lists(
    st.builds(
        HostEntry,
        st.sampled_from(["gpu1", "GPU-2.example", "10.0.0.7", "node_3", "localhost"]),
        st.sampled_from([None, "ann", "a.b-c", "ann@corp"]),
        st.none() | st.integers(1, 65535),
        st.none() | st.integers(1, 512),
    ),
    min_size=1,
    unique_by=lambda entry: entry.name,
)
SPACE = st.sampled_from(["", " ", "\t", " \t ", "\xa0"])
COMMENT = st.sampled_from(["", "#", "# büro slots=9", "#old:22 # twice"])


def parse_hostfile(data, name):
    return parse_hosts(data, name, colon_is_slots=False)


@given(ENTRIES, st.data())
def test_the_way_a_file_was_saved_does_not_matter(entries, data):
    def any_of(*choices):
        return data.draw(st.sampled_from(choices))

    lines = []
    for entry in entries:
        text = f"{entry.user}@{entry.name}" if entry.user else entry.name
        if entry.port:
            is_clear = entry.slots or entry.port >= 1024
            text += any_of(" port=", ":" if is_clear else "\tPORT = ") + str(entry.port)
        if entry.slots:
            text += any_of(" ", "\t") + any_of("slots=", "slots = ", "SLOTS=") + str(entry.slots)
            text += any_of("", " max_slots=999")
        lines += [data.draw(SPACE) + data.draw(COMMENT)] * any_of(0, 1)
        lines.append(data.draw(SPACE) + text + data.draw(SPACE) + data.draw(COMMENT))
    text = any_of("\n", "\r\n", "\r").join(lines + [""] * any_of(0, 1, 2))
    assert parse_hostfile(text.encode(any_of("utf-8", "utf-8-sig", "utf-16")), "hosts") == entries


@pytest.mark.parametrize(
    "line",
    [
        *["a slots=0", "a slots=x", "a slots=2 slots=3", "a b", "a 4", "a,,b", "a:0", "a:70000"],
        *["a:ssh", "-v", "@a", "fe80::1", "slots=4", "a;b", "a port=0", "a:2 port=3 slots=4"],
    ],
)
def test_a_bad_line_is_named_by_number(line):
    with pytest.raises(UsageError, match=r"^hosts, line 3: "):
        parse_hostfile(f"# mine\r\ngood\r\n{line}\r\n".encode(), "hosts")


@pytest.mark.parametrize("number", [1, 3, 22, 1023])
def test_a_number_that_could_be_a_port_or_slots_is_refused(number):
    with pytest.raises(
        UsageError, match=f"line 2: .*`me@b slots={number}` or `me@b port={number}`"
    ):
        parse_hostfile(f"a:2222\nme@b:{number}\n".encode(), "hosts")


def test_a_line_may_tell_what_its_number_is():
    assert parse_hostfile(b"a:2222\nb:22 slots=3\nc:3 port=22, d", "hosts") == [
        HostEntry("a", port=2222),
        HostEntry("b", port=22, slots=3),
        HostEntry("c", port=22, slots=3),
        HostEntry("d"),
    ]


def test_a_list_has_slots_after_a_colon(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_hosts("a:4,me@b") == [HostEntry("a", slots=4), HostEntry("b", "me")]
    assert read_hosts("a:4 port=22,a:1 port=22") == [HostEntry("a", port=22, slots=5)]
    assert read_hosts("a:2222,a:2223") == [HostEntry("a", port=2222), HostEntry("a", port=2223)]
    (tmp_path / "a:4").write_text("b")
    assert read_hosts("a:4") == [HostEntry("b")]
    (tmp_path / "empty").write_text("# none\n")
    for argument, words in [("typo", "No such file"), ("empty", "no hosts"), ("a:0", "1 or more")]:
        with pytest.raises(UsageError, match=words):
            read_hosts(argument)


@pytest.mark.parametrize(
    ("lines", "workers", "hosts"),
    [
        ("b slots=2,a slots=2", 3, "bba"),
        ("b,a,c", 5, "bbaac"),
        ("a,b slots=3,c", 4, "abbb"),
        ("a,a,a,b,b", 5, "aaabb"),
    ],
)
def test_ranks_follow_the_files_order(lines, workers, hosts):
    cluster = Cluster(parse_hostfile(lines.replace(",", "\n").encode(), "hosts"))
    assert "".join(map(str, cluster.host_of_each_worker(workers))) == hosts


def test_a_file_with_a_line_for_each_slot_gives_a_single_line_one():
    assert [host.slots for host in parse_hostfile(b"a\na\nb", "hosts")] == [2, 1]


def test_servers_go_round_the_hosts():
    spec = JobSpec(["echo", "a b"], 3, "kvstore", 3, cluster=Cluster(read_hosts("b:2,a:2")))
    assert describe_placement(spec).splitlines() == [
        "b  worker 0, worker 1, server 0, server 2, scheduler",
        "a  worker 2, server 1",
        "Each worker runs (kvstore, ssh): echo 'a b'",
    ]


def test_ranges_stand_for_their_hosts():
    found = read_hosts("gpu[08-10,12]:4,r[1-2]n[1,3],login")
    assert [host.name for host in found] == [
        *("gpu08", "gpu09", "gpu10", "gpu12", "r1n1", "r1n3", "r2n1", "r2n3", "login")
    ]
    assert [host.slots for host in found[3:5]] == [4, None]
    assert parse_hostfile(b"gpu[08-10,12] slots=4", "hosts") == found[:4]


@given(st.integers(0, 9999), st.integers(1, 30), st.integers(1, 5))
def test_a_range_keeps_the_width_of_its_first_number(first, count, width):
    names = [f"n{number:0{width}}" for number in range(first, first + count)]
    found = read_hosts(f"n[{names[0][1:]}-{names[-1][1:]}]")
    assert [host.name for host in found] == names


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gpu[4-1]", "not a rising range"),
        ("gpu[a-c]", "not a rising range"),
        ("gpu[1-4", "is not a host"),
        ("gpu[1-999999999]", "more than 4,096"),
        ("a[1-100]b[1-100]", "more than 4,096"),
    ],
)
def test_a_bad_range_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        read_hosts(text)
