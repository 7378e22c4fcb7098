"""The model file."""

import os

import msgspec

from lambdaml.data.files import Files
from lambdaml.errors import InputError
from lambdaml.extras import check_installed
from lambdaml.formats import MODEL_FORMAT, decode_versioned
from lambdaml.models import MODELS, family_of, tensor_file, user_code
from lambdaml.models.clusters import Clusters
from lambdaml.models.linear_model import LinearModel
from lambdaml.models.model import Description, Model


def to_bytes(model: Model) -> bytes:
    return tensor_file.pack(model._arrays, msgspec.json.encode(model._description))


def load(path: str | os.PathLike[str], *, model: str | None = None, loss: str | None = None) -> Model:
    """Open a model file, local or on S3.

    A file holds no code. For a network of your own, ``model`` is the ``FILE.py:function`` that builds it,
    and ``loss`` that of its loss, if it had one and is to be evaluated.
    """
    with Files() as files:
        if (file := files.stat(os.fspath(path))) is None:
            raise InputError(f"There is no model file at {path}. Use the path that training printed.")
        data = files.read(file, 0, file.size)
    try:
        arrays, text = tensor_file.unpack(data)
        about = decode_versioned(text, Description, MODEL_FORMAT, f"The model file {path}")
        if (model and about.model in MODELS) or (loss and family_of(about.model) != "network"):
            raise InputError(f"{path} is a built-in {about.model} model, and needs no code. Leave out --model, --loss.")
        if (family := family_of(about.model)) != "network":
            return (LinearModel if family == "linear" else Clusters)(about, arrays)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{path} is not a LambdaML model: {error}. Use the file that training saved.") from None
    if about.model not in MODELS and model is None:
        raise InputError(
            f"{path} holds the weights of a network of yours, and no code. Name the function that builds it, as "
            f"--model FILE.py:function or model=. Training used {about.model!r}."
        )
    check_installed("torch", f"The network in {path}")
    from lambdaml.models.network import Network

    references = [given and user_code.locate(given) for given in (model, loss)]
    with Files() as files:
        code = user_code.gather_functions(files, filter(None, references))
    build, own_loss = (user_code.find_function(code, given) if given else None for given in references)
    return Network(about, arrays, build, own_loss)
