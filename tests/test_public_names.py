import dataclasses
import inspect
import typing

import pytest

from tests import reference

THINGS = {name: thing for names in reference.PUBLIC.values() for name, thing in names.items()}


def test_the_public_names():
    assert {package: sorted(names) for package, names in reference.PUBLIC.items()} == {
        "keras_bn": """BatchNorm Block FoldReport FoldResult InputError Outcome Recalibrate convert
            fold recalibrate""".split(),
        "keras_bn_export": """Accuracy CheckFailed CheckedFile Drift Effect Flag InputError
            InspectReport Inspected Int8Report Measure Port Report Score Scores export inspect
            quietly verify""".split(),
    }


@pytest.mark.parametrize("name", THINGS)
def test_every_argument_and_field_is_documented(name):
    thing = THINGS[name]
    sections = dict(reference.SECTION.findall(inspect.cleandoc(thing.__doc__) + "\n"))
    if dataclasses.is_dataclass(thing):
        described = [entry[0] for entry in reference.entries(sections["Attributes"])]
        assert {field.name for field in dataclasses.fields(thing)} <= set(described)
    elif reference.call(name, thing) and (parameters := inspect.signature(thing).parameters):
        described = " ".join(entry[0] for entry in reference.entries(sections["Args"]))
        assert parameters.keys() <= set(described.replace(",", " ").replace("*", "").split())
        assert "Raises" in sections


def test_the_types_inside_reports_can_be_imported():
    def types(hint):
        return [hint, *(inner for part in typing.get_args(hint) for inner in types(part))]

    for thing in filter(dataclasses.is_dataclass, THINGS.values()):
        found = [kind for hint in typing.get_type_hints(thing).values() for kind in types(hint)]
        assert set(filter(dataclasses.is_dataclass, found)) <= set(THINGS.values())


def test_the_reference_page_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run: make reference"
