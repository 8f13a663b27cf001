"""What a plan makes of `--attention-sinks`."""

import pytest
import yaml

from qexport import InputError, plan_batch, plan_export, plan_quantize


def plan(model, **options):
    return plan_export(model, "SM8550", attention_sinks=True, **options)


@pytest.mark.parametrize(
    ("options", "prefill", "batch"),
    [({}, 128, 256), ({"context": 256}, 32, 64), ({"prefill": 255}, 255, 510), ({"mode": "kv"}, None, 256)],
)
def test_one_eviction_makes_room_for_any_call_and_leaves_the_sinks(checkpoint, options, prefill, batch):
    planned = plan(checkpoint, **options)
    assert (planned.prefill, planned.sinks.tokens, planned.sinks.batch) == (prefill, 4, batch)
    for method in planned.file_methods:
        fullest, emptiest = planned.context - 1, method.slots - method.tokens + 1
        assert fullest - batch + method.tokens <= method.slots and emptiest - batch >= 4
    assert any("loses that part" in note for note in planned.notes) == bool(prefill)


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        ({}, {"layout": "generic"}, "llama_main takes no evictor"),
        ({}, {"runtime": "1.1"}, "of 1.1 takes no evictor. Use --runtime 1.2"),
        ({}, {"prefill": 256}, "would drop the sinks too. Use --prefill 255"),
        ({"model_type": "hunyuan_v1_dense"}, {}, "gain follows its RoPE"),
        ({"model_type": "helium"}, {}, "untested"),
        ({"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}, {}, "keep a state"),
    ],
)
def test_what_cannot_evict_is_refused_with_the_reason(configured, config, options, reason):
    with pytest.raises(InputError, match=reason):
        plan(configured(**config), **options)


def test_a_batch_takes_the_key(checkpoint, tmp_path):
    job = {"model": str(checkpoint), "soc": "SM8550", "attention_sinks": [True, False]}
    (tmp_path / "jobs.yaml").write_text(yaml.safe_dump({"jobs": [job]}))
    jobs = plan_batch(tmp_path / "jobs.yaml", tmp_path / "out").jobs
    assert [job.plan.sinks is not None for job in jobs] == [True, False]


def test_quantize_has_no_use_for_it(checkpoint):
    with pytest.raises(InputError, match="attention_sinks is an option of compile and export"):
        plan_quantize(checkpoint, "SM8550", attention_sinks=True)


def test_the_estimates_count_the_evictor_and_a_plain_plan_has_no_trace_of_it(checkpoint):
    plain, evicting = plan_export(checkpoint, "SM8550"), plan(checkpoint)
    assert 150_000 < evicting.estimates.file_bytes - plain.estimates.file_bytes < 250_000
    assert "sinks" not in plain.model_dump() and evicting.fingerprint("") != plain.fingerprint("")
    assert plan(checkpoint, runtime="1.2").runner.oldest_release(plan(checkpoint, runtime="1.2")) == "1.2"
