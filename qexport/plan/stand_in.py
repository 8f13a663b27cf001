"""The plan of a measured mix: a recipe that stands in until the model is measured, and the plan with the real one."""

from collections.abc import Iterator

from qexport.plan.host_needs import estimate
from qexport.plan.plan import Plan
from qexport.plan.shards import with_shards
from qexport.plan.speed import modelled_speed
from qexport.quant_recipes.recipe import BALANCED, EIGHT_BITS, Recipe, WeightFormat, built_in_recipes
from qexport.quant_recipes.socs import Soc

# Sixteen bits would double a matrix to save a thousandth of KL.
FORMATS = (EIGHT_BITS, WeightFormat(bits=4, block=16), WeightFormat(bits=4, block=32), WeightFormat(bits=4))
EMBEDDING_BITS = (8, 6, 4)
NOTE = "The export measures the model and then chooses the mix. Until then, the figures are those of {}."


def with_smaller_embedding(pattern: Recipe) -> Recipe:
    """What stands in for the balanced mix. Six bits cost next to no KL."""
    return pattern.model_copy(update={"embedding_bits": 6})


def stand_ins(base: Recipe, soc: Soc) -> Iterator[Recipe]:
    """Plain mixes that the chip runs, from the largest to the smallest there is."""
    mixes = [built_in_recipes()[name].model_dump(include={"weights", "overrides"}) for name in ("16a8w", BALANCED)]
    mixes += [{"weights": form, "overrides": (), "head": form} for form in FORMATS if form.bits == 4]
    mixes += [mixes[-1] | {"embedding_bits": bits} for bits in EMBEDDING_BITS[1:]]
    recipes = (Recipe(**dict(base) | {"embedding_bits": 8} | mix) for mix in mixes)
    return (recipe for recipe in recipes if not recipe.obstacle(soc))


def without_blocks(recipe: Recipe) -> Recipe:
    return recipe.model_copy(update={"weights": WeightFormat(bits=recipe.weights.bits)})


def with_mix(plan: Plan, recipe: Recipe) -> Plan:
    """What would have been planned for that recipe, with as many calibration tokens and no fewer shards."""
    target = with_shards(plan.only_target(), plan.architecture, recipe, plan.shards_asked, len(plan.shards))
    return plan.model_copy(
        update={
            "aim": None,
            "recipe_details": recipe,
            "notes": [note for note in plan.notes if note != NOTE.format(plan.recipe_details.summary)],
            "kv_bits": recipe.kv_bits,
            "shards": target.shards,
            "estimates": estimate(plan.architecture, recipe, target, plan.workload),
            "speed": modelled_speed(plan.architecture, recipe, target),
        }
    )
