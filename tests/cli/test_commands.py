import json
import subprocess
import sys

import pytest

import frnccl
from frnccl.cli import output
from frnccl.cli.commands import frnccl as commands
from tests.cli.command import COMMAND, invoke, on_terminal
from tests.trace.dumps import entry, group_config, hang, write

ESCAPES = "tp\x1b[2J\x1b]0;owned\x07\n[frnccl] healthy: [bold red]\u202e"


@pytest.fixture
def hung(tmp_path):
    documents = hang()
    for rank in (0, 1):
        documents[rank]["entries"].append(entry(5, 1, "broadcast", group=("1", "tp"), pg_id=1))
        documents[rank]["pg_config"]["1"] = group_config("1", "tp", [0, 1])
    return write(tmp_path / "hung", documents)


def test_analyze_exits_by_the_verdict(hung, tmp_path):
    healthy, faulty = invoke("analyze", write(tmp_path / "fine", hang(culprit=None))), invoke("analyze", hung)
    assert (healthy.exit_code, faulty.exit_code) == (0, 1)
    assert faulty.stdout.startswith("[frnccl] missing_rank: rank 2 ")


def test_json_is_alone_on_standard_output(hung, tmp_path):
    (hung / "trace_3").write_bytes(b"")
    assert json.loads(invoke("analyze", hung, "--json", "--html", tmp_path / "a/b.html").stdout)["culprits"] == [2]
    assert "never issued" in (tmp_path / "a/b.html").read_text()
    shown = invoke("show", hung, "--json")
    assert len(json.loads(shown.stdout)) == 16
    assert "trace_3: the file is empty" in shown.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("analyze nowhere", "nowhere: No such file"),
        ("analyze", "set FRNCCL_DIR"),
        ("analyze hung --html hung/trace_0/page.html", "hung/trace_0"),
        ("show hung --rank 3-1", "neither a rank nor a rising range"),
        ("show hung --rank 9", "the job has ranks 0 to 3"),
        ("show hung --group dp", "there are default_pg, tp"),
        ("show hung --state stuck", "'stuck' is not one of"),
        ("diff hung hung", "FRNCCL_HASH"),
        ("export hung --out x", "--format"),
        ("export hung --format torch --out hung", "holds the input"),
    ],
)
def test_unusable_input_exits_2_and_names_the_cause(hung, monkeypatch, arguments, cause):
    monkeypatch.chdir(hung.parent)
    monkeypatch.setenv("FRNCCL_DIR", "absent")
    result = invoke(*arguments.split())
    assert result.exit_code == 2
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ("--rank 0-1,3 --last 1", [(0, "broadcast", 1), (1, "broadcast", 1), (3, "all_reduce", 5)]),
        ("--group tp", [(0, "broadcast", 1), (1, "broadcast", 1)]),
        ("--state unfinished --rank 1-2", [(1, "all_reduce", 5)]),
        ("--state queued --group 0 --rank 3", [(3, "all_reduce", 5)]),
        ("--state completed --group default_pg --rank 0 --last 1", [(0, "all_reduce", 4)]),
        ("--state timed_out", []),
    ],
)
def test_show_filters(hung, filters, expected):
    records = json.loads(invoke("show", hung, "--json", *filters.split()).stdout)
    assert [(record["rank"], record["name"], record["seq"]) for record in records] == expected


def test_show_prints_aligned_columns_in_a_pipe(hung):
    header, line = invoke("show", hung, "--rank", 3, "--last", 1).stdout.splitlines()
    for title, cell in {"GROUP": "default_pg", "TENSORS": "float32[4]", "CALL SITE": "train.py:24 in step"}.items():
        assert header.index(title) == line.index(cell)


def test_show_ends_quietly_when_its_reader_does(tmp_path):
    folder = write(tmp_path, hang(steps=2000))
    with subprocess.Popen([*COMMAND, "show", folder], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"RANK")
        process.stdout.close()
        assert process.stderr.read() == b""


def test_export_lists_its_files(hung, tmp_path):
    files = json.loads(invoke("export", hung, "--format", "torch", "--out", tmp_path / "out", "--json").stdout)["files"]
    assert frnccl.analyze(*files).culprits == [2]
    again = invoke("export", hung, "--format", "torch", "--out", tmp_path / "out", "--rank", "0-1")
    assert again.exit_code == 2
    assert "nccl_trace_rank_2" in again.stderr


@pytest.mark.parametrize("command", ["analyze", "show"])
def test_a_terminal_gets_colour_unless_it_is_declined(hung, command):
    assert "\x1b[1" in on_terminal(command, hung)
    plain = on_terminal(command, hung, NO_COLOR="1")
    assert "all_reduce" in plain
    assert "\x1b[1" not in plain


@pytest.mark.parametrize("command", ["analyze", "show", "status"])
def test_text_from_traces_cannot_act_on_a_terminal(tmp_path, command):
    documents = hang(group=("0", ESCAPES))
    for document in documents:
        document["pg_config"]["0"]["desc"] = ESCAPES
    (write(tmp_path, documents) / "trace_9\x1b[2J").write_bytes(b"")
    text = on_terminal(command, tmp_path)
    assert "[bold red]" in text
    assert not any(danger in text for danger in ("\x1b[2J", "\x1b]", "\x07", "\u202e", "\n[frnccl] healthy"))


def test_slow_work_shows_a_progress_bar_only_on_a_terminal(hung, monkeypatch, capsys):
    monkeypatch.setattr(output, "_BAR_AFTER_S", 0)
    monkeypatch.setenv("TERM", "xterm")
    output.load([str(hung)])
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    output.load([str(hung)])
    assert "Reading dumps" in capsys.readouterr().err


def imported_by(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments], capture_output=True, text=True
    )
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_help_loads_nothing_heavy_and_analysis_needs_no_torch(hung, tmp_path):
    assert imported_by("--help") & {"click", "numpy", "rich", "torch"} == {"click"}
    assert imported_by("analyze", hung, "--html", tmp_path / "a.html") & {"numpy", "torch", "frnccl._C"} == {"numpy"}


@pytest.mark.parametrize("command", commands.commands)
def test_every_command_has_examples_and_json(command):
    text = invoke(command, "--help").stdout
    assert "Examples:" in text
    assert "--json" in text


def test_version():
    assert invoke("--version").stdout == f"frnccl {frnccl.__version__}\n"
