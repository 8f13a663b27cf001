"""Reading, checking and planning a batch. Nothing here exports."""

import json
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import qexport
from qexport.batch.file import BatchFile
from qexport.batch.file_transfer import Parcel, local_inputs, with_inputs
from qexport.batch.local import next_job
from qexport.batch.ray_tasks import Installation
from qexport.data.folders import CALIBRATION
from qexport.data.reading import read_data
from qexport.host.sdk import qnn_version
from qexport.plan.options import ExportOptions

from support.inprocess import as_process, run

FIXTURE = Path(__file__).parents[1] / "fixtures/batch-format-1.yaml"
STORED = FIXTURE.parent / "bundles-0.2.0/gemma4-SM8550-hybrid"
CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("batch-*.yaml"))
TINY = 'model: "./tiny [modèle]"'


@pytest.fixture
def write(tmp_path, checkpoint, tiny_options):
    """Writes a batch file beside a checkpoint and a text."""
    shutil.copytree(checkpoint, tmp_path / checkpoint.name)
    shutil.copy(tiny_options["calib"], tmp_path)

    def write(text):
        (tmp_path / "batch.yaml").write_bytes(text.encode())
        return tmp_path / "batch.yaml"

    return write


@pytest.fixture
def clean():
    return FIXTURE.read_text(encoding="utf-8")


def test_format_1_expands_into_named_jobs_that_share_work(write, clean, tmp_path):
    plan = qexport.plan_batch(write(clean), tmp_path / "out")
    assert {job.name.removeprefix("tiny-modèle-"): job.quantization for job in plan.jobs} == {
        "SM8450-16a8w-kv": 1,
        "SM8450-16a8w-hybrid": 1,
        "SM8550-16a4w_block-kv": 2,
        "SM8550-16a4w_block-hybrid": 2,
        "SM8750-16a4w_block-kv": 3,
        "SM8750-16a4w_block-hybrid": 3,
        "SM8650-16a8w-hybrid-context64": 4,
        "SM8650-16a8w-hybrid-context128": 5,
        "flagship": 3,
    }
    assert {(job.plan.model, job.plan.calib_file) for job in plan.jobs} == {
        (str(tmp_path / "tiny [modèle]"), str(tmp_path / "prose.txt"))
    }
    assert [job.plan.verify for job in plan.jobs] == [True] * 6 + [False, False, True]
    assert not any(job.plan.verify for job in qexport.plan_batch(write(clean), verify=False).jobs)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "  # why\n\n"),
        lambda text: text.replace("SM8", "sm8").replace("kv", "KV").replace("16a8w", "16A8W"),
        lambda text: text.replace("jobs:", "Jobs:").replace("soc:", "SoC:").replace("calib_tokens", "calib-tokens"),
        lambda text: text.replace("64", '"64"').replace("version: 1", "version: '1'"),
        lambda text: text + f"  - {{{TINY}, soc: sm8550, recipe: 16a4w_block}}\n",
    ],
    ids=["bom-crlf", "comments", "case", "keys", "quotes", "job-repeated"],
)
def test_files_as_people_save_them_give_the_same_jobs(write, clean, change):
    assert qexport.plan_batch(write(change(clean))) == qexport.plan_batch(write(clean))


def test_all_mistakes_are_reported_together_before_any_work(write, capsys, tmp_path):
    file = write(f"""\
defaults: {{{TINY}, soc: SM8550, context: 64}}
jbos: 1
jobs:
  - soc:
      - SM8650
      - "[red]SM9999"
    mode: [kv, hybrid]
  - {{contxt: 32, mode: fast, prefill: 8}}
  - {{soc: SM8350, recipe: 16a4w_block, prefill: 64}}
  - {{model: ./absent, calib: absent.txt}}
  - {{soc: [], out: a}}
  - {{out: ../escape, context: 4096}}
  - just text
  - {{shards: 3, runtime: "1.0", adapter: ./absent, calib: absent.txt, eval_text: ./gone.txt}}
  - {{max_size: 1 KB}}
  - {{max_size: lots, soc: nothing, recipe: ./none.yaml}}
""")
    result = as_process(capsys, "batch", file, "--out", tmp_path / "out")
    assert result.returncode == 2
    expected = [
        "line 2: the key 'jbos' is unknown",
        "line 6, job 1, soc: The SoC '[red]SM9999' is unknown",
        "line 8, job 2, contxt: the key 'contxt' is unknown",
        "line 8, job 2, mode: mode is 'fast'",
        "line 9, job 3, prefill: The prefill 64 is not shorter",
        "line 9, job 3, recipe: SM8350 (HTP V68) cannot run",
        "line 10, job 4, model: The model",
        "line 10, job 4, calib: Cannot read",
        "line 11, job 5, soc: the list is empty",
        "line 12, job 6, out: '../escape' cannot name a folder",
        "line 12, job 6, context: The context 4096 is too long",
        "line 13, job 7: expected options",
        "line 14, job 8, shards: 3 shards",
        "line 14, job 8, runtime: The runtime 1.0",
        "line 14, job 8, adapter: The adapter",
        "line 14, job 8, calib: Cannot read",
        "line 14, job 8, eval_text: Cannot read",
        "line 15, job 9, max_size: No mix fits",
        "line 16, job 10, max_size: max_size is 'lots'",
        "line 16, job 10, soc: The SoC 'nothing'",
        "line 16, job 10, recipe: The recipe",
    ]
    assert [text for text in expected if f"{file}, {text}" not in result.stderr] == []
    assert len(result.stderr.splitlines()) == len(expected)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds a list of jobs"),
        ("jobs: []", "line 1: 'jobs' must list at least one job"),
        ("format_version: 2\nsteps: []", "line 1: the file has format 2.*Upgrade"),
        ("jobs:\n- soc: SM8550\n  soc: SM8650", "line 3: the key 'soc' is repeated"),
        (f"jobs:\n- {TINY}\n  soc: SM8550\n  SOC: SM8650", "line 4, job 1: the key 'soc' is repeated"),
        (f"jobs:\n- {TINY}", "line 2, job 1, soc: 'soc' is required"),
        (f"defaults: {{soc: x}}\njobs:\n- {TINY}", "line 1, defaults, soc: The SoC 'x'"),
        ("jobs:\n- {model: {a: b}, soc: [[SM8550]]}", "job 1, model: .*\n.*job 1, soc: "),
        (f"jobs:\n- {{{', '.join(f'k{n}: {list(range(10))}' for n in range(12))}}}", "1,000,000,000,000 jobs.*1,000"),
    ],
)
def test_a_wrong_layout_is_refused(write, text, message):
    with pytest.raises(qexport.InputError, match=message):
        qexport.plan_batch(write(text))


def test_each_command_takes_the_defaults_that_it_has_a_use_for(write, capsys, tmp_path):
    shutil.copytree(STORED, tmp_path / "smollm2_135m")  # to compile, a short name is a folder too
    file = write(f"""\
defaults: {{{TINY}, soc: SM8550, context: 32, recipe: [16a8w, 16a4w_block], shards: 2}}
jobs:
  - command: [export, Quantize]
  - {{command: compile, model: smollm2_135m, soc: [SM8650, SM8750], mode: kv}}
""")
    batch = qexport.plan_batch(file, tmp_path / "out")
    found = {
        job.name: (job.plan.command, job.quantization, job.plan.context, len(job.plan.shards)) for job in batch.jobs
    }
    assert found == {
        "tiny-modèle-SM8550-16a8w-hybrid": ("export", 1, 32, 2),
        "tiny-modèle-SM8550-16a4w_block-hybrid": ("export", 2, 32, 2),
        "tiny-modèle-16a8w-quantized": ("quantize", 1, 32, 1),
        "tiny-modèle-16a4w_block-quantized": ("quantize", 2, 32, 1),
        "gemma4_text-SM8650-16a4w_block-kv": ("compile", None, 64, 2),
        "gemma4_text-SM8750-16a4w_block-kv": ("compile", None, 64, 2),
    }
    *_, first, second = batch.jobs
    assert next_job([second], [first], set(), first.memory_bytes + second.memory_bytes) is second

    table, document = (run(capsys, "batch", file, "--dry-run", *flags).out for flags in ([], ["--json"]))
    assert re.search("kv +compile +SM8750 +16a4w_block +stored ", table) and "Jobs: 6. Quantizations: 2." in table
    shown = json.loads(document)["jobs"][-1]
    assert shown["plan"]["model"] == "smollm2_135m" and shown["plan"]["model_identity"]
    assert shown["settings"]["mode"] == "kv" and "context" not in shown["settings"]
    assert tmp_path.name not in table + document


def test_the_mistakes_of_the_halves_have_their_lines(write, tmp_path):
    for name in ("stored", "out/first", "out/own"):
        shutil.copytree(STORED, tmp_path / name)
    file = write(f"""\
defaults: {{command: compile, model: stored, soc: SM8550, context: 64}}
jobs:
  - {{recipe: auto, calib: absent.txt}}
  - {{command: quantize, {TINY}, shards: 99}}
  - {{model: later, soc: SM9999}}
  - {{{TINY}}}
  - {{soc: SM8450, prefill: 64}}
  - {{command: link}}
  - {{max_size: 1 KB}}
  - {{command: quantize, {TINY}, out: first}}
  - {{model: out/first}}
  - {{model: out/own, out: own}}
""")
    with pytest.raises(qexport.InputError) as raised:
        qexport.plan_batch(file, tmp_path / "out")
    expected = [
        "line 3, job 1, recipe: recipe is an option of quantize and export",
        "line 3, job 1, calib: calib is an option of quantize and export",
        "line 4, job 2, shards: shards is an option of compile and export",
        "line 5, job 3, model: The folder .*later does not exist.*`command: export`",
        "line 5, job 3, soc: The SoC 'SM9999'",
        "line 6, job 4, model: .* is not a bundle",
        "line 7, job 5, soc: SM8450 .* cannot run this model",
        "line 7, job 5, prefill: The prefill 64",
        "line 8, job 6, command: command is 'link'",
        "line 9, job 7, max_size: .*The job is gemma4_text-SM8550-16a4w_block-hybrid",
        "line 11, job 9, model: A job of this batch writes .*first",
        "line 12, job 10, model: A job of this batch writes .*own",
    ]
    assert [text for text in expected if not re.search(text, str(raised.value))] == []
    assert len(str(raised.value).splitlines()) == len(expected)


def test_a_damaged_folder_fails_only_its_job(write, tmp_path):
    for name in ("whole", "cut"):
        shutil.copytree(STORED, tmp_path / name)
    (tmp_path / "cut/quantized.safetensors").write_bytes(b"")
    whole, cut = qexport.plan_batch(write("jobs: [{command: compile, model: [whole, cut], soc: SM8650}]")).jobs
    assert whole.plan and "does not match its checksum" in cut.error
    assert (whole.name, cut.name) == tuple(f"gemma4_text-SM8650-16a4w_block-hybrid-{end}" for end in ("whole", "cut"))


def test_a_node_needs_the_same_compiler_only_to_compile(tmp_path, monkeypatch):
    quantizing, compiling = Installation.here(compiles=False), Installation.here(compiles=True)
    compiling.check_node()
    with pytest.raises(qexport.InputError, match="other code or libraries"):
        quantizing._replace(code="other").check_node()
    with pytest.raises(qexport.InputError, match=f"another QNN or ExecuTorch.*{qnn_version()}"):
        compiling._replace(compiler="other").check_node()
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))  # which holds no QNN
    quantizing.check_node()
    with pytest.raises(qexport.InputError, match=r"The node .* cannot compile\. The QNN library"):
        compiling.check_node()


def test_the_current_folder_plays_no_part(write, tmp_path, monkeypatch):
    file = write("jobs: [{model: elsewhere, soc: SM8550}]")
    shutil.copytree(tmp_path / "tiny [modèle]", tmp_path / "cwd/elsewhere")
    monkeypatch.chdir(tmp_path / "cwd")
    with pytest.raises(qexport.InputError, match="is not a folder"):
        qexport.plan_batch(file)


def test_a_model_that_is_a_file_is_found_beside_the_batch_file(write, tmp_path):
    (tmp_path / "tuned.pth").touch()
    (request,) = BatchFile(write("jobs: [{model: tuned.pth, calib: 'hf:owner/name'}]")).requests()
    assert request.values == {"model": str(tmp_path / "tuned.pth"), "calib": "hf:owner/name"}


def test_models_of_one_name_get_folders_of_their_own(write, tmp_path):
    for folder in ("a/run/final", "b/run/final", "c/other/final"):
        shutil.copytree(tmp_path / "tiny [modèle]", tmp_path / folder)
    plan = qexport.plan_batch(write("jobs: [{model: [a/run/final, b/run/final, c/other/final], soc: SM8550}]"))
    assert len({job.name for job in plan.jobs}) == 3
    assert all(re.fullmatch("final-SM8550-16a4w_block-hybrid-[0-9a-f]{8}", job.name) for job in plan.jobs)
    flagged = qexport.plan_batch(tmp_path / "batch.yaml", verify=False, force=True)
    assert [job.name for job in flagged.jobs] == [job.name for job in plan.jobs]


@pytest.mark.slow
def test_a_dry_run_warns_of_a_short_text(write, capsys, tmp_path):
    (tmp_path / "short.txt").write_text((tmp_path / "prose.txt").read_text()[:1500])
    file = write(f"jobs: [{{{TINY}, soc: SM8550, context: 64, calib: short.txt, out: short}}]")
    assert re.search("Warning: short: .*tokens wanted", run(capsys, "batch", file, "--dry-run").err)


def test_a_dry_run_lists_the_jobs_and_writes_nothing(write, clean, capsys, tmp_path):
    without_data = re.sub(r"(?m)^ +calib: .*\n", "", clean)  # which a worker would read
    arguments = "batch", write(without_data), "--out", tmp_path / "[red]out", "--dry-run"
    table, document = run(capsys, *arguments).out, run(capsys, *arguments, "--json").out
    assert "Jobs: 9. Quantizations: 5. Out: [red]out" in table
    assert re.search(
        r"flagship +export +SM\d+ +16a4w_block +3 +[\d.]+ MB +[\d,]+ tokens/s +[\d.]+ .B +\d+ (s|min)", table
    )
    jobs = json.loads(document)["jobs"]
    notes = [f"Note: {job['name']}: {note}" for job in jobs for note in job["plan"]["notes"]]
    assert notes and set(notes) <= set(table.splitlines())
    assert jobs[0]["plan"]["htp"] == 69 and tmp_path.name not in table + document
    assert not (tmp_path / "[red]out").exists()


@pytest.mark.parametrize("file", CONFIGS, ids=lambda file: file.name)
def test_the_examples_are_valid(file):
    assert file.read_text().startswith(f"# qexport batch configs/{file.name} ")
    batch = BatchFile(file)
    assert len([ExportOptions(**request.values) for request in batch.requests()]) > 1
    batch.raise_mistakes()


def test_jobs_are_admitted_by_memory_and_wait_for_a_shared_quantization(write, clean):
    first, sibling, other, *_ = qexport.plan_batch(write(clean)).jobs
    both = first.memory_bytes + other.memory_bytes
    assert next_job([first], [], set(), memory=1) is first
    assert next_job([sibling, other], [first], set(), both) is other
    assert next_job([sibling, other], [first], set(), both - 1) is None
    assert next_job([sibling, other], [first], {first.quantization}, 2 * both) is sibling


def test_a_wrong_cluster_is_refused_before_any_work(write, clean, tmp_path):
    pytest.importorskip("ray")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        for options, message in [
            ({"ray": address}, "No Ray cluster answers"),
            ({"ray": "127.0.0.1"}, "HOST:PORT"),
            ({"ray": address, "jobs": 2}, "Drop one"),
            ({"jobs": 0}, "1 or more"),
        ]:
            with pytest.raises(qexport.InputError, match=message):
                qexport.export_batch(write(clean), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_every_local_input_travels_with_its_identity(write, tmp_path):
    from safetensors.numpy import save_file

    (tmp_path / "lora").mkdir()
    (tmp_path / "lora/adapter_config.json").write_text('{"peft_type": "LORA"}')
    save_file({}, tmp_path / "lora/adapter_model.safetensors")
    (tmp_path / "unseen é.txt").write_text("Other words.")
    file = write(f"jobs: [{{{TINY}, soc: SM8550, adapter: lora, calib: prose.txt, eval_text: unseen é.txt}}]")
    plan = qexport.plan_batch(file).jobs[0].plan
    moved = with_inputs(plan, map(Parcel.of_input, local_inputs(plan).values()))
    assert str(tmp_path) not in moved.model_dump_json(exclude={"out"})
    for identity in (qexport.Plan.weights_identity, qexport.Plan.text_identity, qexport.Plan.evaluation_identity):
        assert identity(moved) == identity(plan)


def test_a_folder_of_data_travels_whole(write, tmp_path):
    files = {"train/a.txt": "One.", "test/b.txt": "Two."}
    for name, text in (files | {".git/HEAD": "main"}).items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text(text)
    plan = qexport.plan_batch(write(f"jobs: [{{{TINY}, soc: SM8550, calib: data}}]")).jobs[0].plan
    arrived = Path(with_inputs(plan, map(Parcel.of_input, local_inputs(plan).values())).calib_file)
    assert arrived.name == "data" and not arrived.is_relative_to(tmp_path)
    assert {str(file.relative_to(arrived)): file.read_text() for file in arrived.rglob("*.*")} == files
    assert read_data(arrived, CALIBRATION) == read_data(tmp_path / "data", CALIBRATION)


@pytest.mark.parametrize("word", ["none", "None", "NONE"])
def test_an_adapter_that_is_merged_already_is_no_mistake(write, tmp_path, word):
    (tmp_path / "tiny [modèle]/adapter_config.json").write_text('{"peft_type": "LORA"}')
    (job,) = qexport.plan_batch(write(f"jobs: [{{{TINY}, soc: SM8550, adapter: {word}}}]")).jobs
    assert job.plan.adapter is None


def test_a_budget_that_nothing_fits_names_its_job(write):
    file = write(f"defaults: {{max_size: 1 KB}}\njobs: [{{{TINY}, soc: [SM8450, SM8550]}}]")
    with pytest.raises(qexport.InputError) as raised:
        qexport.plan_batch(file)
    names = re.findall(r"The job is (\S+)\.", str(raised.value))
    assert names == ["tiny-modèle-SM8450-16a8w-hybrid", "tiny-modèle-SM8550-16a4w_block-hybrid"]


def test_the_command_line_imports_neither_torch_nor_ray():
    code = "import sys, qexport.commands.dispatch; print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_file_that_asks_for_tuning_gives_the_plain_jobs_and_says_so(checkpoint, tmp_path):
    (tmp_path / "batch.yaml").write_text(f"jobs: [{{model: '{checkpoint}', soc: SM8550, Tune: [500, 1000]}}]")
    (job,) = qexport.plan_batch(tmp_path / "batch.yaml", tmp_path / "out").jobs
    assert "`tune` is passed over" in job.plan.warnings[-1]
