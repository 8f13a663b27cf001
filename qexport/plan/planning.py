"""From options to a plan. It reads no weights and imports no torch, so mistakes show at once."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from qexport.checkpoints.architecture import Architecture
from qexport.data.pictures import choose_pictures
from qexport.data.preamble import Preamble
from qexport.errors import InputError
from qexport.files.paths import output_path, user_path
from qexport.plan import stand_in
from qexport.plan.budget import Alternative, budget_warnings, download_bytes, is_over_budget, over_budget
from qexport.plan.chip_limits import device_warnings
from qexport.plan.estimates import sizes_of
from qexport.plan.find_model import PlannedModel, plan_model
from qexport.plan.host_needs import estimate
from qexport.plan.memory_needs import Workload
from qexport.plan.methods import (
    LOOKAHEAD,
    check_context,
    check_layout,
    choose_prefill,
    with_fitting_layout,
    with_layout_for_pictures,
)
from qexport.plan.option_errors import Checks
from qexport.plan.options import REFUSED, ExportOptions
from qexport.plan.plan import Aim, Plan
from qexport.plan.shards import with_shards
from qexport.plan.sinks import check_sinks, sink_notes, sinks_of
from qexport.plan.speed import modelled_speed
from qexport.plan.texts import Texts, plan_texts
from qexport.quant_recipes.recipe import AUTO, HEAD, Recipe, built_in_recipes, find_recipe, is_auto, is_balanced
from qexport.quant_recipes.socs import MATMUL_16_BIT_FROM, Soc, find_soc
from qexport.runners.releases import mask_rank_of
from qexport.runners.table import RUNNERS
from qexport.runners.target import Target

# GPTQ needs many tokens to round to 4 bits; ranges and wider weights gain nothing from them.
CALIBRATION_TOKENS, CALIBRATION_TOKENS_4_BIT = 4096, 16_384
# Above this many weights those are halved, to keep an export within the hour on a small PC.
LARGE_MODEL = 1_000_000_000
NOTABLE_GAIN = 0.05  # a smaller one is within the error of the speed's model


class _Settings(NamedTuple):
    """The options that can be judged without the model, resolved."""

    soc: Soc
    recipe: Recipe
    texts: Texts
    preamble: Preamble
    pictures: list[str]  # the content of those that are used


def make_plan(options: ExportOptions) -> Plan:
    plan = try_plan(options, Checks(stop_at_first=True))
    assert plan is not None
    return plan


def try_plan(options: ExportOptions, checks: Checks) -> Plan | None:
    """The plan, or None once `checks` has been told of every mistake."""
    options = checks.run("layout", with_layout_for_pictures, options, options.images is not None) or options
    settings = check_settings(options, checks)
    model = checks.run_on(options, "model", plan_model)
    if model is None:
        return None
    kv_bits = (settings and settings.recipe.kv_bits) or 16
    if options.command == "quantize" and "layout" not in options.model_fields_set:
        options = with_fitting_layout(options, model.architecture, kv_bits)
    prefill = check_target(options, model.architecture, kv_bits, checks, knows_runtime=settings is not None)
    if settings is None or checks.mistakes:
        return None
    # The size and the device's limits follow from everything else.
    return checks.run("model", _assemble, options, settings, model, prefill)


def check_target(
    options: ExportOptions, model: Architecture, kv_bits: int, checks: Checks, knows_runtime: bool
) -> int | None:
    """Returns the tokens of a prefill call."""
    checks.run("context", check_context, options, model)
    checks.run("context", _check_room_for_a_picture, options, model)
    checks.run("shards", _check_shards, options.shards, model)
    checks.run("verify", _check_verified, options.verify, model)
    prefill = checks.run("prefill", choose_prefill, options, model)
    checks.run("attention_sinks", check_sinks, options, model, prefill, knows_runtime)
    if knows_runtime:
        checks.run("layout", check_layout, options, model, kv_bits)
    return prefill


def check_command(options: ExportOptions, checks: Checks) -> None:
    def refuse(key: str) -> None:
        other = "compile" if options.command == "quantize" else "quantize"
        raise InputError(f"{key} is an option of {other} and export, and {options.command} has no use for it. Drop it.")

    for key in options.model_fields_set.intersection(REFUSED.get(options.command, ())):
        checks.run(key, refuse, key)


def check_settings(options: ExportOptions, checks: Checks) -> _Settings | None:
    check_command(options, checks)
    soc = checks.run("soc", find_soc, options.soc)
    recipe = checks.run("recipe", _recipe_for, soc, options.recipe) if soc else None
    if soc is None and options.recipe:
        checks.run("recipe", find_recipe, options.recipe)
    mask_rank = checks.run("runtime", mask_rank_of, options.runtime)
    texts = checks.run_on(options, "calib" if options.calib else "eval_text", plan_texts)
    preamble = checks.run("system", Preamble.given, options.system, options.tools, options.template_option)
    checks.run("system", options.runner.check_preamble, preamble.parts if preamble else [])
    checks.run("verify", _check_gates, options)
    pictures = checks.run("images", _picture_identity, options.images)
    if soc is None or recipe is None or mask_rank is None or texts is None or preamble is None or pictures is None:
        return None
    return _Settings(soc, recipe, texts, preamble, pictures)


def _picture_identity(folder: str | None) -> list[str]:
    return choose_pictures(user_path(folder)).identity if folder else []


def _assemble(options: ExportOptions, settings: _Settings, model: PlannedModel, prefill: int | None) -> Plan:
    soc, architecture = settings.soc, model.architecture
    aim = _aim(options, settings, architecture, prefill)
    if aim == "size" and options.max_size is not None:
        settings = _with_stand_in(options, options.max_size, settings, architecture, prefill)
    recipe = settings.recipe
    target = _target(options, settings, architecture, prefill)
    tokens = options.calib_tokens or _default_tokens(architecture, recipe, bool(aim))
    tokens = -(-tokens // options.context) * options.context  # whole windows, so that late positions are reached
    sizes, compiles = (options.context, tokens, options.eval_tokens), options.command != "quantize"
    tries_sizes = bool(aim) and options.max_size is not None
    work = Workload(*sizes, options.verify, bool(aim), model.adapts_tables, compiles, tries_sizes)
    estimates = estimate(architecture, recipe, target, work)
    download = download_bytes(architecture, estimates.file_bytes)
    if options.max_size is not None and is_over_budget(options.max_size, download):
        raise over_budget(options.max_size, download, False, [*_alternatives(options, settings, architecture, prefill)])
    blocks = [] if aim else sorted(set(_block_notes(architecture, recipe)))
    timed = stand_in.without_blocks(recipe) if aim == "balance" else recipe
    hints = (
        [stand_in.NOTE.format(recipe.summary)] if aim in ("size", "kl") else _speed_notes(architecture, timed, target)
    )
    warnings = [
        *device_warnings(target, soc, architecture, recipe, options.runtime, estimates),
        *budget_warnings(None if aim else options.max_size, download),
    ]
    ending = (soc.name, recipe.name, target.kind) if compiles else (recipe.name, "quantized")
    return Plan(
        **dict(target),
        **options.model_dump(
            include={
                "max_perplexity",
                "min_exact",
                "command",
                "runtime",
                "eval_tokens",
                "verify",
                "max_kl",
                "max_size",
                "device",
                "force",
            }
        ),
        **settings.texts._asdict(),
        preamble=settings.preamble,
        images=options.images and str(user_path(options.images)),
        picture_identity=settings.pictures,
        processor_identity=options.images and model.source.processor_identity(),
        model=model.source.location,
        revision=model.source.revision,
        adapter=model.adapter,
        adapts_tables=model.adapts_tables,
        shards_asked=options.shards,
        architecture=architecture,
        htp=soc.htp,
        recipe=recipe.name,
        recipe_details=recipe,
        aim=aim,
        kv_bits=recipe.kv_bits or soc.kv_bits,
        calib_tokens=tokens,
        out=output_for(options, model.source.location, *ending),
        estimates=estimates,
        speed=modelled_speed(architecture, timed, target),
        notes=[*model.notes, *(target.runner.notes(target) if compiles else ()), *sink_notes(target), *blocks, *hints],
        model_notes=[*model.notes, *blocks],
        warnings=warnings,
    )


def _aim(options: ExportOptions, settings: _Settings, model: Architecture, prefill: int | None) -> Aim | None:
    if is_auto(options.recipe):
        return "kl" if options.max_size is None else "size"
    if not is_balanced(options.recipe or settings.soc.default_recipe):
        return None
    is_too_large = options.max_size and is_over_budget(options.max_size, _download(options, settings, model, prefill))
    return "size" if is_too_large else "balance"


def output_for(options: ExportOptions, model: str, *ending: str) -> str:
    """`--out`, or else a readable name in the current folder."""
    name = re.sub(r"[^\w.]+", "-", "-".join([Path(model).name, *ending])).strip("-.")
    return str(output_path(options.out or name))


def _target(options: ExportOptions, settings: _Settings, model: Architecture, prefill: int | None) -> Target:
    return target_of(options, settings.soc, settings.recipe, model, prefill)


def target_of(options: ExportOptions, soc: Soc, recipe: Recipe, model: Architecture, prefill: int | None) -> Target:
    if soc.htp < MATMUL_16_BIT_FROM and any(shape.delta for shape in model.layer_shapes):
        raise InputError(
            f"{soc.name} (HTP V{soc.htp}) cannot run {model.model_type!r}: its state needs products of 16-bit "
            f"tensors, which HTP V{MATMUL_16_BIT_FROM} and later have."
        )
    whole = Target(
        soc=soc.name,
        mode=options.file_mode,
        layout=options.layout,
        lookahead=LOOKAHEAD if options.mode == "lookahead" else None,
        sinks=sinks_of(options, prefill),
        context=options.context,
        prefill=prefill,
        weight_sharing=bool(prefill and recipe.weight_sharing and not options.emulator),
        emulator=options.emulator,
        shards=(model.layers,),
        mask_rank=mask_rank_of(options.runtime),
    )
    return with_shards(whole, model, recipe, options.shards)


def _download(options: ExportOptions, settings: _Settings, model: Architecture, prefill: int | None) -> int:
    target = _target(options, settings, model, prefill)
    return download_bytes(model, sizes_of(model, settings.recipe, target).file_bytes)


def _with_stand_in(
    options: ExportOptions, max_size: int, settings: _Settings, model: Architecture, prefill: int | None
) -> _Settings:
    for recipe in stand_in.stand_ins(settings.recipe, settings.soc):
        settings = settings._replace(recipe=recipe)
        if (size := _download(options, settings, model, prefill)) <= max_size:
            return settings
    raise over_budget(max_size, size, True, [*_alternatives(options, settings, model, prefill)])


def _alternatives(
    options: ExportOptions, settings: _Settings, model: Architecture, prefill: int | None
) -> Iterator[Alternative]:
    """Each recipe that the chip runs, as asked and then in each form that holds the weights once."""
    soc, own = settings.soc, settings.recipe
    *_, smallest_mix = stand_in.stand_ins(_recipe_for(soc, AUTO), soc)
    others = [*(_recipe_for(soc, name) for name in _legal_recipes(soc)), smallest_mix]
    recipes = [own, *(recipe for recipe in others if recipe != own)]
    for flags, price, changed in [("", "", options), *_single_methods(options, settings, model, prefill)]:
        for recipe in recipes:
            size = _download(changed, settings._replace(recipe=recipe), model, None if flags else prefill)
            yield Alternative(recipe, recipe is not own, size, flags, price)


def _single_methods(
    options: ExportOptions, settings: _Settings, model: Architecture, prefill: int | None
) -> Iterator[tuple[str, str, ExportOptions]]:
    """The flags that leave out the prefill method, what that costs, and the options with them."""
    if prefill is None:
        return
    speed = modelled_speed(model, settings.recipe, _target(options, settings, model, prefill))
    kv = options.model_copy(update={"mode": "kv"})
    slower = modelled_speed(model, settings.recipe, _target(kv, settings, model, None))
    price = (
        f"a prompt is read a token at a time, at a predicted {slower.prefill_tokens_per_second:,.0f} tokens/s "
        f"in place of {speed.prefill_tokens_per_second:,.0f}"
    )
    for runner in (runner for runner in RUNNERS.values() if not runner.has_prefill):
        with contextlib.suppress(InputError):
            check_layout(other := kv.model_copy(update={"layout": runner.layout}), model)
            check_sinks(other, model, None, knows_runtime=True)
            flags = f"--layout {runner.layout}" + (" --mode kv" if options.mode == "lookahead" else "")
            yield flags, f"{price}, and the file is for {runner.program}", other
    yield "--mode kv", f"{price}, and Android's stock module cannot load the file", kv


def _speed_notes(model: Architecture, recipe: Recipe, target: Target) -> Iterator[str]:
    soc, own = find_soc(target.soc), modelled_speed(model, recipe, target).decode_tokens_per_second
    for name in _legal_recipes(soc):
        other = _recipe_for(soc, name)
        timed = stand_in.without_blocks(other) if is_balanced(name) else other
        if (gain := modelled_speed(model, timed, target).decode_tokens_per_second / own - 1) > NOTABLE_GAIN:
            yield f"--recipe {name} is predicted to decode {gain:.0%} faster: {other.description}."


def _legal_recipes(soc: Soc) -> list[str]:
    return [name for name, recipe in built_in_recipes().items() if not recipe.obstacle(soc)]


def _check_room_for_a_picture(options: ExportOptions, model: Architecture) -> None:
    if model.vision and options.context < 2 * model.vision.rows:
        rows = model.vision.rows
        raise InputError(f"A picture takes {rows} tokens of the context. Use --context {2 * rows} or more.")


def _check_shards(shards: int | None, model: Architecture) -> None:
    if (shards or 1) > model.layers:
        raise InputError(f"{shards} shards are more than the model's {model.layers} layers. Use fewer.")


def _check_gates(options: ExportOptions) -> None:
    if not options.verify and (options.max_perplexity, options.min_exact) != (None, None):
        raise InputError("--max-perplexity and --min-exact need the measurements that --no-verify skips. Drop one.")
    if options.min_exact is not None and not (options.calib or options.eval_text):
        raise InputError("--min-exact needs your own conversations. Give them with --eval-text.", key="min_exact")


def _check_verified(verify: bool, model: Architecture) -> None:
    if not model.tested and not verify:
        raise InputError(f"The architecture {model.model_type!r} is untested. Export it without --no-verify.")


def _recipe_for(soc: Soc, name: str | None) -> Recipe:
    recipe = find_recipe(name := name or soc.default_recipe)
    recipe = stand_in.with_smaller_embedding(recipe) if is_balanced(name) else recipe
    if obstacle := recipe.obstacle(soc):
        raise InputError(
            f"{soc.name} (HTP V{soc.htp}) cannot run the recipe {recipe.name}: {obstacle}. "
            f"Use --recipe {soc.default_recipe}; this chip runs {', '.join(_legal_recipes(soc))}."
        )
    sharing = soc.shares_weights if recipe.weight_sharing is None else recipe.weight_sharing
    return recipe.model_copy(update={"kv_bits": recipe.kv_bits or soc.kv_bits, "weight_sharing": sharing})


def _default_tokens(model: Architecture, recipe: Recipe, chooses_mix: bool) -> int:
    if not chooses_mix and all(form.bits > 4 for form in recipe.formats):
        return CALIBRATION_TOKENS
    return CALIBRATION_TOKENS_4_BIT // (2 if model.weights > LARGE_MODEL else 1)


def _block_notes(model: Architecture, recipe: Recipe) -> Iterator[str]:
    for layer in range(model.layers):
        for name, (_, columns) in (model.projections_of(layer) | {HEAD: (model.vocabulary, model.width)}).items():
            wanted = recipe.format_of(name, layer, model.layers)
            used = wanted.fitted(columns)
            if used.block and used.block != wanted.block:
                yield f"Blocks of {wanted.block} can crash QNN's emulator, so blocks of {used.block} are used."
            elif (used.bits, used.block) != (wanted.bits, wanted.block):
                yield f"The {columns} inputs of {name} do not suit {wanted}: it is {used}."
