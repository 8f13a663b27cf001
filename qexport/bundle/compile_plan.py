"""The plan of the second half alone, from a stored quantized model."""

from qexport.bundle.manifest import AnyManifest
from qexport.bundle.publishing import manifest_was_edited
from qexport.bundle.stored import StoredModel
from qexport.errors import InputError
from qexport.plan.budget import budget_warnings, download_bytes, is_over_budget
from qexport.plan.chip_limits import device_warnings
from qexport.plan.host_needs import estimate
from qexport.plan.memory_needs import Workload
from qexport.plan.methods import with_layout_for_pictures
from qexport.plan.option_errors import Checks
from qexport.plan.options import ExportOptions
from qexport.plan.plan import CompilePlan
from qexport.plan.planning import check_command, check_target, output_for, target_of
from qexport.plan.sinks import sink_notes
from qexport.plan.speed import modelled_speed
from qexport.quant_recipes.recipe import Recipe
from qexport.quant_recipes.socs import Soc, find_soc, known_soc
from qexport.runners.releases import mask_rank_of

UNMEASURED = "The model was quantized with --no-verify, so nothing says how far it is from float. Run `qexport eval`."


def try_compile_plan(options: ExportOptions, stored: StoredModel, checks: Checks) -> CompilePlan | None:
    """The plan, or None once `checks` has been told of every mistake."""
    check_command(options, checks)
    manifest = stored.manifest
    options = options.model_copy(update={"context": manifest.settings.context})
    options = checks.run("layout", with_layout_for_pictures, options, manifest.pictures is not None) or options
    soc = checks.run("soc", find_soc, options.soc)
    recipe = checks.run("soc", _recipe_on, soc, manifest) if soc else None
    knows_runtime = checks.run("runtime", mask_rank_of, options.runtime) is not None
    prefill = check_target(options, manifest.model.architecture, manifest.settings.kv_bits, checks, knows_runtime)
    if soc is None or recipe is None or checks.mistakes:
        return None
    return checks.run("model", _assemble, options, stored, soc, recipe, prefill)


def _recipe_on(soc: Soc, manifest: AnyManifest) -> Recipe:
    """The stored recipe. Whether methods share weights follows the chip, unless the recipe overruled the first one."""
    recipe, first = manifest.recipe, known_soc(manifest.settings.soc)
    if obstacle := recipe.obstacle(soc):
        raise InputError(
            f"{soc.name} (HTP V{soc.htp}) cannot run this model, which was quantized for {manifest.settings.soc}: "
            f"{obstacle}. Quantize the checkpoint with --soc {soc.name}; later chips run that result too."
        )
    overruled = first is not None and recipe.weight_sharing != first.shares_weights
    return recipe if overruled else recipe.model_copy(update={"weight_sharing": soc.shares_weights})


def _assemble(
    options: ExportOptions, stored: StoredModel, soc: Soc, recipe: Recipe, prefill: int | None
) -> CompilePlan:
    manifest, model = stored.manifest, stored.manifest.model.architecture
    if manifest_was_edited(stored.path, manifest):  # the new bundle would vouch for its figures
        raise InputError(f"The manifest in {stored.path} was edited. Copy the folder again, or quantize again.")
    target = target_of(options, soc, recipe, model, prefill)
    estimates = estimate(model, recipe, target, Workload.of_compiling(options.context, options.verify))
    download = download_bytes(model, estimates.file_bytes)
    if options.max_size is not None and is_over_budget(options.max_size, download):
        raise InputError(
            f"The device's files would take about {download:,} bytes, and --max-size is {options.max_size:,}. "
            "Quantize the checkpoint with that --max-size, which says what fits.",
            key="max_size",
        )
    return CompilePlan(
        **dict(target),
        **options.model_dump(include={"command", "runtime", "verify", "max_size", "force"}),
        model=str(stored.path),
        model_identity=stored.identity,
        architecture=model,
        htp=soc.htp,
        recipe=recipe.name,
        recipe_details=recipe,
        kv_bits=manifest.settings.kv_bits,
        out=output_for(options, manifest.model.location, soc.name, recipe.name, target.kind),
        estimates=estimates,
        speed=modelled_speed(model, recipe, target),
        notes=[*target.runner.notes(target), *sink_notes(target)],
        warnings=[
            *device_warnings(target, soc, model, recipe, options.runtime, estimates),
            *budget_warnings(options.max_size, download),
            *([] if manifest.quality else [UNMEASURED]),
        ],
    )
