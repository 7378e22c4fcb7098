"""Describing a folder of images: which files are read, and the shape that they are all given."""

import math
import posixpath
from statistics import median_low

from msgspec.structs import replace

from lambdaml.data.files import Files
from lambdaml.data.guessing.columns import Reading
from lambdaml.data.readers.images import download, opened
from lambdaml.data.source import DataFile, Source
from lambdaml.errors import InputError, counted

MOST_IMAGES = 200_000  # each is named in the job's record, which every worker reads
_SAMPLE, _LARGEST_KEPT_SIDE, _LARGEST_SCALED_SIDE = 64, 256, 224


def describe_images(files: Files, source: Source, images: list[DataFile], reading: Reading) -> Source:
    _check_options(source.name, reading)
    if len(images) > MOST_IMAGES:
        raise InputError(f"{source.name} has {len(images):,} images, above {MOST_IMAGES:,}. Pack them into .npy files.")
    if reading.labels != "none":
        _check_class_folders(source, images)
    shape, notes = (_model_shape(source.name, reading), []) if reading.schema else _choose_shape(files, images)
    if others := sorted({*source.files} - {*images}, key=lambda file: file.url):
        skipped = counted(len(others), "other files")
        notes.append(f"Only JPEG and PNG images are read, and not {skipped}, such as {others[0].url}.")
    described = replace(source, format="images", files=images, passed_over=others, notes=notes)
    return replace(described, image_shape=shape, width=math.prod(shape), keeps_file_names=bool(reading.keep))


def _check_options(name: str, reading: Reading) -> None:
    if reading.labels == "numbers" or reading.label is not None or reading.label_file:
        raise InputError(
            f"{name} holds images, whose only labels are their folders' names. For others, use .npy files."
        )
    if reading.asks_for_features or reading.names_row_columns or reading.drop or reading.missing:
        raise InputError(f"{name} holds images, which have no columns. Leave out the options that concern columns.")
    if {*reading.keep} - {"file"}:
        raise InputError(f"{name} holds images, which have no columns. To name each row's image, use --keep file.")


def _check_class_folders(source: Source, images: list[DataFile]) -> None:
    """A folder that holds train/cat and test/cat must not become one data set."""
    parents = sorted({posixpath.dirname(posixpath.dirname(file.url)) for file in images})
    if len(parents) > max(len(source.paths), 1):
        raise InputError(
            f"{source.name} has folders of images in both {parents[0]} and {parents[1]}. "
            "Name the one folder that holds a folder for each class."
        )


def _model_shape(name: str, reading: Reading) -> tuple[int, ...]:
    assert reading.schema is not None
    shape = reading.schema.shape or ()
    shape = (1, *shape) if len(shape) == 2 else shape
    if not (reading.schema.pixels and len(shape) == 3 and shape[0] in (1, 3)):
        raise InputError(f"{name} holds images, but the model was trained on other data. Use that format.")
    return shape


def _choose_shape(files: Files, images: list[DataFile]) -> tuple[tuple[int, ...], list[str]]:
    sample, sizes, is_grey = images[:: math.ceil(len(images) / _SAMPLE)], [], True
    for file, content in zip(sample, download(files, sample), strict=True):
        with opened(file, content) as image:
            sizes.append(image.size)
            is_grey &= image.mode[0] in "1LI"
    width, height = sizes[0]
    if len({*sizes}) > 1 or max(width, height) > _LARGEST_KEPT_SIDE:
        width = height = min(median_low(map(min, sizes)), _LARGEST_SCALED_SIDE)
    tones = "grey" if is_grey else "colour"
    note = f"Each image becomes {width} x {height} pixels in {tones}, scaled and cropped if need be."
    return (1 if is_grey else 3, height, width), [note]
