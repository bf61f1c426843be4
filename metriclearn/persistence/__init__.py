"""Save and load models, without pickle. ``docs/formats.md`` defines the format."""

from collections.abc import Collection
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from metriclearn.persistence._classes import saved_name
from metriclearn.persistence._container import read_container, write_container
from metriclearn.persistence._values import Decoder, Encoder


def save(obj: Any, path: str | PathLike) -> None:
    """Write a model to one file. A save that fails or is killed leaves the earlier file whole.

    Parameters
    ----------
    obj : estimator or Gallery
        The model, fitted or not, which may be any scikit-learn pipeline or search. See
        :doc:`/saving`.
    path : str or path
        The file to write or replace.

    Raises
    ------
    TypeError
        If the model holds something that cannot be saved, such as a lambda.

    Examples
    --------
    >>> import tempfile
    >>> from metriclearn import LMNN, load, save
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(LMNN(n_neighbors=5), f"{folder}/model.mlearn")
    ...     load(f"{folder}/model.mlearn")
    LMNN(n_neighbors=5)
    """
    if not (saved_name(obj) or hasattr(obj, "get_params")):
        raise TypeError(f"Cannot save a {type(obj).__name__}. Pass an estimator or a Gallery.")
    encoder = Encoder()
    write_container(Path(path), encoder.encode_model(obj), encoder.arrays)


def load(path: str | PathLike, *, network: Any = None, trusted: Collection[Any] = ()) -> Any:
    """Read a file that :func:`save` wrote. It runs no pickle, and no code from the file.

    Parameters
    ----------
    path : str or path
        The file, from this release or an earlier one.
    network : torch.nn.Module or list of them, optional
        If the model was built on modules of your own, new instances of those. They are copied,
        and the copies receive the saved weights.
    trusted : list of classes, functions or their full names, default=()
        Your own transformers and functions that the model uses, and those of libraries other than
        scikit-learn. Loading imports them, and the file can call them.

    Returns
    -------
    estimator or Gallery
        The model, which gives the outputs that it gave when it was saved.

    Raises
    ------
    ValueError
        If the file is cut short, corrupted, of another kind or from a newer release, or if it
        names code that is not trusted.
    """
    if not isinstance(trusted, list | tuple | set):
        raise TypeError(f"trusted must be a list of classes, functions or names, not {trusted!r}.")
    version, root, arrays = read_container(Path(path))
    modules = network if isinstance(network, list | tuple) else [] if network is None else [network]
    try:
        return Decoder(version, arrays, list(modules), trusted).decode(root)
    except (
        LookupError,
        TypeError,
        AttributeError,
        AssertionError,
        RuntimeError,
        BadZipFile,
    ) as error:
        raise ValueError(
            f"{path} is corrupted: it describes no valid model ({error!r})."
        ) from error
