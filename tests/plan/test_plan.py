import itertools
import re
import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from qexport import InputError, plan_batch, plan_export
from qexport.plan.memory_needs import compiler_bytes
from qexport.plan.stand_in import with_mix
from qexport.quant_recipes.socs import all_socs

from support.strategies import recipes

SMOLLM2_1_7B = {"num_hidden_layers": 24, "hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 49152}
SMOLLM2_1_7B |= {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 64}
LLAMA_1B = SMOLLM2_1_7B | {"num_hidden_layers": 16, "num_key_value_heads": 8, "vocab_size": 128256}
LLAMA_3B = LLAMA_1B | {"num_hidden_layers": 28, "hidden_size": 3072, "num_attention_heads": 24, "head_dim": 128}


@pytest.mark.parametrize(
    ("soc", "expected"),
    [
        ("sa8295", (68, "16a8w", 8, False)),
        (" Sm8450", (69, "16a8w", 8, False)),
        ("SM8550", (73, "16a4w_block", 16, True)),
        ("sm8850", (81, "16a4w_block", 16, True)),
    ],
)
def test_defaults_follow_the_htp_version(checkpoint, soc, expected):
    plan = plan_export(checkpoint, soc, mode="HYBRID")
    assert (plan.htp, plan.recipe, plan.kv_bits, plan.weight_sharing) == expected
    assert any("--mode kv" in warning for warning in plan.warnings) != plan.weight_sharing


@given(recipe=recipes, soc=st.sampled_from(sorted(all_socs())), mode=st.sampled_from(["kv", "hybrid"]))
def test_every_legal_plan_keeps_the_hardware_rules(checkpoint, tmp_path_factory, recipe, soc, mode):
    file = tmp_path_factory.mktemp("recipe") / "recipe.yaml"
    file.write_text(yaml.safe_dump(recipe.model_dump(mode="json")))
    forms = [recipe.weights, recipe.head, *recipe.overrides]
    wide = recipe.kv_bits == 16 or any(form.bits == 16 for form in forms)
    oldest = 73 if wide else 69 if any(form.block for form in forms) else 68
    if all_socs()[soc].htp < oldest:
        with pytest.raises(InputError, match="Use --recipe 16a8w"):
            plan_export(checkpoint, soc, recipe=file, mode=mode)
        return
    plan = plan_export(checkpoint, soc, recipe=file, mode=mode)
    assert plan.kv_bits == 8 or plan.htp >= 73
    assert (plan.weight_sharing and plan.htp < 73) == any("not documented" in warning for warning in plan.warnings)
    assert sum(plan.shards) == 2 and max(plan.methods.values()) < plan.context


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mixtral", "num_local_experts": 8}, "mixture of experts"),
        ({"model_type": "mamba", "state_size": 16}, "state-space"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"model_type": "gemma3", "vision_config": {"patch_size": 14}}, "vision"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "'linear_attention'"),
        ({"model_type": "gpt2", "hidden_size": None}, "not a supported architecture"),
        ({"model_type": "mistral", "sliding_window": 512}, "no mask for .* window .* --context 512"),
        ({"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 256}, "LongRoPE .* --context 256"),
        ({"model_type": "gemma2", "sliding_window": 64}, "--prefill 64"),
    ],
)
def test_what_cannot_work_is_refused_from_the_config(configured, changes, message):
    with pytest.raises(InputError, match=message):
        plan_export(configured(**changes), "SM8550", prefill=128)


def test_an_unlisted_family_is_marked_and_must_be_verified(configured):
    folder = configured(model_type="helium")
    assert "untested" in plan_export(folder, "SM8550").warnings[0]
    with pytest.raises(InputError, match="without --no-verify"):
        plan_export(folder, "SM8550", verify=False)


@pytest.mark.parametrize("head_size", [20, 40])
def test_the_plan_says_where_a_block_does_not_fit(configured, fixed_blocks, head_size):
    note = plan_export(configured(head_dim=head_size), "SM8550", recipe=fixed_blocks).notes[0]
    assert f"{2 * head_size} inputs of o_proj" in note and "it is 4-bit per channel" in note


def test_an_odd_number_of_inputs_gets_8_bits(configured):
    note = plan_export(configured(intermediate_size=75), "SM8550", recipe="16a4w").notes[0]
    assert "75 inputs of down_proj" in note and "it is 8-bit" in note


def test_older_runtimes_get_their_mask_and_a_warning(checkpoint):
    plans = [plan_export(checkpoint, "SM8550", runtime=runtime) for runtime in ("1.1", "v1.3.1", "1.4", "1.10", None)]
    assert [plan.mask_rank for plan in plans] == [3, 3, 4, 4, 4]
    assert [any("QNN 2.37" in warning for warning in plan.warnings) for plan in plans] == [True] * 3 + [False] * 2


def test_shards_are_balanced_by_what_the_compiler_takes(configured):
    plan = plan_export(configured(**SMOLLM2_1_7B), "SM8550", shards=4)

    def largest(cuts):
        shards = tuple(stop - start for start, stop in itertools.pairwise([0, *cuts, 24]))
        return max(
            compiler_bytes(plan.architecture, plan.recipe_details, plan.model_copy(update={"shards": shards}), 2)
        )

    assert (len(plan.shards), sum(plan.shards)) == (4, 24)
    assert plan.estimates.compiler_memory_bytes == min(map(largest, itertools.combinations(range(1, 24), 3)))


@pytest.mark.parametrize(("asked", "expected"), [(None, 4), (3, 3)])
def test_a_mix_that_the_host_could_not_compile_gets_a_shard_more_unless_they_were_given(
    configured, monkeypatch, asked, expected
):
    monkeypatch.setenv("QEXPORT_MEMORY", "6.5GB")
    plan = plan_export(configured(**SMOLLM2_1_7B), "SM8550", shards=asked)
    mixed = with_mix(plan, plan_export(plan.model, "SM8550", recipe="16a8w").recipe_details)
    assert (len(plan.shards), len(mixed.shards)) == (3, expected)


def test_a_lopsided_recipe_is_split_by_its_bytes_where_the_chip_needs_that(configured, monkeypatch, tmp_path):
    monkeypatch.setenv("QEXPORT_MEMORY", "100GB")
    (tmp_path / "recipe.yaml").write_text("base: 16a4w\noverrides: [{layers: 0-17, bits: 16}]\n")
    plan = plan_export(configured(**LLAMA_3B), "SM8550", recipe=tmp_path / "recipe.yaml")
    evenly = plan.model_copy(update={"shards": (12, 16)})
    assert plan.shards == (10, 18)
    assert max(compiler_bytes(plan.architecture, plan.recipe_details, evenly, 2)) < plan.estimates.compiler_memory_bytes


@pytest.mark.parametrize(
    ("shape", "gigabytes", "expected"), [(LLAMA_1B, 50, 1), (LLAMA_3B, 100, 2), (LLAMA_1B, 8, 2), (LLAMA_3B, 14, 3)]
)
def test_shards_are_as_few_as_the_chip_and_the_host_allow(configured, monkeypatch, shape, gigabytes, expected):
    monkeypatch.setenv("QEXPORT_MEMORY", f"{gigabytes} gb")
    plan = plan_export(configured(**shape), "SM8550")
    assert len(plan.shards) == expected and not plan.warnings
    assert plan.estimates.least_memory_bytes <= plan.estimates.host_memory_bytes <= gigabytes * 10**9
    if expected > 1:
        fewer = plan_export(plan.model, "SM8550", shards=expected - 1, verify=False)
        assert fewer.warnings or fewer.estimates.least_memory_bytes > gigabytes * 10**9


def test_the_cache_grows_with_the_context_and_calibration_fills_it(configured):
    plan = plan_export(configured(max_position_embeddings=8192), "SM8550", context=4096, calib_tokens=100)
    assert plan.estimates.cache_bytes == 2 * 2 * 32 * 4096 * 2
    assert plan.calib_tokens == 4096


@pytest.mark.parametrize(
    ("written", "expected"),
    [("120MB", 120_000_000), (" 1.005 gb", 1_005_000_000), ("2mib", 2_097_152), (".5GiB", 2**29), (7**9, 7**9)],
)
def test_a_size_is_read_in_any_unit(checkpoint, written, expected):
    assert plan_export(checkpoint, "SM8550", max_size=written).max_size == expected


@pytest.mark.parametrize("written", ["", "MB", "0MB", "-1MB", "1e9", "120 MB or so", "12XB", True, "9" * 5000])
def test_what_is_no_size_is_refused(checkpoint, written):
    with pytest.raises(InputError, match="max_size is"):
        plan_export(checkpoint, "SM8550", max_size=written)


def test_a_budget_is_judged_by_the_estimate(configured, fixed_blocks):
    folder = configured(**SMOLLM2_1_7B)  # whose file has 1402 MB with that recipe
    with pytest.raises(
        InputError, match=r"1,4\d\d.* 1,200.0 MB. These fit:\n  --recipe 16a4w: .*least accurate\n  --recipe auto: .*$"
    ) as refusal:
        plan_export(folder, "SM8550", max_size="1.2GB", recipe=fixed_blocks)
    assert refusal.value.key == "max_size"
    assert not plan_export(folder, "SM8550", max_size="1.2GB", recipe="16a4w").warnings
    assert "close to the --max-size" in plan_export(folder, "SM8550", max_size="1.4GB", recipe=fixed_blocks).warnings[0]


SMOLLM2_135M = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
SMOLLM2_135M |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}


@pytest.mark.parametrize("asked", [{}, {"recipe": "auto"}, {"mode": "lookahead"}, {"runtime": "1.1"}])
def test_a_budget_that_only_another_layout_meets_names_flags_that_work_and_their_price(configured, asked):
    folder, options = configured(**SMOLLM2_135M), {"max_size": "150MB"} | asked
    with pytest.raises(InputError, match=r"a token at a time, at a predicted [\d,]+ tokens/s in place of") as refusal:
        plan_export(folder, "SM8450", **options)
    offers = [dict(re.findall(r"--(\w+) (\w+)", line)) for line in re.findall(r"\n  (--.*?):", str(refusal.value))]
    assert {"mode": "kv", "recipe": "16a4w_block"} in offers
    generic = [offer.get("recipe") for offer in offers if offer.get("layout") == "generic"]
    assert ("16a4w_block" in generic) == ("runtime" not in asked)
    for offer in offers:
        plan = plan_export(folder, "SM8450", **options | offer)
        assert plan.estimates.file_bytes < 150e6 and not any("--max-size" in text for text in plan.warnings)


def test_a_batch_names_the_job_that_is_over_its_budget(checkpoint, tmp_path):
    jobs = [{"model": str(checkpoint), "soc": "SM8450", "max_size": size} for size in ("1GB", "1KB")]
    (tmp_path / "jobs.yaml").write_text(yaml.safe_dump({"jobs": jobs}))
    with pytest.raises(InputError, match=r"job 2, max_size: .* No recipe fits in any layout or mode"):
        plan_batch(tmp_path / "jobs.yaml", tmp_path / "out")


@pytest.mark.parametrize("block", [64, 128])
def test_large_blocks_become_32_with_one_note(configured, tmp_path, block):
    folder = configured(hidden_size=512, intermediate_size=1024)
    plans = []
    for size in (block, 32):
        (tmp_path / "mine.yaml").write_text(f"weights: {{bits: 4, block: {size}}}")
        plans.append(plan_export(folder, "SM8550", recipe=tmp_path / "mine.yaml"))
    note = f"Blocks of {block} can crash QNN's emulator, so blocks of 32 are used."
    assert plans[0].notes == [note, *plans[1].notes]
    assert plans[0].estimates.file_bytes == plans[1].estimates.file_bytes


@pytest.mark.parametrize(
    ("override", "named"), [("layers: 5-7", "layer 5-7"), ("layers: 9, projections: q_proj", "q_proj")]
)
def test_an_override_that_covers_nothing_is_named(checkpoint, tmp_path, override, named):
    (tmp_path / "mine.yaml").write_text(f"base: 16a8w\noverrides: [{{bits: 4, {override}}}]")
    (warning,) = plan_export(checkpoint, "SM8550", recipe=tmp_path / "mine.yaml").warnings
    assert named in warning and "covers nothing in the model's 2 layers" in warning


def test_planning_imports_no_torch(checkpoint):
    script = "import sys, qexport.commands.dispatch; qexport.plan_export(sys.argv[1], 'SM8550'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script, checkpoint], capture_output=True, text=True).stdout.split()
    assert "qexport.plan.plan" in modules and not {"torch", "transformers", "ray"} & set(modules)
