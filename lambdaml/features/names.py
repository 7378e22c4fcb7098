"""The names of a model's features, and what each column has become."""

from collections.abc import Container, Mapping

from lambdaml.data.cells import shown
from lambdaml.data.source import Schema
from lambdaml.errors import InputError
from lambdaml.features.encoding import direct_places
from lambdaml.features.outcome import ColumnUse
from lambdaml.features.records import input_names
from lambdaml.features.transform import restore


def name_features(schema: Schema) -> list[str]:
    """A category's is ``column=value``."""
    columns = input_names(schema)
    transforms, names = [*map(restore, schema.transforms)], []
    for place in direct_places(schema, transforms).tolist():
        column, is_one_hot = columns[place], place in schema.categories and not schema.is_raw
        names += [f"{column}={word}" for word in schema.categories[place]] if is_one_hot else [column]
    for transform in transforms:
        assert schema.columns is not None
        names += transform.names(schema.columns)
    return names


def refuse_transforms(schema: Schema, form: str, expressible: Container[str] = ()) -> None:
    """Raise unless the file format ``form`` can express all of the schema's transforms."""
    for transform in map(restore, schema.transforms):
        if transform.kind not in expressible:
            assert schema.columns is not None
            columns = " and ".join(shown(schema.columns.name(place)) for place in transform.places)
            raise InputError(
                f"{form} cannot express the feature that the model makes of {columns} ({transform.describe()}). "
                "Train without it, or serve the model with `lambdaml deploy --serve`."
            )


def list_columns(schema: Schema, gaps: Mapping[int, int]) -> list[ColumnUse]:
    """In the table's order, and crosses last. Columns of numbers without gaps are left out: there may be 300,000."""
    columns, uses = schema.columns, dict[tuple[int, ...], ColumnUse]()
    assert columns is not None
    for place in {*schema.categories, *(place for place, count in gaps.items() if count)}:
        kind = "category" if place in schema.categories else "number"
        uses[place,] = ColumnUse(columns.name(place), kind, schema.width_of(place), gaps.get(place, 0))
    for transform in map(restore, schema.transforms):
        places, name = tuple(transform.places), "*".join(map(columns.name, transform.places))
        pooled = uses[places].features if transform.pools_categories else 0
        count = gaps.get(places[0], 0) if len(places) == 1 else None
        uses[places] = ColumnUse(name, transform.describe(), transform.width + pooled, count)
    return [uses[places] for places in sorted(uses, key=lambda places: (len(places), places))]
