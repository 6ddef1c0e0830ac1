"""pandas tables whose CSV files are safe to open in a spreadsheet.

Importing this imports pandas, so results reach it through `reports.new_frame`.
"""

import re
from numbers import Number
from typing import Any

import pandas as pd

FORMULA_START = re.compile(r"\t|\s*[=+\-@]")
TEXT_KINDS = "OSU"  # the kinds of dtype that can hold text, categories included


class Frame(pd.DataFrame):  # type: ignore[misc]
    """A DataFrame that holds text as it is, and whose ``to_csv`` writes none as a formula."""

    # pandas builds the result of each operation with these.
    @property
    def _constructor(self) -> type["Frame"]:
        return Frame

    @property
    def _constructor_sliced(self) -> type["Column"]:
        return Column

    def to_csv(self, *arguments: Any, **options: Any) -> Any:
        """As in pandas, but with ``'`` before any text that a spreadsheet would run."""
        table = pd.DataFrame(self)
        if (columns := options.pop("columns", None)) is not None:
            table = table.loc[:, list(columns)]  # while they still have their own names
        return _without_formulas(table).to_csv(*arguments, **options)


class Column(pd.Series):  # type: ignore[misc]
    """One column or row of a `Frame`, whose ``to_csv`` is as safe."""

    @property
    def _constructor(self) -> type["Column"]:
        return Column

    @property
    def _constructor_expanddim(self) -> type[Frame]:
        return Frame

    def to_csv(self, *arguments: Any, **options: Any) -> Any:
        """As in pandas, but with ``'`` before any text that a spreadsheet would run."""
        return self.to_frame().to_csv(*arguments, **options)


def _without_formulas(table: pd.DataFrame) -> pd.DataFrame:
    safe = table.rename(index=_as_text, columns=_as_text)
    safe = safe.rename_axis(index=_as_text, columns=_as_text)
    for position, dtype in enumerate(safe.dtypes):
        if dtype.kind in TEXT_KINDS:
            cells = [_as_text(cell) for cell in safe.iloc[:, position]]
            safe.isetitem(position, pd.Series(cells, index=safe.index, dtype=object))
    return safe


def _as_text(cell: object) -> object:
    if isinstance(cell, Number):
        return cell
    # Older Pythons leave a carriage return unquoted, so that what follows it would begin a row.
    text = str(cell).replace("\r", r"\r")
    if FORMULA_START.match(text):
        return f"'{text}"
    return text if isinstance(cell, str) else cell
