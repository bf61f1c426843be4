"""What each class stores in a saved file. ``docs/formats.md`` explains the declarations."""

from collections.abc import Collection


def declared_fields(kind: type, declaration: str = "_stored") -> dict[str, bool]:
    """Map each attribute that a class or its bases declare to whether a fitted model must have it.

    A name that ends in "?" is optional. A subclass may declare an inherited name again.
    """
    names = [name for base in reversed(kind.__mro__) for name in vars(base).get(declaration, ())]
    return {name.removesuffix("?"): not name.endswith("?") for name in names}


def check_fields(
    owner: str, found: Collection[str], required: Collection[str], optional: Collection[str] = ()
) -> None:
    """Raise a ValueError unless a file holds all the required names, and only known ones."""
    if unknown := sorted(set(found) - {*required, *optional}):
        raise ValueError(
            f"The saved {owner} has the unknown field {unknown[0]!r:.60}. The file is corrupted, "
            "or from a newer release: upgrade metriclearn."
        )
    if missing := sorted(set(required) - set(found)):
        raise ValueError(f"The saved {owner} lacks the field {missing[0]!r}, so it is corrupted.")
