"""No floor is declared that nothing runs."""

from tests.floors.stages import BASE, PROJECT, STAGES, floors
from tests.handout.venvs import ROOT


def test_every_floor_is_installed_by_a_stage_or_is_the_version_of_development():
    extras = {BASE, *PROJECT["optional-dependencies"]} - {"dev"}
    declared = {pin for extra in extras for pin in floors(extra)}
    installed = {pin for stage in STAGES for pin in stage.pins()}
    in_development = (ROOT / "constraints.txt").read_text().splitlines()
    assert declared - installed <= {line.removesuffix(".0") for line in in_development}


def test_every_test_that_a_stage_names_exists():
    named = [ROOT / "tests" / each for stage in STAGES for each in stage.tests + stage.ignored]
    assert [path for path in named if not path.exists()] == []
