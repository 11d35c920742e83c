"""Host files and the output of discovery scripts, as people write them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstore_hvd.cli.launch import hosts
from kvstore_hvd.cli.launch.flags import CommandLine
from kvstore_hvd.cli.launch.growth import Growth

pytestmark = pytest.mark.once
FORMS = [
    "{} slots={}",
    "{}:{}",
    "  {}\tSlots = {}  # a comment",
    "{} max_slots={}",
    "{} max-slots=64 slots={}",
    "{} : {} ",
    None,  # a line for each slot
]
names = st.sampled_from(["a", "node-2.example", "10.0.0.7", "GPU_box"])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.dictionaries(names, st.tuples(st.integers(2, 5), st.sampled_from(FORMS)), min_size=1),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n", "\n \t\n# a: note\n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.booleans(),
)
def test_every_spelling_gives_the_same_slots(listed, line_end, encoding, ends_its_line):
    lines = []
    for host, (slots, form) in listed.items():
        lines += [form.format(host, slots)] if form else [host] * slots
    data = (line_end.join(lines) + line_end * ends_its_line).encode(encoding)
    entries = hosts.parse(hosts.lines_of(data))
    expected = [(host, slots) for host, (slots, _) in listed.items()]
    assert list(hosts.from_file(entries, None, 2).items()) == expected
    assert list(hosts.from_script(entries, None).items()) == expected


def hosts_of(folder, flag, text, *flags):
    (file := folder / "hosts").write_text(text)
    source = str(file) if flag == "--hostfile" else f"cat {file}"
    return Growth(CommandLine.read([flag, source, *flags, "true"])).await_hosts([])


@pytest.mark.parametrize(
    ("flag", "text", "flags", "expected"),
    [
        ("--hostfile", "a\nb\n", "-np 5", {"a": 3, "b": 2}),
        ("--hostfile", "a\nb\n", "-np 3 --slots-per-host 2", {"a": 2, "b": 2}),
        ("--hostfile", "a:2\nb:0\nA:2\n", "-np 4", {"a": 4}),
        ("--host-discovery-script", "a:2\na:2\nb:4\n", "--min-np 2 --max-np 5", {"a": 2, "b": 3}),
        ("--host-discovery-script", "a\na\n", "--min-np 1 --slots-per-host 3", {"a": 3}),
    ],
)
def test_defaults_and_repeated_hosts(tmp_path, flag, text, flags, expected):
    assert hosts_of(tmp_path, flag, text, *flags.split()) == expected


@pytest.mark.parametrize("flag", ["--hostfile", "--host-discovery-script"])
@pytest.mark.parametrize("line", ["b slots=two", "b 4", "b slot=4", "b:-1", "b;reboot", "b:2,c:2"])
def test_a_line_that_cannot_be_read_is_named(tmp_path, flag, line):
    with pytest.raises(SystemExit, match=f"line 3, '{line}'. Give one host a line"):
        hosts_of(tmp_path, flag, f"a:2\n\n{line}\n", "-np", "2")


@pytest.mark.parametrize(("text", "room"), [("a slots=2\n", 2), ("# none\n", 0)])
def test_too_few_slots_are_refused(tmp_path, text, room):
    with pytest.raises(SystemExit, match=f"room for {room} ranks, and the job needs 3"):
        hosts_of(tmp_path, "--hostfile", text, "-np", "3")


@pytest.mark.parametrize("flags", ["-np 2 --min-np 4", "-np 4 --max-np 2", "-np 1 --max-np -1"])
def test_limits_that_contradict_each_other_are_refused(tmp_path, flags):
    with pytest.raises(SystemExit, match="--min-np <= --max-np"):
        hosts_of(tmp_path, "--host-discovery-script", "a:8\n", *flags.split())
