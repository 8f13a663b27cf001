"""The manual's commands, examples, links and paths. tests/test_tutorial.py also runs the tutorial's steps."""

import re
import runpy
import shlex
from pathlib import Path
from string import Template

import pytest
import typer
import yaml

from qexport.batch.chips import chip_names
from qexport.batch.file import BatchFile
from qexport.commands.app import COMMANDS, app
from qexport.commands.dispatch import dispatch
from qexport.commands.repeated_options import SingleValueCommand
from qexport.errors import InputError
from qexport.plan.option_errors import Checks
from qexport.plan.options import ExportOptions
from qexport.plan.planning import check_command
from qexport.quant_recipes.recipe import find_recipe, read_recipe
from qexport.quant_recipes.socs import find_soc

ROOT = Path(__file__).parent.parent
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "examples/README.md"]
CONFIGS = sorted(ROOT.glob("configs/*.yaml"))
SCRIPTS = sorted([*ROOT.glob("benchmarks/*.py"), *ROOT.glob("examples/*.py")])
MOST_WORDS = 12_000
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
EVERY_COMMAND_TAKES = {"--json", "--debug"}


def read(path):
    return path.read_text(encoding="utf-8")


def blocks(text, language):
    return [code for name, code in FENCE.findall(text) if name == language]


def spans(text):
    return re.findall(r"`([^`]+)`", FENCE.sub("", text))


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(ROOT)))


def commands_in(text):
    """The arguments of each call of qexport. A span with a command's name alone only mentions it."""
    names = {f"qexport {name}" for name in COMMANDS}
    lines = [line for _, code in FENCE.findall(text) for line in code.replace("\\\n", " ").splitlines()]
    for line in [*lines, *(span for span in spans(text) if span not in names)]:
        if call := re.search(r"(?:^|\| |uv run |run: |^# )qexport (.*)", line):
            yield shlex.split(re.split(r" [|<>&]", call[1])[0], comments=True)


def check_options(**values):
    """What a plan checks without looking at the model or the data."""
    options = ExportOptions.checked(**values)
    check_command(options, Checks(stop_at_first=True))
    find_soc(options.soc)
    if options.recipe:
        find_recipe(options.recipe)


@pytest.fixture
def parse(monkeypatch):
    """The real command line, up to where a command would start its work."""

    def invoke(command, context):
        if command.name in ("export", "quantize", "compile"):
            given = {key for key in context.params if context.get_parameter_source(key).name != "DEFAULT"}
            values = {key: context.params[key] for key in given - {"dry_run", "as_json"}}
            for soc in chip_names(values["soc"]) if "soc" in values else [None]:
                check_options(**values | {"command": command.name, "soc": soc})

    monkeypatch.setattr(SingleValueCommand, "invoke", invoke)
    monkeypatch.chdir(ROOT)
    return lambda text: [dispatch(arguments) for arguments in commands_in(text)]


@each(PAGES)
def test_the_commands_parse(path, parse):
    text = read(path)
    written = [line for code in blocks(text, "sh") for line in code.splitlines() if re.search(r"(^| )qexport ", line)]
    assert len(parse(text)) >= len(written)


@pytest.mark.parametrize(
    "line",
    [
        "qexport genrate bundle",
        "qexport socz",
        "qexport generate bundle --max-token 3",
        "qexport generate bundle --backend phone",
        "qexport smollm2_135m --soc SM8550 --mode hybird",
        "qexport smollm2_135m --soc SM8550,SM8551",
        "qexport smollm2_135m --soc SM8550 --recipe 16a3w",
        "uv run qexport compile folder --soc SM8550 --recipe auto",
        "adb logcat -d | qexport explain --log -",
        "qexport deploy bundle \\\n    --runer runner",
        "qexport cache clear",
    ],
)
def test_a_planted_bad_command_fails(line, parse):
    with pytest.raises(InputError):
        parse(f"```sh\n{line}\n```\n")


def test_a_planted_bad_command_fails_in_a_sentence_too(parse):
    with pytest.raises(InputError, match="--older"):
        parse("Run `qexport cache prune --older 3` now.")


@pytest.mark.slow
def test_the_python_examples_run(bundle, checkpoint, tiny_options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"MODEL": str(checkpoint), "TEXT": tiny_options["calib"], "OPTIONS": tiny_options}
    for page in PAGES:
        for example in blocks(read(page), "python"):
            exec(example, names)
    assert names["bundle"].manifest.files == bundle.manifest.files
    assert names["other"].manifest.settings.soc == "SM8750" and names["other"].manifest.verification
    assert names["messages"][-1]["role"] == "assistant"
    assert names["evaluation"].quality.tokens == 256 and not names["summary"].failed


def check_yaml(path):
    content = yaml.safe_load(read(path))
    if "jobs" not in content:
        read_recipe(path)
    elif isinstance(content["jobs"], list):
        file = BatchFile(path)
        requests = file.requests()
        file.raise_mistakes()
        for request in requests:
            check_options(**request.values)
    else:  # a workflow, whose calls of qexport the tutorial's test runs
        assert all({"run", "uses"} & step.keys() for job in content["jobs"].values() for step in job["steps"])


def test_the_yaml_examples_are_valid(tmp_path):
    text = "".join(map(read, PAGES))
    examples = [*blocks(text, "yaml"), *re.findall(r"\.yaml <<END\n(.*?)^END", text, re.DOTALL | re.MULTILINE)]
    assert len(examples) >= 4
    variables = dict(re.findall(r"([A-Z_]+)=(\S+)", "\n".join(re.findall(r"^export .*", text, re.MULTILINE))))
    for example in examples:
        (tmp_path / "example.yaml").write_text(Template(example).safe_substitute(variables), encoding="utf-8")
        check_yaml(tmp_path / "example.yaml")


@pytest.mark.parametrize("text", ["weights: {bit: 4}", "jobs: [{model: smollm2_135m, soc: SM8550, contexts: 64}]"])
def test_a_planted_bad_yaml_example_fails(text, tmp_path):
    (tmp_path / "example.yaml").write_text(text)
    with pytest.raises(InputError):
        check_yaml(tmp_path / "example.yaml")


@each(CONFIGS)
def test_a_config_is_valid_and_names_its_command(path, parse):
    check_yaml(path)
    assert parse(f"```\n{read(path)}```")


def anchors(text):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each(PAGES)
def test_links_and_their_anchors_resolve(path):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(path)):
        target = path.parent / name if name else path
        assert target.exists(), name
        assert not anchor or anchor in anchors(read(target)), f"{name}#{anchor}"


def test_the_readme_links_every_page():
    assert {f"docs/{page.name}" for page in MANUAL[1:]} <= set(re.findall(r"\]\(([^)#]+)", read(MANUAL[0])))


def test_the_code_names_pages_that_exist():
    files = [*ROOT.glob("qexport/**/*.py"), *ROOT.glob("qexport/**/*.yaml"), *SCRIPTS, *CONFIGS]
    named = {name for file in files for name in re.findall(r"(?<![\w/])docs/\w+\.md", read(file))}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


@each(PAGES)
def test_the_paths_that_a_page_names_exist(path):
    """A path starts at the root or in the package. A bare name may also be that of an example or of a linked file."""
    text = read(path)
    words = [word for code in (*spans(text), *blocks(text, "sh")) for word in code.split()]
    tops = {folder.name for base in (ROOT, ROOT / "qexport") for folder in base.iterdir() if folder.is_dir()}
    bases = [ROOT, ROOT / "qexport", ROOT / "examples"]
    bases += [(path.parent / name).parent for name in re.findall(r"\]\(([\w./]+\.py)\)", text)]
    for word in words:
        if word.endswith(".py") or ("/" in word and (path.name == "architecture.md" or word.split("/")[0] in tops)):
            assert any((base / word).exists() for base in bases), word


def flags_of(command):
    """Of a pair such as --verify and --no-verify, the one that changes something."""
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    return {(option.secondary_opts if option.default is True else option.opts)[0] for option in options}


def documented_flags(text):
    return {flag for span in spans(text) for flag in FLAG.findall(span)}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_flag_is_documented_under_a_heading_that_names_its_command(name):
    sections = [section for page in MANUAL for section in FENCE.sub("", read(page)).split("\n## ")]
    own = "\n".join(section for section in sections if name in spans(section.partition("\n")[0]))
    flags = flags_of(typer.main.get_command(app).commands[name])
    assert flags - EVERY_COMMAND_TAKES - documented_flags(own) == set()
    assert documented_flags(read(ROOT / "docs/cli.md")) >= EVERY_COMMAND_TAKES


def test_a_flag_is_not_documented_by_a_longer_one_or_by_prose():
    assert documented_flags("`--calib-tokens`, --calib and `x--out`") == {"--calib-tokens"}


def test_the_manual_names_no_flag_that_is_gone():
    known = set().union(*map(flags_of, typer.main.get_command(app).commands.values()), EVERY_COMMAND_TAKES)
    named = documented_flags("".join(map(read, MANUAL)))
    # The runner's flags have underscores, and the other two are uv's and pip's.
    assert {flag for flag in named if "_" not in flag} - known - {"--torch-backend", "--no-deps"} == set()


def test_the_manual_is_short():
    assert sum(len(read(page).split()) for page in MANUAL) <= MOST_WORDS


@each(SCRIPTS)
def test_a_benchmark_or_example_imports(path, monkeypatch):
    monkeypatch.syspath_prepend(path.parent)
    assert runpy.run_path(str(path))["__doc__"]
