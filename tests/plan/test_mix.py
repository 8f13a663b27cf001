"""Planning `--recipe auto`, and its solver against mixes drawn at random."""

import random

import pytest

from qexport import plan_batch, plan_export
from qexport.errors import InputError
from qexport.plan.estimates import sizes_of
from qexport.plan.speed import modelled_speed
from qexport.plan.stand_in import with_mix
from qexport.quant_recipes.recipe import HEAD, Override, Recipe, read_recipe
from qexport.quantize.mix import MixChooser, Sensitivities, formats_for

from support.inprocess import run

SIZES = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 4}
NOISE = {16: 1.0, 32: 1.3, None: 2.2}


class Problem:
    def __init__(self, folder, soc):
        self.plan = plan_export(folder, soc, recipe="auto")
        self.model, self.random = self.plan.architecture, random.Random(0)
        self.shapes = [*map(self.model.projections_of, range(2)), {HEAD: (self.model.vocabulary, self.model.width)}]
        sections = [{name: self._costs(columns) for name, (_, columns) in part.items()} for part in self.shapes]
        self.measured = Sensitivities(sections=sections, cache=0.002, embedding={8: 0, 6: 0.0001, 4: 0.002})
        self.chooser = MixChooser(self.model, self.plan.only_target(), self.plan.recipe_details, self.measured)

    def _costs(self, columns):
        own = self.random.lognormvariate(-6, 1)
        return {str(form): own * (NOISE[form.block] if form.bits == 4 else 0.01) for form in formats_for(columns)}

    def kl(self, recipe):
        total = self.measured.cache if recipe.kv_bits == 8 else 0
        total += self.measured.embedding[recipe.embedding_bits]
        for layer, part in enumerate(self.measured.sections):
            for name, costs in part.items():
                form = recipe.format_of(name, layer, 2)
                total += costs[str(form.fitted(self.shapes[layer][name][1]))]
        return total

    def size(self, recipe):
        return sizes_of(self.model, recipe, self.plan).file_bytes

    def speed(self, recipe):
        return modelled_speed(self.model, recipe, self.plan).decode_tokens_per_second

    def neighbours(self, recipe):
        """With one or two formats changed, or the cache or the embedding."""
        yield recipe.model_copy(update={"kv_bits": 24 - recipe.kv_bits})
        yield from (recipe.model_copy(update={"embedding_bits": bits}) for bits in self.measured.embedding)
        for _ in range(300):
            changes = [
                Override.of(self.random.choice(formats_for(512)), [self.random.randrange(2)], name)
                for name in self.random.sample(list(self.shapes[0]), self.random.randint(1, 2))
            ]
            yield recipe.model_copy(update={"overrides": (*recipe.overrides, *changes)})


@pytest.mark.parametrize("soc", ["SM8550", "SM8450"])
def test_no_other_mix_of_that_size_is_closer(configured, soc):
    problem = Problem(configured(**SIZES, head_dim=64), soc)
    room = int(0.7 * problem.size(problem.plan.recipe_details))
    recipe, predicted = problem.chooser.closest_within(room)
    assert problem.size(recipe) <= room and predicted == pytest.approx(problem.kl(recipe))
    rivals = [other for other in problem.neighbours(recipe) if problem.size(other) <= room]
    assert len(rivals) > 50
    assert min(problem.kl(other) for other in rivals if other.kv_bits == recipe.kv_bits) >= 0.999 * predicted


def test_no_other_mix_under_that_kl_is_faster(configured):
    problem = Problem(configured(**SIZES, head_dim=64), "SM8750")
    recipe, predicted = problem.chooser.fastest_within(0.03)
    assert predicted == pytest.approx(problem.kl(recipe)) and predicted <= 0.03
    assert problem.speed(recipe) > 1.1 * problem.speed(problem.plan.recipe_details)
    rivals = [other for other in problem.neighbours(recipe) if problem.kl(other) <= 0.03]
    assert len(rivals) > 50 and max(map(problem.speed, rivals)) <= 1.005 * problem.speed(recipe)


@pytest.mark.parametrize("soc", ["SM8550", "SM8750"])
def test_no_other_mix_beats_the_default_without_being_larger_or_slower(configured, soc):
    folder = configured(**SIZES, head_dim=64)
    problem, plan = Problem(folder, soc), plan_export(folder, soc)
    recipe, predicted = problem.chooser.balanced(plan.recipe_details)
    assert predicted == pytest.approx(problem.kl(recipe)) and problem.speed(recipe) > problem.speed(plan.recipe_details)
    size, speed = problem.size(recipe), problem.speed(recipe)
    assert size <= plan.estimates.file_bytes and speed > 0.96 * plan.speed.decode_tokens_per_second
    others = [other for other in problem.neighbours(recipe) if other.kv_bits == 16]
    rivals = [other for other in others if problem.size(other) <= size and problem.speed(other) >= speed]
    assert len(rivals) > 20 and min(map(problem.kl, rivals)) >= 0.998 * predicted


def test_the_default_is_measured_by_name_and_fixed_as_a_base(configured, tmp_path):
    folder = configured(**SIZES, head_dim=64)
    (tmp_path / "16a4w_block.yaml").write_text("base: 16a4w_block\n")
    asked = [{}, {"recipe": " 16A4W_Block"}, {"max_size": "1GB"}, {"max_size": "4MB"}]
    assert [plan_export(folder, "SM8550", **options).aim for options in asked] == [*["balance"] * 3, "size"]
    fixed = plan_export(folder, "SM8550", recipe=tmp_path / "16a4w_block.yaml")
    assert fixed.aim is None and fixed.recipe_details.embedding_bits == 8


def test_an_aim_out_of_reach_gives_the_nearest_mix_that_the_chip_runs(configured):
    folder = configured(**SIZES, head_dim=64)
    closest = Problem(folder, "SM8550").chooser.fastest_within(1e-9).recipe
    assert {str(form) for form in closest.formats} == {"8-bit per channel"} and closest.kv_bits == 16
    problem = Problem(folder, "SA8295")
    assert problem.size(problem.chooser.closest_within(1).recipe) < 0.6 * problem.size(problem.plan.recipe_details)
    halfway = problem.chooser.closest_within(int(0.75 * problem.size(problem.plan.recipe_details))).recipe
    assert {(form.bits, form.block) for form in halfway.formats} == {(8, None), (4, None)}


def test_a_mix_is_an_ordinary_recipe_file(configured, tmp_path):
    recipe = Problem(configured(**SIZES, head_dim=64), "SM8550").chooser.closest_within(5_000_000).recipe
    (tmp_path / "mix.yaml").write_text(recipe.as_file())
    assert recipe.overrides and read_recipe(tmp_path / "mix.yaml") == Recipe(**recipe.model_dump())
    assert Override.of(recipe.weights, [7, 0, 1, 2, 5, 8]).layers == ("0-2", "5", "7-8")


def test_the_kl_to_aim_at_has_a_default_of_its_own(checkpoint, capsys):
    def planned(*flags):
        return run(capsys, checkpoint, "--soc", "SM8550", "--dry-run", "--json", *flags).out

    assert '"max_kl": 0.05' in planned("--recipe", "Auto")
    assert '"max_kl": 1.0' in planned("--recipe", "auto", "--max-kl", "1")
    assert '"max_kl": 0.25' in planned("--recipe", "auto", "--max-size", "1MB") and '"max_kl": 0.25' in planned()


def test_the_note_on_the_stand_in_goes_once_the_mix_is_chosen(checkpoint):
    plan = plan_export(checkpoint, "SM8550", recipe="auto", layout="generic")
    *others, stand_in = plan.notes
    assert "Until then" in stand_in and others and with_mix(plan, plan.recipe_details).notes == others


def test_a_budget_below_the_smallest_mix_is_refused_with_that_size(configured):
    folder = configured(**SIZES, head_dim=64)
    with pytest.raises(InputError, match=r"the smallest, .* about 3\.8 MB") as refusal:
        plan_export(folder, "SM8550", recipe="auto", max_size="3MB")
    assert refusal.value.key == "max_size"
    assert plan_export(folder, "SM8550", recipe="auto", max_size="4MB").estimates.file_bytes < 4e6


def test_budgets_in_a_batch_share_one_measurement(checkpoint, tmp_path):
    file = tmp_path / "batch.yaml"
    file.write_text(f"jobs:\n  - {{model: '{checkpoint}', soc: SM8550, recipe: auto, max_size: [190KB, 1MB]}}\n")
    plan = plan_batch(file, tmp_path / "out")
    assert plan.quantizations == 1 and [job.plan.max_size for job in plan.jobs] == [190_000, 1_000_000]
    assert plan.jobs[0].plan.recipe_details != plan.jobs[1].plan.recipe_details
