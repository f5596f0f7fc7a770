import functools
import os
import zipfile
from unittest import mock

import pytest

from benchmarks import compare, sections
from benchmarks.contenders import HUMMING, SGLANG, Settings
from benchmarks.jobs import jobs_for
from benchmarks.report import report
from benchmarks.sections import SECTIONS, Section
from benchmarks.turns import Job, Measured, Patience, take_turns
from moe_jax.bench.cases import SHAPES, Case, Shape
from moe_jax.bench.results import OURS, Measurement, Results
from tests.bench.faulty_contender import Faulty


def results_of(times, device="a card"):
    measurements = {
        (name, Case(SHAPES[shape], 8192)): (
            Measurement(time, 1e-3, 10**6, "mosaic") if time else Measurement(failure="timed out")
        )
        for (name, shape), time in times.items()
    }
    return Results(device, {"jax": "0"}, measurements)


def test_a_case_that_goes_wrong_loses_no_other():
    def job(*names):
        return Job("faulty", Faulty, [Case(Shape(name, 1, 1, 1, 1), 5) for name in names])

    jobs = [job("does not compile"), job("raises", "faults", "fine", "hangs"), job("crashes")]

    events = [event for event in take_turns(jobs, Patience(60, 2)) if isinstance(event, Measured)]

    assert [(e.case.shape.name, e.measurement.failure or e.measurement[0]) for e in events] == [
        ("does not compile", "while compiling: RuntimeError: no compiler"),
        ("raises", "ArithmeticError: wrong answer"),
        ("faults", "RuntimeError: illegal address"),
        ("crashes", "the process ended with 7"),
        ("fine", 5),
        ("hangs", "timed out"),
    ]


def test_a_job_that_finds_the_memory_taken_compiles_again_when_others_have_ended(tmp_path):
    build, names = functools.partial(Faulty, tmp_path), ("never fits", "fits later", "fine")
    jobs = [Job("faulty", build, [Case(Shape(name, 1, 1, 1, 1), 5)]) for name in names]

    events = [event for event in take_turns(jobs, Patience(60, 2)) if isinstance(event, Measured)]

    assert [(e.case.shape.name, e.measurement.failure or e.measurement[0]) for e in events] == [
        ("fine", 5),
        ("fits later", 5),
        ("never fits", "while compiling: RuntimeError: CUDA out of memory"),
    ]


@mock.patch.dict(os.environ)
def test_a_comparison_saves_what_it_prints(tmp_path, capsys):
    options = "--device cpu --peers ragged_dot --shapes 32x16x4x2 --tokens 130"

    assert compare.main([*options.split(), "--out", str(tmp_path / "out.json")]) == 0

    results = Results.load(tmp_path / "out.json")
    ours, theirs = (found.microseconds for found in results.measurements.values())
    printed = capsys.readouterr().out
    assert printed == report(results) + "\n"
    assert f" ({theirs / ours:.2f})" in printed.splitlines()[-1]


@mock.patch.dict(os.environ)
def test_each_section_gets_a_file_and_a_case_in_two_is_timed_once(tmp_path, monkeypatch):
    def count_turns(jobs, patience):
        entries = [(job.name, case) for job in jobs for case in job.cases]
        return [Measured(*entry, Measurement(n, 0.0)) for n, entry in enumerate(entries, 1)]

    monkeypatch.setattr(compare, "take_turns", count_turns)
    options = "--device cpu --peers --shapes 8x8x2x1 --tokens 16 --sections forward scaling skewed"

    assert compare.main([*options.split(), "--out", str(tmp_path / "new")]) == 0

    files = {path.stem: Results.load(path).measurements for path in (tmp_path / "new").iterdir()}
    assert {
        name: [(case.routing, found.microseconds) for (_, case), found in own.items()]
        for name, own in files.items()
    } == {"forward": [("uniform", 1)], "scaling": [("uniform", 1)], "skewed": [("skewed", 2)]}


def test_the_whole_comparison_has_each_case_once_in_about_as_many_processes_as_cores():
    entries = [entry for section in SECTIONS.values() for entry in section.entries()]

    jobs = list(jobs_for(entries, Settings("cpu", "auto", None), 16))

    timed = [(job.name, case) for job in jobs for case in job.cases]
    assert len(timed) == len(set(timed)) and set(timed) == set(entries)
    ours = [len(job.cases) for job in jobs if job.name == OURS]
    assert 8 <= len(ours) < len(jobs) <= 18 and max(ours) < 2 * min(ours)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "needs --sglang-wheel"),
        ("--sglang-wheel other.whl", "not a wheel of sglang"),
        ("--backward --peers sglang", "sglang has no backward pass"),
        ("--schemes int4 --peers torch", "torch takes none of these cases"),
        ("--schemes fp8_block --shapes gpt-oss-20b --peers sglang", "multiples of 128"),
        ("--schemes int4 --peers humming", "pip install humming-kernels"),
        ("--sections int4 --backward", "A section has its own"),
        ("--schemes int3", "Unknown scheme 'int3'"),
        ("--peers --routing missing.npz", "Cannot read routing from missing.npz"),
    ],
)
def test_bad_options_are_refused_before_any_work(tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compare, "has_humming", lambda: False)
    zipfile.ZipFile("other.whl", "w").close()

    with pytest.raises(SystemExit, match="2"):
        compare.main(["--out", "out.json", *options.split()])

    assert message in capsys.readouterr().err


def test_the_mean_is_geometric_and_says_when_shapes_are_missing():
    ours = {(OURS, "mixtral"): 100, (OURS, "olmoe"): 10, (OURS, "qwen3-30b"): None}
    theirs = {(SGLANG, "mixtral"): 800, (SGLANG, "olmoe"): 5, (SGLANG, "qwen3-30b"): 1}

    text = report(results_of(ours | theirs))

    assert "| mixtral | 8192 | – | 100 | 800 (8.00) |" in text
    assert "| geometric mean | 8192 |  |  | (2.00 of 2 shapes) |" in text
    assert "moe-jax failed on qwen3-30b, T=8192: timed out" in text


def test_stored_times_stand_in_on_their_own_kind_of_card_only():
    times = {(OURS, "mixtral"): 4609}

    on_h100 = report(results_of(times, "NVIDIA H100 80GB HBM3"))

    assert "SGLang (stored)" in on_h100 and "9218 (2.00)" in on_h100
    assert "SGLang" not in report(results_of(times))


def test_each_scheme_has_its_own_peers():
    times = {"fp8_block": 400, "int4_w4a16": 131.5, "mxfp4": 300}
    cases = {scheme: Case(SHAPES["mixtral"], 16, scheme) for scheme in times}
    found = {(OURS, cases[s]): Measurement(time, 1e-3, 0, "mosaic") for s, time in times.items()}
    found[SGLANG, cases["fp8_block"]] = Measurement(600, 1e-3)

    text = report(Results("NVIDIA H100 80GB HBM3", {}, found))

    _, fp8, int4, mxfp4 = text.split("moe-jax in ")
    assert "| SGLang | Humming (stored) |" in fp8 and "| 600 (1.50) | 468 (1.17) |" in fp8
    assert "Marlin (stored)" in int4 and "263 (2.00)" in int4
    assert "Floor" not in mxfp4


@pytest.mark.parametrize("has_humming", [False, True])
def test_peers_get_only_the_cases_that_they_can_do_and_are_strong_in(monkeypatch, has_humming):
    monkeypatch.setattr(sections, "has_humming", lambda: has_humming)
    schemes = ["bf16", "fp8_block", "int4_w4a16", "mxfp4"]

    entries = Section([SHAPES["olmoe"], SHAPES["gpt-oss-20b"]], [16], schemes).entries()

    def cases_of(peer):
        return [(case.scheme, case.shape.name) for name, case in entries if name == peer]

    assert len(cases_of(OURS)) == 8
    assert cases_of(SGLANG) == [("bf16", "olmoe"), ("bf16", "gpt-oss-20b"), ("fp8_block", "olmoe")]
    assert cases_of(HUMMING) == [("fp8_block", "olmoe"), ("int4_w4a16", "olmoe")] * has_humming


@pytest.mark.parametrize(
    "text", ["", "[]", '{"device": "cpu"}', '{"device": "", "versions": {}, "measurements": [1]}']
)
def test_a_damaged_results_file_is_named(tmp_path, text):
    (tmp_path / "cut.json").write_text(text)

    with pytest.raises(ValueError, match=r"cut\.json is not a file of results"):
        Results.load(tmp_path / "cut.json")
