"""Importing this registers the ``torch.distributed`` backend named ``lambdaml``. It has no names of its own."""

from lambdaml.extras import check_installed as _check_installed

_check_installed("torch", "lambdaml.torch")

from lambdaml.torch import _registration  # noqa: E402

_registration.register()
