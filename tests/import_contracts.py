"""The contract of import-linter that keeps each package's private files to itself."""

from importlinter import Contract, ContractCheck, output


def may_import(importer, imported):
    """A name with a leading underscore belongs to the package that holds it."""
    parts = imported.split(".")
    owners = [parts[:place] for place, part in enumerate(parts) if place and part.startswith("_")]
    return all(importer.split(".")[: len(owner)] == owner for owner in owners)


class PrivateModules(Contract):
    def check(self, graph, verbose):
        breaches = [
            f"{importer} -> {imported}"
            for importer in sorted(graph.modules)
            for imported in sorted(graph.find_modules_directly_imported_by(importer))
            if not may_import(importer, imported)
        ]
        return ContractCheck(kept=not breaches, metadata={"breaches": breaches})

    def render_broken_contract(self, check):
        output.print_error("Export these names from their package's __init__.py:")
        for breach in check.metadata["breaches"]:
            output.print_error(breach, bold=False)
